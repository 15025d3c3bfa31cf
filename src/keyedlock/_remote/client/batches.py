"""What is sent to a shard: entries and operations, the outbox where they wait, and the numbered batches."""

import asyncio
import math
import operator
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, final

from keyedlock._api.protocols import Ticket
from keyedlock._api.terms import Terms
from keyedlock._loop.timers import Deadline
from keyedlock._remote.client.timing import ServerClock

SHARDS = 16
# Keeps the server's work on one batch to a few milliseconds.
MAX_OPERATIONS = 200
MAX_KEY_BYTES = 100_000

_key_of = operator.attrgetter("key")


class Entry:
    """A ticket's state on the server.

    `key` is the key's text. Entries and operations of one `group` are sent in the order that they were made.
    """

    __slots__ = (
        "admitted_terms",
        "booking",
        "confirmation",
        "drawn_at",
        "first_delay",
        "first_token",
        "group",
        "is_reported",
        "key",
        "number",
        "obstacle",
        "ready_at",
        "since",
        "state",
        "ticket",
        "timer",
        "times_late",
        "was_queued",
        "withdrawal",
    )

    def __init__(self, ticket: Ticket, key: str, group: str, number: str, since: float) -> None:
        # Cleared when the entry ends. The ticket keeps its entry for `settle`, so this would be a reference
        # cycle.
        self.ticket: Ticket | None = ticket
        self.key = key
        self.group = group
        self.number = number
        self.since = since
        self.state: Literal["unsent", "waiting", "held", "leaving", "over"] = "unsent"
        self.is_reported = self.was_queued = False
        self.drawn_at = self.first_token = self.times_late = 0
        self.obstacle: str | None = None  # The id of the rate that last held it back.
        # The server's text of the live limits that admitted it, if those replaced its own.
        self.admitted_terms: str | Literal[False] = False
        self.ready_at = self.first_delay = 0.0
        self.booking: Booking | None = None
        self.timer: Deadline | None = None
        self.withdrawal: Deadline | None = None
        self.confirmation: asyncio.Future[None] | None = None  # Of its release, if anyone may wait for that.

    @property
    def is_dropped(self) -> bool:
        return self.ticket is None

    def stop_waiting(self) -> None:
        if self.confirmation is not None and not self.confirmation.done():
            self.confirmation.set_result(None)


class Booking(NamedTuple):
    """A grant that the server made ahead of its start time. `grant` delivers it at `local_time`."""

    entry: Entry
    server_time: int
    local_time: float
    grant: Callable[[], None]


@final
class Operation:
    """A step of a batch other than entering or leaving. `terms`, if given, are sent before `arguments`."""

    __slots__ = ("answer", "arguments", "future", "is_dropped", "key", "name", "number", "since", "terms")

    def __init__(self, name: str, key: str = "", *arguments: object, terms: Terms | None = None) -> None:
        self.name = name
        self.key = key
        self.arguments = arguments
        self.terms = terms
        self.number = "0"
        self.since = 0.0
        self.is_dropped = False
        self.answer: list[Any] = []
        self.future: asyncio.Future[list[Any]] | None = None

    @property
    def group(self) -> str:
        return self.key

    @property
    def is_idempotent(self) -> bool:
        return self.name not in ("settle", "add", "reset")

    @property
    def is_upkeep(self) -> bool:
        """Whether it serves the session's tickets, as a recheck does, and no caller asked for it."""
        return self.future is None and self.is_idempotent

    @property
    def is_refund(self) -> bool:
        """A refund names the session that it is about, and so outlives it."""
        return self.name == "refund"

    def resolve(self) -> None:
        if self.future is not None and not self.future.done():
            self.future.set_result(self.answer)


