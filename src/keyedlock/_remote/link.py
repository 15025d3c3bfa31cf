"""Everything that one backend has going on one event loop."""

import asyncio
import contextlib
import itertools
import os
import secrets
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet, WeakValueDictionary, finalize

from keyedlock._api.errors import LOOP_ENDED, Closed
from keyedlock._api.events import logger
from keyedlock._loop.threads import never_collect
from keyedlock._remote.batches import SHARDS, BatchCodec
from keyedlock._remote.courier import Courier, StoreCodec
from keyedlock._remote.lane import Road
from keyedlock._remote.shard import Shard
from keyedlock._remote.timing import Timing
from keyedlock._remote.wire import Wire

T = TypeVar("T")

# Not a WeakSet, which cannot be copied while another thread adds to it.
_open_links: WeakValueDictionary[int, "Link"] = WeakValueDictionary()


def _disown_after_fork() -> None:
    """Never collect the parent's connections: closing one would take it out of the parent's own epoll."""
    for ref in _open_links.valuerefs():
        if (link := ref()) is not None and link.pid != os.getpid():
            never_collect(link)
            _open_links.pop(id(link), None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)


class Driver(Protocol):
    """All that is particular to one kind of server, on one loop."""

    @property
    def wire(self) -> Wire: ...

    def channel(self, link_id: str) -> str:
        """Return where other processes' batches are to publish this link's notices."""

    def batch_codec(self, shard: int, channel: str) -> BatchCodec: ...


class Link:
    """The shards and the stores' couriers, on one road. It connects on first use.

    It closes with its loop, or once its `owner` is collected, so an idle link must not refer to that.
    """

    def __init__(
        self,
        owner: object,
        loop: asyncio.AbstractEventLoop,
        driver: Driver,
        timing: Timing,
        on_reaped: Callable[[str, list[Any]], None],
    ) -> None:
        _disown_after_fork()  # Some servers fork without running the hooks.
        self.road = Road(loop, timing, driver.wire)
        self.on_reaped = on_reaped
        self.is_closed = False
        self.pid = os.getpid()
        self._id = secrets.token_urlsafe(9)
        self._session_numbers = itertools.count(1)
        self._channel = driver.channel(self._id)
        self.shards = [
            Shard(self, number, driver.batch_codec(number, self._channel)) for number in range(SHARDS)
        ]
        self._couriers: WeakSet[Courier[Any]] = WeakSet()
        self._closing: asyncio.Task[None] | None = None
        # A loop closes its async generators last of all, which is the only notice of its end that it gives.
        self._farewell = self._close_with_loop()
        with contextlib.suppress(StopIteration):
            self._farewell.asend(None).send(None)
        self._finalizer = finalize(owner, self._close_soon)
        self._finalizer.atexit = False
        _open_links[id(self)] = self

    def new_courier(self, shard: int, codec: StoreCodec[T]) -> Courier[T]:
        courier = Courier(self.road, shard, codec)
        self._couriers.add(courier)
        if self.is_closed:
            courier.close()
        return courier

    def new_session_id(self, shard: int) -> str:
        return f"{self._id}.{shard}.{next(self._session_numbers)}"

    def listen(self) -> None:
        if not self.is_closed:
            self.road.wire.subscribe(self._channel, self._on_message, self._catch_up)

    async def flush(self) -> None:
        """Wait until the server has confirmed the releases so far, or has been given up on."""
        if pending := [done for shard in self.shards if (done := shard.ledger.flush()) is not None]:
            await asyncio.gather(*pending)

    async def aclose(self, reason: str) -> None:
        await asyncio.shield(self._close(reason))

    def end(self) -> None:
        """End the requests of a link that the backend has dropped. At worst, their leases will free them."""
        self._finalizer.detach()
        _disown_after_fork()
        if self.pid == os.getpid() and not self.road.loop.is_closed() and not self.is_closed:
            self._end_requests(LOOP_ENDED)

    def _close(self, reason: str) -> asyncio.Task[None]:
        # `asyncio.run` cancels a closing that is under way, and then it is done again at the loop's end.
        if self._closing is None or self._closing.cancelled():
            self._end_requests(reason)
            self._closing = self.road.loop.create_task(self._disconnect())
        return self._closing

    def _close_soon(self) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self.road.loop.call_soon_threadsafe(self._close, LOOP_ENDED)

    def _end_requests(self, reason: str) -> None:
        self.is_closed = True
        for shard in self.shards:
            shard.ledger.end_all(reason, Closed(reason))
        for courier in self._couriers:
            courier.close()

    async def _disconnect(self) -> None:
        await self.flush()
        if answers := [answer for courier in self._couriers for answer in courier.close()]:
            await asyncio.wait(answers)
        for lane in [*self.shards, *self._couriers, *self.road.probes.values()]:
            lane.stop()
        await self.road.wire.aclose()
        self._finalizer.detach()
        _open_links.pop(id(self), None)

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self.pid == os.getpid():
                await self.aclose(LOOP_ENDED)

    def _catch_up(self) -> None:
        for shard in self.shards:
            shard.catch_up()

    def _on_message(self, message: str) -> None:
        try:
            session_id, after_batch, offset, notices = message.split(" ", 3)
            shard, position = self.shards[int(session_id.split(".")[1])], (int(after_batch), int(offset))
        except (ValueError, IndexError):
            logger.warning("Ignored a message on %s that keyedlock did not send.", self._channel)
        else:
            shard.on_push(session_id, *position, notices)


class Couriers(Generic[T]):
    """A store's courier for each shard that it uses. They start afresh whenever the link does."""

    def __init__(self, get_link: Callable[[], Link], new_codec: Callable[[int], StoreCodec[T]]) -> None:
        self._get_link = get_link
        self._new_codec = new_codec
        self._link: Link | None = None
        self._by_shard: dict[int, Courier[T]] = {}

    def of(self, shard: int) -> Courier[T]:
        link = self._get_link()
        if link is not self._link:
            self._link, self._by_shard = link, {}
        if shard not in self._by_shard:
            self._by_shard[shard] = link.new_courier(shard, self._new_codec(shard))
        return self._by_shard[shard]
