"""Carrying every request of one backend, over two connections and a third that listens."""

import asyncio
import os
from collections.abc import Callable, Hashable
from typing import Any

from keyedlock._api.errors import KeyedLockError
from keyedlock._remote.shard import Shard
from keyedlock._remote.timing import Timing
from keyedlock._remote.wire import Sender
from keyedlock.postgres._claims import FIRST_CLAIM_SHARD
from keyedlock.postgres._connection.database import Database, turn_timeout
from keyedlock.postgres._connection.listener import ECHO, Listener
from keyedlock.postgres._connection.pipe import Pipe
from keyedlock.postgres._connection.requests import WireRequest, run_queries
from keyedlock.postgres._connection.settings import Address
from keyedlock.postgres._queues.codec import BatchRequest


class _Echo:
    """A `Sender` of one message to our own listener."""

    shard, renews_a_lease = 0, True

    def __init__(self, channel: str, on_sent: Callable[[], None]) -> None:
        self._channel = channel
        self._on_sent = on_sent

    def take_request(self, now: float) -> WireRequest:
        return WireRequest(run_queries, self._publish)

    def on_reply(self, reply: Any, sent_at: float, now: float) -> None:
        self._on_sent()

    def on_failure(self, error: KeyedLockError) -> None:
        """Do nothing: the listener sends another later."""

    def _publish(self, database: Database) -> None:
        literal = database.connection.literal
        database.connection.run(f"SELECT pg_catalog.pg_notify({literal(self._channel)}, {literal(ECHO)})")


class PostgresWire:
    """See `Wire`. Leases have a connection of their own, so that a renewal never waits behind claims."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        address: Address,
        listen_address: Address | None,
        schema: str,
        timing: Timing,
        *,
        is_read_only: bool,
    ) -> None:
        self._loop = loop
        self._address = address
        self._listen_address = listen_address
        self._timing = timing
        self._is_read_only = is_read_only
        self._stores = Pipe(loop, address, schema, timing, is_read_only=is_read_only)
        self._leases = Pipe(
            loop, address, schema, timing, is_read_only=is_read_only, on_request=self._renew_together
        )
        self._shards: dict[int, Shard] = {}
        self._renew_all_at = 0.0
        self._listeners: dict[str, Listener] = {}
        self._is_closed = False
        self._pid = os.getpid()

    def carry(self, sender: Sender) -> None:
        if sender.shard not in self._shards and isinstance(sender, Shard):
            self._shards[sender.shard] = sender
        self._pipe_of(sender).carry(sender)

    def hurry(self) -> None:
        self._leases.hurry()
        self._stores.hurry()

    def probe(self, shard: int) -> WireRequest:
        return WireRequest(run_queries, _probe_reading if self._is_read_only else _probe_writing)

    def server_of(self, shard: int) -> Hashable:
        return None

    def silence(self, sender: Sender, seconds: float) -> str | None:
        # A server that is well is silent too, for as long as we may have to wait for our turn.
        is_silent = self._pipe_of(sender).is_silent_for(seconds + turn_timeout(self._timing))
        return f"{self._address.name} does not answer" if is_silent else None

    def subscribe(self, channel: str, on_message: Callable[[str], None], on_live: Callable[[], None]) -> None:
        if self._is_closed:
            return
        if channel not in self._listeners:
            self._listeners[channel] = Listener(
                self._loop,
                self._listen_address or self._address,
                channel,
                self._timing,
                may_be_pooled=self._listen_address is None,
                on_message=on_message,
                on_live=on_live,
                send_echo=lambda on_sent: self.carry(_Echo(channel, on_sent)),
                waiting=lambda: [shard for shard in self._shards.values() if shard.ledger.waiting],
            )
        self._listeners[channel].tend()

    def unsubscribe(self, channel: str, on_message: Callable[[str], None]) -> None:
        if listener := self._listeners.get(channel):
            listener.stop()

    async def aclose(self) -> None:
        if threads := self._stop():
            # A thread cannot be stopped while it connects, and then ends by itself.
            await asyncio.wait(threads, timeout=0.5)

    def close_if_orphaned(self) -> None:
        """Disconnect if the loop was closed with no chance for `aclose`. A fork leaves its parent's alone."""
        if not self._is_closed and self._loop.is_closed() and self._pid == os.getpid():
            self._stop()

    def _stop(self) -> list[asyncio.Future[None]]:
        self._is_closed = True
        parts: list[Pipe | Listener] = [self._leases, self._stores, *self._listeners.values()]
        return [ended for part in parts if (ended := part.stop()) is not None]

    def _pipe_of(self, sender: Sender) -> Pipe:
        return self._leases if sender.renews_a_lease else self._stores

    def _renew_together(self, request: WireRequest) -> None:
        """Have every lease share a renewal's commit, so that an idle process makes one and not sixteen."""
        is_renewal = isinstance(request.payload, BatchRequest) and not request.payload.steps
        if is_renewal and (now := self._loop.time()) >= self._renew_all_at:
            self._renew_all_at = now + self._timing.renew_after / 2
            for shard in self._shards.values():
                if shard.shard != request.payload.shard:
                    shard.catch_up()


def _probe_reading(database: Database) -> None:
    database.call_alone("now")


def _probe_writing(database: Database) -> None:
    """Commit a write that changes no data. Like any other, it needs the synchronous standby, if any."""

    def write_back(revisions: list[list[int]]) -> tuple[str, None]:
        return database.select("write_claims", shards=revisions, as_of=0, most_forgotten=0), None

    shards = [FIRST_CLAIM_SHARD]
    database.transact(shards, database.select("revisions", shards=shards), write_back)
