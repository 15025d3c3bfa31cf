"""One connection and its thread, as the event loop sees them, and the requests that run there.

Transactions run on a thread because other processes wait for them: on the loop, every delay of the
application's would hold up the whole fleet.
"""

import asyncio
import contextlib
import contextvars
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from keyedlock._api.errors import BackendError, BackendUnavailable, KeyedLockError
from keyedlock._loop.per_loop import clock_of
from keyedlock._loop.threads import start_thread, unpatched
from keyedlock._remote.client.link import Shard
from keyedlock._remote.client.transport import Sender, Watchdog
from keyedlock._remote.server.store import (
    Changes,
    Connection,
    ConnectionOptions,
    Read,
    Row,
    ShardsLocked,
    Store,
    StoreChanged,
    Transaction,
)

T = TypeVar("T")

Handler: TypeAlias = Callable[[Connection, list[Any]], list[Any]]
Query: TypeAlias = Callable[[Connection], Any]

# Seconds. A round that takes longer reports its progress to the watchdog, which wakes the loop.
_QUICK = 0.02


class TransportRequest(NamedTuple):
    """`handler` runs on the connection's thread, once for all the payloads that are waiting for it.

    It returns a reply for each. A payload must be plain data, because the event loop runs meanwhile.
    """

    handler: Handler
    payload: Any


class OperationCodec(Generic[T]):
    """A `StoreCodec` whose `handler` takes single operations, and returns an answer for each."""

    def __init__(self, handler: Handler) -> None:
        self._handler = _ForLists(handler)

    def encode(self, operations: list[T], now: float) -> TransportRequest:
        return TransportRequest(self._handler, operations)

    def decode(self, reply: list[Any], now: float) -> list[Any]:
        return reply


@dataclass(frozen=True)
class _ForLists:
    """Applies `handler` to lists of operations. Those with one handler are equal, and share a call."""

    handler: Handler

    def __call__(self, connection: Connection, lists: list[list[Any]]) -> list[Any]:
        answers = iter(self.handler(connection, [operation for each in lists for operation in each]))
        return [[next(answers) for _ in each] for each in lists]


def run_queries(connection: Connection, queries: list[Query]) -> list[Any]:
    """Run each query on its own. This is the handler for operations that gain nothing from batching."""
    return [query(connection) for query in queries]


def commit(shards: list[int], changes: Changes, connection: Connection) -> None:
    """Commit changes that depend on no read."""
    connection.transact(Transaction(shards, [], lambda now, rows: changes))


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: object) -> None:
    """Have the loop run `callback`, from another thread."""
    try:
        loop.call_soon_threadsafe(callback, *arguments, context=contextvars.Context())
    except RuntimeError:  # The loop has ended.
        return


class _Round:
    """The requests that go to the thread together. Clearing `owner` makes the thread skip the rest."""

    def __init__(self, owner: "ConnectionThread", sent_at: float) -> None:
        self.owner: ConnectionThread | None = owner
        self.sent_at = sent_at
        self.senders: dict[Handler, list[Sender]] = {}
        self.requests: dict[Handler, list[tuple[int, Any]]] = {}  # Each is a shard and a payload.


