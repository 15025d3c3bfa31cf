"""Tickets, keys, sessions and records during one transaction: loaded from rows, and written back to them.

A transaction reads only as many of a key's tickets as its decisions need.
"""

import bisect
import dataclasses
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

from keyedlock._admission.key_state import NEVER, NO_TALLY, KeyState, Tally
from keyedlock._admission.stored import (
    dump_learnt,
    dump_meter,
    dump_terms,
    load_learnt,
    load_meter,
    load_terms,
    to_json,
)
from keyedlock._admission.window import LogPage
from keyedlock._api.rates import is_prepaid
from keyedlock._api.terms import Limits, Terms
from keyedlock._remote.client.timing import MICROSECONDS
from keyedlock._remote.server.store import (
    KEYS,
    PAGES,
    QUEUE_ORDER,
    SESSIONS,
    TICKETS,
    Changes,
    Read,
    Row,
    id_of,
)

Order: TypeAlias = tuple[float, int]

# The rank of a holder that has no `max_hold`.
UNTIMED = 2**62

_SMALLEST_PAGE = 16
_LARGEST_PAGE = 1024
_order_of = operator.attrgetter("order")

# See `Connection.read`.
Reader: TypeAlias = Callable[[Sequence[Read]], list[list[Row]]]

# What reading a row raises if it is damaged, or is of a later version.
UNREADABLE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

_NO_ROW: Row = ("", 0, "", 0, 0, 0, "", None)
_LAST_MOMENT = 2**53
# Added to a fencing token, this gives a place ahead of every waiter that was never granted.
_TO_THE_FRONT = -(2**62)

# A holder's tally is the last field of its terms. It is cut off before they are read, as they are cached.
_TALLY = ',"tally":'

# A message must be under 8,000 bytes.
_MAX_NOTIFY_LENGTH = 7_800

_FIRST_RECORD_SHARD = 32  # After those of the queues and the claims.
_SWEEP_RECORDS_EVERY = 32  # Batches of one session, starting with its first.
_STATE = list(KEYS.columns).index("state")


class StoredTicket:
    """A ticket's row, with all that the rules of admission ask of a `Ticket`.

    Attributes:
        token: Its fencing token, or 0 while it waits.
        since: When it was granted, or else when it was queued, in microseconds.
        order: Its rank and its place. A waiter's rank is its priority, and a holder's is when it expires.
    """

    __slots__ = ("number", "order", "receipt", "session", "since", "started", "terms", "token")

    def __init__(self, session: str, number: str, terms: str, place: int, token: int, since: int) -> None:
        self.session = session
        self.number = number
        self.terms = load_terms(terms)
        self.started = True
        self.receipt: float | None = None
        if token:
            self.mark_granted(token, since, place)
        else:
            self.mark_waiting(since, place)

    @property
    def fencing_token(self) -> int:
        return self.token

    def mark_waiting(self, since: int, place: int) -> None:
        self.token, self.since, self.receipt = 0, since, since / MICROSECONDS
        self.order: Order = (self.terms.priority, place)

    def mark_granted(self, token: int, at: int, place: int) -> None:
        self.token, self.since, self.receipt = token, at, at / MICROSECONDS
        self.order = (rank_of_holder(self.terms, at), place)


def rank_of_holder(terms: Terms, granted_at: int) -> float:
    max_hold = terms.limits.max_hold
    return float(UNTIMED if max_hold is None else min(UNTIMED, granted_at + round(max_hold * MICROSECONDS)))


