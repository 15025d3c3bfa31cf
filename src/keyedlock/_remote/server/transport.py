"""Carrying every request of one backend, over two connections and a third that listens for notices."""

import asyncio
import functools
import os
import secrets
from collections.abc import Callable, Hashable
from typing import Any

from keyedlock._api.errors import KeyedLockError
from keyedlock._remote.client.batches import MAX_OPERATIONS, Outbox
from keyedlock._remote.client.link import Shard
from keyedlock._remote.client.timing import Timing
from keyedlock._remote.client.transport import Sender
from keyedlock._remote.server.listener import ECHO, Listener
from keyedlock._remote.server.store import (
    Changes,
    Connection,
    ConnectionOptions,
    Store,
    Transaction,
)
from keyedlock._remote.server.thread import (
    ConnectionThread,
    TransportRequest,
    commit,
    run_queries,
)

_SMALL_BATCH = 16


def lock_timeout(timing: Timing) -> float:
    return min(timing.lease / 6, 2.0)


def options_for(channel: str, timing: Timing, *, is_read_only: bool) -> ConnectionOptions:
    # A healthy store is silent while we wait for a lock, so allow it longer than that.
    silence_timeout = max(timing.attempt_timeout, 2 * lock_timeout(timing))
    return ConnectionOptions(
        channel, timing.lease, lock_timeout(timing), silence_timeout, lambda: None, is_read_only
    )


class _Echo:
    """A `Sender` of one message to our own listener."""

    shard, renews_a_lease = -1, True

    def __init__(self, channel: str, on_sent: Callable[[], None]) -> None:
        self._channel = channel
        self._on_sent = on_sent

    def take_request(self, now: float) -> TransportRequest:
        return TransportRequest(
            run_queries, functools.partial(commit, [], Changes(messages=[(self._channel, ECHO)]))
        )

    def on_reply(self, reply: Any, sent_at: float, now: float) -> None:
        self._on_sent()

    def on_failure(self, error: KeyedLockError) -> None:
        """Do nothing: the listener sends another later."""


class StoreTransport:
    """See `Transport`. Leases have a connection of their own, so that a renewal never waits behind claims."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        store: Store,
        timing: Timing,
        *,
        is_read_only: bool,
    ) -> None:
        self._loop = loop
        self._store = store
        self.on_cut: Callable[[], None] = lambda: None  # Never called, as a commit is not forgotten.
        self._timing = timing
        self.options = options_for(f"keyedlock:{secrets.token_urlsafe(9)}", timing, is_read_only=is_read_only)
        self._claims = ConnectionThread(loop, store, self.options)
        self._leases = ConnectionThread(loop, store, self.options)
        self._shards: dict[int, Shard] = {}
        self._renew_all_at = 0.0
        self._listeners: dict[str, Listener] = {}
        self._is_closed = False
        self._pid = os.getpid()

    def submit(self, sender: Sender) -> None:
        if isinstance(sender, Shard):
            self._shards[sender.shard] = sender
            self._size_batch(sender.tickets.outbox)
            if not sender.tickets.outbox:
                self._renew_with(sender)
        self._thread_for(sender).submit(sender)

    def send_now(self) -> None:
        self._leases.send_now()
        self._claims.send_now()

    def probe(self, shard: int) -> TransportRequest:
        if self.options.is_read_only:
            return TransportRequest(run_queries, _probe_reading)
        # Like any commit, an empty one fails on a standby, and waits for a synchronous one.
        return TransportRequest(run_queries, functools.partial(commit, [shard], Changes()))

    def server_of(self, shard: int) -> Hashable:
        # A locked shard has an outage of its own, which the others must not share.
        is_locked = shard in self._leases.locked_shards or shard in self._claims.locked_shards
        return shard if is_locked else None

    def describe_silence(self, sender: Sender, seconds: float) -> str | None:
        # A healthy store is also silent while we wait for a lock, so allow for that.
        is_silent = self._thread_for(sender).is_silent_for(seconds + self.options.lock_timeout)
        return f"{self._store} does not answer" if is_silent else None

    def subscribe(self, channel: str, on_message: Callable[[str], None], on_live: Callable[[], None]) -> None:
        if self._is_closed:
            return
        if channel not in self._listeners:
            self._listeners[channel] = Listener(
                self._loop,
                self._store,
                self.options,
                self._timing,
                on_message=on_message,
                on_live=on_live,
                send_echo=lambda on_sent: self.submit(_Echo(channel, on_sent)),
                waiting=lambda: [shard for shard in self._shards.values() if shard.tickets.waiting],
            )
        self._listeners[channel].maintain()

    def unsubscribe(self, channel: str, on_message: Callable[[str], None]) -> None:
        if listener := self._listeners.get(channel):
            listener.stop()

    async def aclose(self) -> None:
        if threads := self._stop():
            # A thread that is still connecting cannot be stopped. It ends by itself, so do not wait long.
            await asyncio.wait(threads, timeout=0.5)

    def close_if_orphaned(self) -> None:
        """Disconnect if the loop was closed without `aclose`. A forked child leaves its parent's alone."""
        if not self._is_closed and self._loop.is_closed() and self._pid == os.getpid():
            self._stop()

    def _stop(self) -> list[asyncio.Future[None]]:
        self._is_closed = True
        parts: list[ConnectionThread | Listener] = [self._leases, self._claims, *self._listeners.values()]
        return [ended for part in parts if (ended := part.stop()) is not None]

    def _thread_for(self, sender: Sender) -> ConnectionThread:
        return self._leases if sender.renews_a_lease else self._claims

    def _size_batch(self, outbox: Outbox) -> None:
        """Keep the line for a turn well within the lock timeout, as every process's renewals wait in it.

        A batch is at most twice the last, so that a fleet that gets busy all at once sees the line in time.
        """
        long_wait = self.options.lock_timeout / 2
        growth = long_wait / max(self._leases.turn_wait, long_wait / 2)
        size = round(max(outbox.last_size, _SMALL_BATCH) * growth)
        outbox.batch_size = min(max(size, _SMALL_BATCH // 2), MAX_OPERATIONS)

    def _renew_with(self, first: Shard) -> None:
        """Renew all the leases with the first, so that an idle process makes one commit, not sixteen."""
        if (now := self._loop.time()) >= self._renew_all_at:
            self._renew_all_at = now + self._timing.renew_after / 2
            for shard in self._shards.values():
                if shard is not first:  # It may only be sending a batch again, and would then send two.
                    shard.catch_up()


def _probe_reading(connection: Connection) -> None:
    connection.transact(Transaction([], [], lambda now, rows: None, is_read_only=True))