class _Worker(Connection):
    """The thread's side. While idle it does not refer to its `ConnectionThread`, so that can be collected.

    Handlers reach the store's connection through it, so that it sees each answer.

    Attributes:
        is_waiting: Whether the thread is waiting for the store, as opposed to deciding or being idle.
        turn_wait: The seconds that its last transaction took to get the rows that it decided on.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, store: Store, options: ConnectionOptions) -> None:
        self.connection = store.connection(replace(options, on_progress=self._report_progress))
        self.rounds = unpatched("queue", "SimpleQueue")()
        self.ended: asyncio.Future[None] = loop.create_future()
        self.is_waiting = self._is_open = False
        self.turn_wait = 0.0
        self._loop = loop
        self._store = store
        self._round: _Round | None = None
        self._began = 0.0

    def work(self) -> None:
        while (each := self.rounds.get()) is not None:
            self._round, self._began = each, time.monotonic()
            for handler, requests in each.requests.items():
                self._serve(each, handler, requests)
        self.close()
        call_on(self._loop, self.ended.set_result, None)

    def open(self) -> None:
        self.connection.open()
        self._is_open = True
        self._report_progress()

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.connection.close()

    def transact(self, transaction: Transaction) -> None:
        began = time.monotonic()
        shards, reads, decide, is_read_only, senders = transaction

        def watched(now: int, rows: list[list[Row]]) -> Changes | None:
            self.is_waiting, self.turn_wait = False, time.monotonic() - began
            self._report_progress()
            try:
                return decide(now, rows)
            finally:
                self.is_waiting = True

        self.connection.transact(Transaction(shards, reads, watched, is_read_only, senders))

    def read(self, reads: Sequence[Read]) -> list[list[Row]]:
        self.is_waiting = True
        rows = self.connection.read(reads)
        self.is_waiting = False
        self._report_progress()
        return rows

    def scan_keys(self, shard: int, prefixes: Sequence[str], after: str, limit: int) -> list[Row]:
        return self.connection.scan_keys(shard, prefixes, after, limit)

    def claim_names(self) -> list[str]:
        return self.connection.claim_names()

    def _serve(self, round_: _Round, handler: Handler, requests: list[tuple[int, Any]]) -> None:
        outcomes: list[Any] = []
        self.is_waiting = True
        try:
            if round_.owner is not None and not self._is_open:
                self.open()
            if round_.owner is not None:
                outcomes = self._apply(handler, requests)
        except Exception as error:
            self._is_open = False
            with contextlib.suppress(Exception):  # Or the thread would end, with its senders unanswered.
                self.connection.reset()
            outcomes = [self._store.translate(error)] * len(requests)
        self.is_waiting = False
        if (owner := round_.owner) is not None:
            call_on(self._loop, owner.on_outcomes, round_, handler, outcomes)

    def _apply(self, handler: Handler, requests: list[tuple[int, Any]]) -> list[Any]:
        """Return each request's reply, or the `ShardsLocked` that it was left out for."""
        try:
            return handler(self, [payload for _, payload in requests])
        except ShardsLocked as locked:
            others = [(shard, payload) for shard, payload in requests if shard not in locked.shards]
            replies = iter(self._apply(handler, others) if others else ())
            return [locked if shard in locked.shards else next(replies) for shard, _ in requests]

    def _report_progress(self) -> None:
        if self._round and (owner := self._round.owner) and time.monotonic() - self._began > _QUICK:
            call_on(self._loop, owner.on_progress)