class TicketList:
    """A key's waiters or its holders, in order. It stands in for `Waiters`.

    `read` takes a position and a count, and returns the stored rows that follow. It calls `add_stored` for
    those that are new to this transaction, and `note_read_to`. The first count is `page_size`.
    """

    __slots__ = ("_page_size", "_read", "_read_to", "_tickets", "_unread")

    def __init__(self, count: int, read: Callable[[Order, int], list[Row]], page_size: int) -> None:
        self._tickets: list[StoredTicket] = []
        self._unread = count
        self._read = read
        self._read_to: Order = (-math.inf, 0)
        self._page_size = page_size

    def __len__(self) -> int:
        return len(self._tickets) + self._unread

    def __bool__(self) -> bool:
        return bool(self._tickets or self._unread)

    def __iter__(self) -> Iterator[StoredTicket]:
        return iter(self.first(len(self)))

    @property
    def head(self) -> StoredTicket | None:
        if self._unread:
            self._read_first(1)
        return self._tickets[0] if self._tickets else None

    def first(self, count: int) -> list[StoredTicket]:
        self._read_first(count)
        return self._tickets[:count]

    def add(self, ticket: StoredTicket) -> None:
        bisect.insort(self._tickets, ticket, key=_order_of)

    def remove(self, ticket: StoredTicket) -> None:
        del self._tickets[bisect.bisect_left(self._tickets, ticket.order, key=_order_of)]

    def add_stored(self, ticket: StoredTicket) -> None:
        self.add(ticket)
        self._unread -= 1

    def note_read_to(self, order: Order) -> None:
        self._read_to = order

    def close(self) -> None:
        """Break the reference cycle with the key, so that neither waits for the garbage collector."""
        del self._read

    def _read_first(self, count: int) -> None:
        """Read on until no unread ticket can be among the first `count`."""
        tickets = self._tickets
        while self._unread > 0 and (len(tickets) < count or tickets[count - 1].order > self._read_to):
            if not self._read(self._read_to, self._page_size):
                self._unread = 0
            self._page_size = min(max(4 * self._page_size, _SMALLEST_PAGE), _LARGEST_PAGE)


def moment(seconds: float) -> int:
    """Return a time for a notice: in whole microseconds, not early, and 0 for never."""
    if not 0 < seconds < _LAST_MOMENT / MICROSECONDS:
        return 0
    whole = round(seconds * MICROSECONDS)
    return whole + (whole / MICROSECONDS < seconds)


def _load_tally(stored: list[int]) -> Tally:
    calls, cost = stored
    return int(calls), int(cost)


class _WindowPages:
    """See `LogPages`."""

    def __init__(self, read: Reader, key_id: str, rate_id: str) -> None:
        self._read = read
        self._ids = key_id, rate_id
        self._changed: dict[float, LogPage | None] = {}
        self.is_dropped = False

    def read(self, after: float, count: int) -> list[tuple[float, LogPage]]:
        [rows] = self._read([Read(PAGES, PAGES.primary_key, [self._ids], (after,), count)])
        return [(time, self._changed.get(time, json.loads(page)) or []) for _, _, time, page in rows]

    def write(self, filed_under: float, page: LogPage | None) -> None:
        self._changed[filed_under] = page

    def drop_all(self) -> None:
        self._changed.clear()
        self.is_dropped = True

    def save(self, changes: Changes) -> None:
        if self.is_dropped:
            changes.delete[PAGES].append(self._ids)
        for time, page in self._changed.items():
            if page is None:
                changes.delete[PAGES].append((*self._ids, time))
            else:
                changes.put[PAGES].append((*self._ids, time, to_json(page)))


class _ReadHolders(dict[StoredTicket, Tally]):
    """Stands in for `KeyState.holders`. It has only the holders that were read, but is true if any exist."""

    def __init__(self, everyone: TicketList) -> None:
        self._everyone = everyone

    def __bool__(self) -> bool:
        return bool(self._everyone)