class Outbox:
    """What waits for a batch: in arrival order if one batch can take it all, and else round-robin by key.

    In plain arrival order, a burst on one key would delay the shard's other keys until all of it was sent.

    Attributes:
        batch_size: The most items that the next batch may have.
        last_size: How many the last one had.
    """

    def __init__(self) -> None:
        self.batch_size, self.last_size = MAX_OPERATIONS, 0
        self._arrivals: deque[Entry | Operation] = deque()
        self._by_group: OrderedDict[str, deque[Entry | Operation]] = OrderedDict()
        self._held_groups: Counter[str] = Counter()
        self._held_back: list[Entry | Operation] = []
        self.add: Callable[[Entry | Operation], None] = self._arrivals.append
        self.add_first = self._arrivals.appendleft

    def __bool__(self) -> bool:
        return bool(self._arrivals or self._by_group)

    def clear(self) -> None:
        self._arrivals.clear()
        self._by_group.clear()
        self._held_back.clear()

    def hold_back(self, groups: set[str]) -> None:
        """Keep what is added to `groups` out of batches, until `resume`."""
        if groups:
            self._held_groups.update(groups)
            self.add = self._add_or_hold_back

    def resume(self, groups: set[str]) -> None:
        self._held_groups -= Counter(groups)
        if not self._held_groups:
            self.add = self._arrivals.append
        items, self._held_back = self._held_back, []
        for item in items:
            self.add(item)

    def _add_or_hold_back(self, item: Entry | Operation) -> None:
        (self._held_back if item.group in self._held_groups else self._arrivals).append(item)

    def compact(self, at_most: int) -> None:
        """Drop withdrawn items, which pile up in an outage. At most `at_most` items are still wanted."""
        if len(self._arrivals) > 2 * at_most + 100:
            wanted = [item for item in self._arrivals if not item.is_dropped]
            self._arrivals.clear()
            self._arrivals.extend(wanted)

    def take(self) -> list[Entry | Operation]:
        """Remove and return as many items as one batch may have. Some may have been dropped."""
        arrivals, by_group = self._arrivals, self._by_group
        if not by_group and len(arrivals) <= self.batch_size:
            taken = list(arrivals)
            if len(taken) == 1 or sum(map(len, map(_key_of, taken))) <= MAX_KEY_BYTES:
                arrivals.clear()
                self.last_size = len(taken)
                return taken
        while arrivals:
            item = arrivals.popleft()
            by_group.setdefault(item.group, deque()).append(item)
        taken, size = [], 0
        while by_group and len(taken) < self.batch_size and size < MAX_KEY_BYTES:
            group, items = by_group.popitem(last=False)
            item = items.popleft()
            if items:
                by_group[group] = items
            if not item.is_dropped:
                taken.append(item)
                size += len(item.key)
        self.last_size = len(taken)
        return taken


def shard_of(text: str) -> int:
    """Stored data depends on this, so it cannot change."""
    return zlib.crc32(text.encode("ascii")) % SHARDS


class Lease:
    """One lease covers all of this process's tickets on one shard. The server calls it a *session*.

    The server applies a session's batches once each and in order, so a gap in their numbers means that the
    server has lost data.
    """

    def __init__(self, session_id: str, clock: Callable[[], float]) -> None:
        self.id = session_id
        self._clock = clock
        self.confirmed = 0
        self.renewed_at = self.renew_at = self.ends_at = math.inf
        self.was_seen_expired = False
        # Notices that were pushed since the last reply. The next reply must start with the same ones.
        self.pushed = ""
        self.has_replicas = False
        self.is_exposed = False  # Whether a replica could be promoted that does not know of this session.
        self.expired = self._has_expired  # Bound once, as every hold keeps it.

    def _has_expired(self) -> bool:
        if self._clock() < self.ends_at:
            return False
        self.was_seen_expired = True
        return True


class Batch:
    """What was at the front of an outbox. It is sent unchanged until it is answered.

    Each of `steps` is a name, a number, a key's text, and what goes with them: the `Terms` of an "enter",
    whether a "leave" had started, or else the `Operation`.
    """

    __slots__ = (
        "attempts",
        "early_pushes",
        "first_contact",
        "leaving",
        "operations",
        "replicas_to_await",
        "server_time",
        "steps",
        "was_late",
    )

    def __init__(self, items: Iterable[Entry | Operation]) -> None:
        self.attempts = 0
        self.server_time = 0  # A lower bound on the server's clock at the last send, or 0 if unknown.
        self.first_contact = 0  # With a session's first batch, the link's first reading of that clock.
        self.replicas_to_await = 0
        self.was_late = False
        self.steps: list[tuple[str, str, str, Terms | bool | Operation]] = []
        self.leaving: list[Entry] = []
        self.operations: list[Operation] = []
        # Published notices that belong after this batch's reply, but arrived before it.
        self.early_pushes: list[tuple[int, str]] = []
        steps = self.steps
        for item in items:
            if type(item) is Operation:
                if not item.is_dropped:
                    self.operations.append(item)
                    steps.append((item.name, item.number, item.key, item))
            elif (ticket := item.ticket) is None:
                continue
            elif item.state == "unsent":
                item.state = "waiting"
                steps.append(("enter", item.number, item.key, ticket.terms))
            else:
                self.leaving.append(item)
                steps.append(("leave", item.number, item.key, ticket.started))


# See `BatchCodec.decode`.
BatchReply: TypeAlias = tuple[str, int, int, str, float]


class BatchCodec(Protocol):
    """Encodes one shard's batches for a backend's transport, and decodes the replies."""

    def encode(self, batch: Batch, lease: Lease, deadline: int, waiting: int, clock: ServerClock) -> Any:
        """Return the request for the lease's next batch. `waiting` counts its tickets not yet granted."""

    def decode(self, reply: Any) -> BatchReply:
        """Return the server's answer to a batch. Times are microseconds on its clock.

        Returns:
            outcome: "ok" if it was applied, now or before; "late" if it was past its deadline; or "gone" if
                the session has expired or has lost batches.
            now: The server's time.
            recheck_at: The latest time for the next batch, because another session may expire then; or 0.
            notices: The session's pending notices and then this batch's own, each a comma and a JSON array.
            reading_age: The seconds by which `now` arrived before the reply, if in an earlier message.
        """