class ConnectionThread:
    """Runs one round at a time on the thread. Each round takes all the senders that are ready.

    Attributes:
        locked_shards: Those whose last request failed for their own sake, while the store answered.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, store: Store, options: ConnectionOptions) -> None:
        self.locked_shards: set[int] = set()
        self._loop = loop
        self._clock = clock_of(loop)
        self._store = store
        self._worker = _Worker(loop, store, options)
        self._timeout = options.silence_timeout
        self._watchdog = Watchdog(loop, self._timeout, self._on_silence)
        self._ready: list[Sender] = []
        self._round: _Round | None = None
        self._is_starting = self._is_urgent = self._has_thread = self._is_closed = False
        self._context = contextvars.Context()
        weakref.finalize(self, self._worker.rounds.put, None).atexit = False

    @property
    def turn_wait(self) -> float:
        return self._worker.turn_wait

    def submit(self, sender: Sender) -> None:
        self._ready.append(sender)
        self._start_soon()

    def is_silent_for(self, seconds: float) -> bool:
        return self._worker.is_waiting and self._watchdog.is_silent_for(seconds)

    def stop(self) -> asyncio.Future[None] | None:
        """Disconnect, and return a future of the thread's end if there is a thread."""
        self._is_closed = True
        self._abandon()
        self._worker.rounds.put(None)
        return self._worker.ended if self._has_thread else None

    def on_progress(self) -> None:
        self._watchdog.note_activity(expects_more=self._round is not None)

    def on_outcomes(self, round_: _Round, handler: Handler, outcomes: list[Any]) -> None:
        if round_ is not self._round:
            return
        senders, now = round_.senders.pop(handler), self._clock()
        try:
            for sender, outcome in zip(senders, outcomes, strict=True):
                self.locked_shards.discard(sender.shard)
                if isinstance(outcome, ShardsLocked):
                    self.locked_shards.add(sender.shard)
                    sender.on_failure(self._unavailable("a stalled transaction keeps its rows locked"))
                elif isinstance(outcome, StoreChanged):
                    if isinstance(sender, Shard):
                        sender.lose_session(str(outcome))
                    sender.on_failure(BackendError(str(outcome)))
                elif isinstance(outcome, KeyedLockError):
                    sender.on_failure(outcome)
                else:
                    self._watchdog.timeout = self._timeout
                    sender.on_reply(outcome, round_.sent_at, now)
        finally:
            # End the round only after all the replies, or one sender's `send_now` would start the next round
            # without the others.
            if not round_.senders:
                self._round = round_.owner = None
            self.on_progress()
            self.send_now() if self._is_urgent else self._start_soon()

    def send_now(self) -> None:
        """Start the next round now, or else the moment that this one ends."""
        self._is_urgent = bool(self._ready)
        if self._round is None and self._ready:
            self._start()

    def _start_soon(self) -> None:
        """Start a round once the tasks that are already due have run, as each may add to it.

        So a task that a reply wakes gets its next request out in the same turn of the loop.
        """
        if self._round is None and not self._is_starting and not self._loop.is_closed():
            self._is_starting = True
            self._loop.call_soon(self._start_as_planned, context=self._context)

    def _start_as_planned(self) -> None:
        self._is_starting = False
        if self._round is None and self._ready:
            self._start()

    def _start(self) -> None:
        if self._is_closed:
            return
        round_ = self._round = _Round(self, self._clock())
        for sender in self._ready:
            if (request := sender.take_request(round_.sent_at)) is not None:
                round_.senders.setdefault(request.handler, []).append(sender)
                round_.requests.setdefault(request.handler, []).append((sender.shard, request.payload))
        self._ready, self._is_urgent = [], False
        if not round_.senders:
            self._round = None
            return
        self._watchdog.expect_reply()
        self._worker.rounds.put(round_)
        if not self._has_thread:
            # If no thread can be started, the watchdog fails this round, and the next round tries again.
            with contextlib.suppress(RuntimeError):
                start_thread(self._worker.work, "keyedlock-store")
                self._has_thread = True

    def _on_silence(self) -> None:
        # The thread is busy, not waiting, so the store is not to blame.
        if self._has_thread and not self._worker.is_waiting:
            self.on_progress()
            self._watchdog.expect_reply()
            return
        senders = self._abandon()
        # Lengthen the timeout after each one in a row, because the link may only be slow.
        self._watchdog.timeout = min(self._watchdog.timeout + self._timeout, 3 * self._timeout)
        self.locked_shards.clear()
        for sender in senders:
            sender.on_failure(self._unavailable("it does not answer"))
        self._start_soon()

    def _abandon(self) -> list[Sender]:
        round_, self._round = self._round, None
        self._watchdog.stop()
        self.on_progress()
        if round_ is None:
            return []
        round_.owner = None
        self._worker.connection.abort()
        return [sender for senders in round_.senders.values() for sender in senders]

    def _unavailable(self, reason: str) -> BackendUnavailable:
        return BackendUnavailable(f"{self._store} is not available ({reason})")