class StoredKey:
    """One key: the rules' `KeyState`, loaded from rows and written back to them.

    `row` is `None` for a key that has none. `ahead` is how many waiters or holders to read at first.

    Attributes:
        rules: Its `KeyState`, which takes a `StoredTicket` for a `Ticket`.
        told: The last "due" notice, and the head that it went to, so that it is not sent twice.
        leads: How far ahead each session's waiters may be booked, in microseconds.
        booked_until: When the last booked waiter starts. The key is paused until then.
    """

    def __init__(self, read: Reader, key_id: str, text: str, row: Row | None, now: float, ahead: int) -> None:
        self.id = key_id
        self.text = text
        self.rules: Any = cast(Any, KeyState())
        self.told: list[Any] | None = None
        self.leads: dict[str, int] = {}
        self.booked_until = -NEVER
        self._live_source: list[Any] = ["", 0.0]
        self._read = read
        self._is_stored = row is not None
        self._last_place = 0
        self._tickets: dict[tuple[str, str], StoredTicket | None] = {}
        self._stored: set[tuple[str, str]] = set()
        self._changed: set[tuple[str, str]] = set()
        self._pages: dict[str, _WindowPages] = {}
        _, _, _, holders, timed_holders, waiters, state, _ = row or _NO_ROW
        self._timed_holders: int = timed_holders
        self.holders = TicketList(holders, self._read_holders, ahead)
        self.rules.holders = _ReadHolders(self.holders)
        self.waiters = self.rules.waiters = TicketList(waiters, self._read_waiters, ahead)
        if state:
            self._load(json.loads(state), now)
            # Read the first tickets now, so that a damaged one is blamed on this key alone.
            _ = self.waiters.head, self.first_to_expire

    @property
    def first_to_expire(self) -> StoredTicket | None:
        return self.holders.head if self._timed_holders else None

    def is_paused(self, now: float) -> bool:
        """Say whether `pause` is in force, and not only the pause that a booking makes."""
        return bool(self.rules.paused_until > max(now, self.booked_until))

    def find(self, session: str, number: str) -> StoredTicket | None:
        """Return a ticket that has been read, unless it has left."""
        return self._tickets.get((session, number))

    def load_ticket(self, row: Row) -> Order:
        """Take in a ticket's row unless it has been read before, and return its stored order."""
        session, number, _, _, rank, place, terms, token, since = row
        terms, _, tally = terms.partition(_TALLY)
        ticket = StoredTicket(session, number, terms + "}" if tally else terms, place, token, since)
        if token and rank is not None:
            ticket.order = (rank, place)  # A store whose clock has leapt may have moved its expiry.
        if (name := (session, number)) not in self._stored:
            self._stored.add(name)
            self._tickets[name] = ticket
            if ticket.token:
                self.rules.holders[ticket] = _load_tally(json.loads(tally[:-1])) if tally else NO_TALLY
            (self.holders if ticket.token else self.waiters).add_stored(ticket)
        return ticket.order

    def load_page(self, tickets: TicketList, rows: Sequence[Row]) -> None:
        for row in rows:
            tickets.note_read_to(self.load_ticket(row))

    def new_ticket(self, session: str, number: str, terms: str, now: int) -> StoredTicket:
        self._last_place += 1
        ticket = self._tickets[session, number] = StoredTicket(
            session, number, terms, self._last_place, 0, now
        )
        self._changed.add((session, number))
        return ticket

    def note_granted(self, ticket: StoredTicket, token: int, now: int) -> None:
        ticket.mark_granted(token, now, ticket.order[1])
        self.holders.add(ticket)
        self._timed_holders += ticket.order[0] < UNTIMED
        self._changed.add((ticket.session, ticket.number))

    def remove(self, ticket: StoredTicket, now: float) -> None:
        self.rules.leave(ticket, now)
        if ticket.token:
            self.holders.remove(ticket)
            self._timed_holders -= ticket.order[0] < UNTIMED
        self.forget(ticket)

    def requeue(self, holder: StoredTicket, now: float) -> None:
        """Refund a holder, and put it at the front of its priority. Requeued holders rank by first token."""
        holder.started, place = False, holder.order[1]
        self.remove(holder, now)
        holder.mark_waiting(holder.since, place if place < 0 else holder.token + _TO_THE_FRONT)
        holder.started, self._tickets[holder.session, holder.number] = True, holder
        self.waiters.add(holder)

    def date_limits(self, limits: Limits, session: str, answered_at: float, age: float, now: float) -> Limits:
        """Return live limits, dated on the server's clock. One session's answers keep their exact order."""
        live, (live_session, live_answered_at) = self.rules.live, self._live_source
        is_same_clock = live is not None and session == live_session
        date = live.answered_at + (answered_at - live_answered_at) if is_same_clock else now - age
        if live is None or date >= live.answered_at:
            self._live_source = [session, answered_at]
        return dataclasses.replace(limits, answered_at=date)

    def reset(self, now: float) -> None:
        self.rules.reset(now)
        for rate_id in self._pages.keys() - self.rules.meters.keys():
            self._pages[rate_id].drop_all()

    def forget(self, ticket: StoredTicket) -> None:
        """Drop a ticket that the rules do not have."""
        self._tickets[ticket.session, ticket.number] = None
        self._changed.add((ticket.session, ticket.number))

    def save(self, shard: int, now: float, changes: Changes) -> None:
        if self.rules.live is not None and (head := self.waiters.head) is not None:
            self._changed.add((head.session, head.number))  # The live limits may have replaced its own.
        for name in self._changed:
            if (each := self._tickets[name]) is not None:
                row = (*name, self.id, each.token > 0, *each.order, self._terms_of(each))
                changes.put[TICKETS].append((*row, each.token, each.since))
            elif name in self._stored:
                changes.delete[TICKETS].append(name)
        holders, waiters, forget_at = len(self.holders), len(self.waiters), None
        if not holders and not waiters:
            if (forgettable_at := self.rules.forgettable_at()) <= now:
                if self._is_stored:
                    changes.delete[KEYS].append((self.id,))
                return
            forget_at = moment(forgettable_at) or None
        counts = holders, self._timed_holders, waiters
        changes.put[KEYS].append((self.id, shard, self.text, *counts, to_json(self.dump(now)), forget_at))
        for pages in self._pages.values():
            pages.save(changes)
        for meter in self.rules.meters.values():
            changes.is_durable |= is_prepaid(meter.rate)

    def close(self) -> None:
        self.holders.close()
        self.waiters.close()

    def dump(self, now: float) -> dict[str, Any]:
        """Return what goes in its `state` column."""
        rules = self.rules
        state = {"used": rules.used, "last_place": self._last_place}
        if rules.paused_until > now or (self.waiters and rules.paused_until > -NEVER):
            state["paused_until"] = rules.paused_until
        if rules.head_due < NEVER:
            state["head_due"] = rules.head_due
        if rules.live is not None and (self.holders or self.waiters):
            state["live"] = [dump_terms(Terms(rules.live)), rules.live.answered_at, *self._live_source]
        if self.told:
            state["told"] = self.told
        if self.leads:
            state["leads"] = self.leads
        if self.booked_until > now:
            state["booked_until"] = self.booked_until
        if rules.tally != NO_TALLY and self.holders:
            state["tally"] = rules.tally
        if rules.learnt is not None and rules.learnt.ends_at() > now:
            state["learnt"] = dump_learnt(rules.learnt)
        if rules.meters:
            state["meters"] = {i: dump_meter(meter, self._pages_of(i)) for i, meter in rules.meters.items()}
        return state

    def _load(self, state: dict[str, Any], now: float) -> None:
        rules = self.rules
        rules.used, self._last_place = int(state["used"]), int(state["last_place"])
        rules.paused_until = float(state.get("paused_until", -NEVER))
        rules.head_due = float(state.get("head_due", NEVER))
        self.told = state.get("told")
        self.leads = dict(state.get("leads", ()))
        self.booked_until = float(state.get("booked_until", -NEVER))
        if "tally" in state:
            rules.tally = _load_tally(state["tally"])
        if "learnt" in state:
            rules.learnt = load_learnt(state["learnt"])
        if "live" in state:
            terms, date, *self._live_source = state["live"]
            rules.live = dataclasses.replace(load_terms(terms).limits, answered_at=date)
        for rate_id, fields in state.get("meters", {}).items():
            meter = load_meter(fields, self._pages_of(rate_id))
            if "gap" in fields and meter.forgettable_at() <= now:
                self._pages[rate_id].drop_all()  # The whole window has expired, so delete its pages unread.
            else:
                rules.meters[rate_id] = meter

    def _terms_of(self, ticket: StoredTicket) -> str:
        text, (calls, cost) = dump_terms(ticket.terms), self.rules.holders.get(ticket, NO_TALLY)
        return f"{text[:-1]}{_TALLY}[{calls},{cost}]}}" if calls else text

    def _pages_of(self, rate_id: str) -> _WindowPages:
        if rate_id not in self._pages:
            self._pages[rate_id] = _WindowPages(self._read, self.id, rate_id)
        return self._pages[rate_id]

    def _read_holders(self, after: Order, count: int) -> list[Row]:
        return self._read_page(self.holders, after, count)

    def _read_waiters(self, after: Order, count: int) -> list[Row]:
        return self._read_page(self.waiters, after, count)

    def _read_page(self, tickets: TicketList, after: Order, count: int) -> list[Row]:
        [rows] = self._read([Read(TICKETS, QUEUE_ORDER, [(self.id, tickets is self.holders)], after, count)])
        self.load_page(tickets, rows)
        return rows


