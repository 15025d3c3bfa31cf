"""Everything that one `RedisBackend` has going on one event loop."""

import asyncio
import contextlib
import itertools
import os
import secrets
from collections.abc import AsyncGenerator, Callable
from typing import Any
from weakref import WeakSet, finalize

from redis.asyncio import RedisCluster

from keyedlock._core.errors import LOOP_ENDED, Closed, KeyedLockError
from keyedlock._core.events import logger
from keyedlock._core.leaks import never_collect
from keyedlock.redis._lane import Lane
from keyedlock.redis._layout import SHARDS, queue_keys, wake_channel
from keyedlock.redis._listener import Listener
from keyedlock.redis._requests import Command
from keyedlock.redis._server import Client, Server
from keyedlock.redis._shard import Shard
from keyedlock.redis._timing import Timing
from keyedlock.redis._wires import ClusterWire, DirectWire

_open_links: WeakSet["Link"] = WeakSet()


def _disown_after_fork() -> None:
    """Never collect the parent's connections: closing one would take it out of the parent's own epoll."""
    for link in _open_links:
        never_collect(link)
    _open_links.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)


class Link:
    """The shards, the lanes that carry their batches, and the subscription. It connects on first use.

    It closes with its loop, or once its `owner` is collected, so an idle link must not refer to that.
    """

    def __init__(
        self,
        owner: object,
        loop: asyncio.AbstractEventLoop,
        target: str | Client,
        prefix: str,
        timing: Timing,
        on_reaped: Callable[[str, list[Any]], None],
    ) -> None:
        self.loop = loop
        self.timing = timing
        self.server = server = Server(target, timing.patience)
        self.on_reaped = on_reaped
        self.is_closed = self._is_stopped = False
        self._pid = os.getpid()
        self._id = secrets.token_urlsafe(9)
        self._session_numbers = itertools.count(1)
        self.channel = wake_channel(prefix, self._id)
        if isinstance(server.client, RedisCluster):
            # A lane each, so that one master's outage does not hold up the others' renewals.
            self._lanes = [Lane(loop, server, ClusterWire(server), timing) for _ in range(SHARDS)]
        else:
            # Two, so that under load Redis works on one's batches while we work on the other's replies.
            self._lanes = [Lane(loop, server, DirectWire(server, timing), timing) for _ in range(2)]
        self.shards = [
            Shard(self, number, queue_keys(prefix, number), lane.server_clock, lane.mark_ready)
            for number, lane in zip(range(SHARDS), itertools.cycle(self._lanes))
        ]
        self._listener = Listener(server, timing, self.channel, self._on_message, self._catch_up)
        self._closing: asyncio.Task[None] | None = None
        # A loop closes its async generators last of all, which is the only notice of its end that it gives.
        self._farewell = self._close_with_loop()
        with contextlib.suppress(StopIteration):
            self._farewell.asend(None).send(None)
        self._finalizer = finalize(owner, self._close_soon)
        self._finalizer.atexit = False
        _open_links.add(self)

    def new_session_id(self, shard: int) -> str:
        return f"{self._id}.{shard}.{next(self._session_numbers)}"

    def listen(self) -> None:
        if not self.is_closed:
            self._listener.start()

    async def flush(self) -> None:
        """Wait until Redis has confirmed all that was sent so far, or has been given up on."""
        if self._is_stopped:
            return
        pending = [shard.ledger.ask(Command("flush")) for shard in self.shards if shard.has_unconfirmed_work]
        for outcome in await asyncio.gather(*pending, return_exceptions=True):
            if isinstance(outcome, BaseException) and not isinstance(outcome, KeyedLockError):
                raise outcome

    async def aclose(self, reason: str) -> None:
        await asyncio.shield(self._close(reason))

    def end(self) -> None:
        """End the requests of a loop that another has taken over from. Their leases free them on Redis."""
        self._finalizer.detach()
        if self._pid == os.getpid() and not self.loop.is_closed() and not self.is_closed:
            self._end_requests(LOOP_ENDED)

    def _close(self, reason: str) -> asyncio.Task[None]:
        # `asyncio.run` cancels a closing that is under way, and then it is done again at the loop's end.
        if self._closing is None or self._closing.cancelled():
            self._end_requests(reason)
            self._closing = self.loop.create_task(self._disconnect())
        return self._closing

    def _close_soon(self) -> None:
        if self._pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self.loop.call_soon_threadsafe(self._close, LOOP_ENDED)

    def _end_requests(self, reason: str) -> None:
        self.is_closed = True
        for shard in self.shards:
            shard.ledger.end_all(reason, Closed(reason))

    async def _disconnect(self) -> None:
        await self.flush()
        self._is_stopped = True
        await self._listener.aclose()
        for lane in self._lanes:
            await lane.aclose()
        for shard in self.shards:
            shard.stop()
        await self.server.aclose()
        self._finalizer.detach()
        _open_links.discard(self)

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self._pid == os.getpid():
                await self.aclose(LOOP_ENDED)

    def _catch_up(self) -> None:
        for shard in self.shards:
            shard.catch_up()

    def _on_message(self, message: str) -> None:
        try:
            session_id, after_batch, offset, notices = message.split(" ", 3)
            shard, position = self.shards[int(session_id.split(".")[1])], (int(after_batch), int(offset))
        except (ValueError, IndexError):
            logger.warning("Ignored a message on %s that keyedlock did not send.", self.channel)
        else:
            shard.on_push(session_id, *position, notices)
