"""Applying one process's batches, each to its shard, in one transaction.

A batch is idempotent: the same number gets the same notices back, and only renews the lease.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from keyedlock._admission.stored import to_json
from keyedlock._loop.timers import real_monotonic
from keyedlock._remote.client.batches import BatchReply
from keyedlock._remote.client.timing import MICROSECONDS
from keyedlock._remote.server.codec import BatchRequest, BatchStep
from keyedlock._remote.server.operations import KeyOperations
from keyedlock._remote.server.rows import (
    UNREADABLE,
    Reader,
    Records,
    StoredKey,
    StoredSession,
    added_id,
    charge_of,
)
from keyedlock._remote.server.shortcut import Shortcut
from keyedlock._remote.server.store import (
    KEYS,
    QUEUE_ORDER,
    SESSIONS,
    SHARDS,
    TICKETS,
    Changes,
    Connection,
    Read,
    Row,
    Transaction,
    id_of,
)

_MOST_REAPED = 400
# Waiters to read for each key, besides one for each step, since each step may admit one.
_SPARE_WAITERS = 3
_WAITERS_TO_BOOK = 24
_HOLDERS_AT_FIRST = 100
_KEY, _HOLDERS = 2, 3  # Columns of a key.

# A `BatchReply`, but for its last field.
_Outcome: TypeAlias = tuple[str, int, int, str]

_DAMAGED = "what is stored for it is damaged, or is of a later version"


def first_reads(
    shards: Iterable[int], keys: dict[str, int], tickets: Sequence[tuple[str, ...]]
) -> list[Read]:
    """Return the reads that make a `Snapshot`. `keys` has how many tickets to read ahead, by key id."""
    numbers = [(shard,) for shard in shards]
    return [
        Read(SHARDS, SHARDS.primary_key, numbers),
        Read(SESSIONS, SESSIONS.primary_key, numbers),
        _read_keys(keys),
        Read(TICKETS, TICKETS.primary_key, tickets),
    ]


def _read_keys(keys: dict[str, int]) -> Read:
    return Read(KEYS, KEYS.primary_key, [(key_id,) for key_id in keys], ahead=list(keys.values()))


class _Needs:
    """What the steps of some batches are about. It is worked out before the shards are locked.

    Attributes:
        keys: By the id of each key and record, how many of its tickets to read ahead.
        tickets: The session and the number of each ticket.
        listed: The ids of the keys whose holders are all wanted.
        repeated: The ids of the keys that several steps are about.
        abandoned: The earlier sessions of their own that the senders have given up on.
    """

    def __init__(self, batches: list[BatchRequest]) -> None:
        self.keys: dict[str, int] = {}
        self.tickets: list[tuple[str, ...]] = []
        self.listed: set[str] = set()
        self.repeated: set[str] = set()
        self.abandoned: set[str] = set()
        for batch in batches:
            # Across a slow link any step may book, and a further read would delay the commit.
            spare = _WAITERS_TO_BOOK if batch.commit_delay else _SPARE_WAITERS
            for step in batch.steps:
                if step.key_id in self.keys:
                    self.keys[step.key_id] += 1
                    self.repeated.add(step.key_id)
                elif step.key:
                    self.keys[step.key_id] = spare + 1
                self._add(batch.session, step)

    def _add(self, session: str, step: BatchStep) -> None:
        match step.name:
            case "leave":
                self.tickets.append((session, step.number))
            case "give_back" | "withdraw" | "observe":
                self.tickets.append((session, step.arguments[0]))
            case "refund":
                self.tickets.append(step.arguments)
                self.keys[id_of(charge_of(*step.arguments))] = 0
            case "add_once":
                self.keys[id_of(added_id(step.arguments[-1]))] = 0
            case "look" if step.arguments[0]:
                self.keys[step.key_id] += _WAITERS_TO_BOOK
            case "status" | "evict" | "pause":
                self.listed.add(step.key_id)
            case "abandon":
                self.abandoned.add(step.arguments[0])


class Snapshot:
    """What a transaction reads before it decides.

    Other processes wait for the shards meanwhile, so the number of round trips must not grow with the number
    of shards or keys. It is one, and up to two more if there are dead sessions to sweep or holders to list.

    Attributes:
        local_now: Our own clock when `now`, the store's, arrived.
        tickets: By key id, the rows of the tickets that steps name.
        dead_sessions: By shard, the ids of the sessions that have ended or are being abandoned.
        dead_tickets: By shard, up to `_MOST_REAPED` rows of those sessions' tickets.
    """

    def __init__(self, read: Reader, ahead: dict[str, int], now: int, rows: list[list[Row]]) -> None:
        shards, sessions, keys, tickets = rows
        self.now = now
        self.local_now = real_monotonic()
        self.last_tokens: dict[int, int] = {row[0]: row[1] for row in shards}
        self.sessions: defaultdict[int, dict[str, StoredSession]] = defaultdict(dict)
        for row in sessions:
            self.sessions[row[0]][row[1]] = StoredSession(*row)
        self.keys = {row[0]: row for row in keys}
        self.tickets = _by_key(tickets)
        self.dead_sessions: dict[int, list[str]] = {}
        self.dead_tickets: dict[int, list[Row]] = {}
        self._read = read
        self._ahead = ahead
        self._first_holders: dict[str, list[Row]] = {}

    def open_key(self, key_id: str, text: str) -> StoredKey:
        row, now = self.keys.get(key_id), self.now / MICROSECONDS
        key = StoredKey(self._read, key_id, text, row, now, self._ahead[key_id])
        if key_id in self._first_holders:
            key.load_page(key.holders, self._first_holders[key_id])
        for ticket in self.tickets.get(key_id, ()):
            key.load_ticket(ticket)
        return key

    def read_on(self, needs: _Needs) -> None:
        """Read what the sweeps and the lists of holders will need."""
        for shard, sessions in self.sessions.items():
            for session in sessions.values():
                session.is_abandoned |= session.id in needs.abandoned
                if not session.is_alive(self.now):
                    self.dead_sessions.setdefault(shard, []).append(session.id)
        if not self.dead_sessions and not needs.listed:
            return
        leaving = self._read_dead_tickets() if self.dead_sessions else {}
        held = [key_id for key_id in needs.listed if key_id in self.keys and self.keys[key_id][_HOLDERS]]
        if leaving or held:
            reads = [Read(TICKETS, QUEUE_ORDER, [(key_id, True)], limit=_HOLDERS_AT_FIRST) for key_id in held]
            keys, *pages = self._read([_read_keys(leaving), *reads])
            self.keys |= {row[0]: row for row in keys}
            self._ahead = self._ahead | leaving
            self._first_holders = dict(zip(held, pages, strict=True))

    def _read_dead_tickets(self) -> dict[str, int]:
        """Return how many tickets to read ahead for each key that has dead ones."""
        reads = [
            Read(TICKETS, TICKETS.primary_key, [(each,) for each in dead], limit=_MOST_REAPED)
            for dead in self.dead_sessions.values()
        ]
        self.dead_tickets = dict(zip(self.dead_sessions, self._read(reads), strict=True))
        counts = Counter(row[2] for rows in self.dead_tickets.values() for row in rows)
        return {key_id: count + self._ahead.get(key_id, _SPARE_WAITERS) for key_id, count in counts.items()}


def _by_key(tickets: list[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in tickets:
        grouped[row[2]].append(row)
    return grouped


def apply_batches(connection: Connection, batches: list[BatchRequest]) -> list[BatchReply]:
    needs = _Needs(batches)
    outcomes: list[_Outcome] = []
    read_at = 0.0

    def decide(now: int, rows: list[list[Row]]) -> Changes | None:
        nonlocal outcomes, read_at
        snapshot, changes = Snapshot(connection.read, needs.keys, now, rows), Changes()
        read_at = snapshot.local_now
        snapshot.read_on(needs)
        outcomes = [_ShardUpdate(snapshot, batch, changes).apply(needs.repeated) for batch in batches]
        return changes if changes.put else None

    shards = [batch.shard for batch in batches]
    senders = {batch.session: batch.number for batch in batches}
    reads = first_reads(shards, needs.keys, needs.tickets)
    connection.transact(Transaction(shards, reads, decide, senders=senders))
    reading_age = real_monotonic() - read_at
    return [(*outcome, reading_age) for outcome in outcomes]


class _ShardUpdate:
    """One batch, and its share of removing what dead processes left."""

    def __init__(self, snapshot: Snapshot, batch: BatchRequest, changes: Changes) -> None:
        self._snapshot = snapshot
        self._batch = batch
        self._changes = changes
        self._now = snapshot.now
        self._sessions = snapshot.sessions[batch.shard]
        self._sender = self._sessions.get(batch.session) or StoredSession(
            batch.shard, batch.session, batch.owner, batch.channel, self._now + batch.lease
        )
        self._last_token = snapshot.last_tokens.get(batch.shard, 0)
        self._records = Records(snapshot.keys, self._now)
        self._operations = KeyOperations(
            self._sender,
            self._sessions,
            self._records,
            self._last_token,
            self._now,
            snapshot.local_now,
            batch.commit_delay,
        )
        self._shortcut = Shortcut(
            self._sender, self._operations, snapshot.keys, snapshot.tickets, self._now, changes
        )
        self._keys: dict[str, StoredKey | None] = {}

    def apply(self, repeated: set[str]) -> _Outcome:
        batch, sender, now = self._batch, self._sender, self._now
        if not sender.is_alive(now) or batch.number not in (sender.batch, sender.batch + 1):
            return "gone", now, 0, ""
        if now > batch.deadline:
            return "late", now, 0, ""
        sender.expires_at = now + batch.lease
        if sender.id not in self._sessions:
            self._open_session()
        if batch.number > sender.batch:
            self._sweep()
            for step in batch.steps:
                is_alone = step.key_id not in repeated and step.key_id not in self._keys
                if step.key and not (is_alone and self._shortcut.serve(step)):
                    self._apply_step(step)
            sender.batch, sender.answer, sender.mail = batch.number, sender.mail, ""
        else:
            # The first attempt may have been cut off after its commit, before its sync or its messages.
            self._changes.is_durable = True
            for other in self._sessions.values():
                if other is not sender and other.mail:
                    other.remind(self._changes)
        self._save()
        return "ok", now, self._recheck_at(), sender.answer

    def _open_session(self) -> None:
        # A session with a longer lease would recheck too late to notice this one's death, so tell it when to.
        for other in self._sessions.values():
            if other.expires_at > self._sender.expires_at:
                other.notices.append(f',["look","",{self._sender.expires_at}]')
        self._sessions[self._sender.id] = self._sender

    def _apply_step(self, step: BatchStep) -> None:
        if (key := self._open(step.key_id, step.key)) is None:
            self._sender.notices.append("," + to_json(["refused", step.number, _DAMAGED]))
        else:
            getattr(self._operations, step.name)(key, step.number, *step.arguments)
            if step.name in ("add", "add_once"):
                self._changes.is_durable = True

    def _open(self, key_id: str, text: str) -> StoredKey | None:
        """Return the key, or `None` if it cannot be read. That must not stop the shard's other keys."""
        if key_id not in self._keys:
            try:
                self._keys[key_id] = self._snapshot.open_key(key_id, text)
            except UNREADABLE:
                self._keys[key_id] = None
        return self._keys[key_id]

    def _sweep(self) -> None:
        if not (dead := self._snapshot.dead_sessions.get(self._batch.shard)):
            return
        rows = self._snapshot.dead_tickets[self._batch.shard]
        if len(rows) == _MOST_REAPED:
            self._operations.steps_left = 0  # Some dead waiters may still be queued, so admit nobody yet.
        for key_id, tickets in _by_key(rows).items():
            self._reap(key_id, tickets)
        if len(rows) < _MOST_REAPED:
            for session_id in dead:
                del self._sessions[session_id]
                self._changes.delete[SESSIONS].append((self._batch.shard, session_id))

    def _reap(self, key_id: str, rows: list[Row]) -> None:
        stored = self._snapshot.keys.get(key_id)
        key = None if stored is None else self._open(key_id, stored[_KEY])
        if key is not None:
            try:
                for row in rows:
                    key.load_ticket(row)
            except UNREADABLE:
                pass
            else:
                self._operations.reap(key, [ticket for row in rows if (ticket := key.find(*row[:2]))])
                return
        self._changes.delete[TICKETS] += [(row[0], row[1]) for row in rows]

    def _save(self) -> None:
        batch, sender, changes = self._batch, self._sender, self._changes
        for key in self._keys.values():
            if key is not None:
                if key.leads or key.booked_until > self._now / MICROSECONDS:
                    self._operations.book(key)
                self._operations.tell_head(key)
                key.save(batch.shard, self._now / MICROSECONDS, changes)
                key.close()
        # Each batch forgets more idle keys than it can make, so they need no sweeper.
        most_forgotten = 50 + 2 * len(batch.steps)
        changes.forget[KEYS].append((batch.shard, most_forgotten))
        self._records.save(batch.shard, batch.number, changes, most_forgotten)
        for session in self._sessions.values():
            if session is not sender and (session.notices or session.is_abandoned):
                session.post_notices(changes)
        sender.answer += "".join(sender.notices)
        sender.save(changes)
        if self._operations.last_token != self._last_token:
            changes.put[SHARDS].append((batch.shard, self._operations.last_token))

    def _recheck_at(self) -> int:
        """Return when the first other lease expires, if the sender has waiters and so must notice a death."""
        if self._batch.waiting <= self._operations.admitted_at_once:
            return 0
        others = (each for each in self._sessions.values() if each is not self._sender)
        return min((each.expires_at if each.is_alive(self._now) else self._now for each in others), default=0)