@dataclass(slots=True)
class StoredSession:
    """A session's row: one process's lease on one shard.

    A notice is a comma and a JSON array. The sender's notices go in its reply. Another session's are stored
    in `mail` for its next reply, and are also published so that it need not wait.

    Attributes:
        answer: The notices in the reply to its last batch, for a resend.
        notices: The notices of this transaction.
    """

    shard: int
    id: str
    owner: str
    channel: str
    expires_at: int
    is_abandoned: bool = False
    batch: int = 0
    answer: str = ""
    mail: str = ""
    notices: list[str] = field(default_factory=list)

    def is_alive(self, now: int) -> bool:
        return not self.is_abandoned and self.expires_at > now

    def save(self, changes: Changes) -> None:
        lease = self.shard, self.id, self.owner, self.channel, self.expires_at, self.is_abandoned
        changes.put[SESSIONS].append((*lease, self.batch, self.answer, self.mail))

    def remind(self, changes: Changes) -> None:
        """Have it fetch its mail."""
        changes.messages.append((self.channel, f"{self.id} {self.batch} -1 "))

    def post_notices(self, changes: Changes) -> None:
        if notices := "".join(self.notices):
            # The batch number and the offset let the session order this among its replies. Notices that are
            # too long to publish are replaced by the offset -1, which makes the session fetch them with a
            # batch.
            position = f"{len(self.mail)} {notices}" if len(notices) <= _MAX_NOTIFY_LENGTH else "-1 "
            changes.messages.append((self.channel, f"{self.id} {self.batch} {position}"))
            self.mail += notices
        self.save(changes)


def added_id(digest: str) -> str:
    return f"added {digest}"


def charge_of(session: str, number: str) -> str:
    return f"charge {session}:{number}"


class Records:
    """One shard's records that expire: the ids of `add`, and the charges of holders that were taken away.

    They are rows of the table of keys, so a store needs no other. They have shard numbers of their own, where
    no version's inspector looks for keys. `rows` has those that were read, by id.
    """

    def __init__(self, rows: dict[str, Row], now: int) -> None:
        self._rows = rows
        self._now = now
        self._changed: dict[str, tuple[int, Any] | None] = {}

    def get(self, name: str) -> Any:
        """Return the value of a record that was read or put, or `None` if there is none or it has expired."""
        if name in self._changed:
            record = self._changed[name]
        else:
            row = self._rows.get(id_of(name))
            record = json.loads(row[_STATE]) if row else None
        return record[1] if record and record[0] > self._now else None

    def put(self, name: str, value: Any, expires_at: int) -> None:
        if expires_at > self._now:
            self._changed[name] = expires_at, value

    def drop(self, name: str) -> None:
        self._changed[name] = None

    def save(self, batch_shard: int, batch_number: int, changes: Changes, most_forgotten: int) -> None:
        shard = _FIRST_RECORD_SHARD + batch_shard
        for name, record in self._changed.items():
            if record is None:
                changes.delete[KEYS].append((id_of(name),))
            else:
                changes.put[KEYS].append((id_of(name), shard, name, 0, 0, 0, to_json(record), record[0]))
        if self._changed or batch_number % _SWEEP_RECORDS_EVERY == 1:
            changes.forget[KEYS].append((shard, most_forgotten))
