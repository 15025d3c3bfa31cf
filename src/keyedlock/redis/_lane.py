"""Carrying the batches of some shards to Redis, one round trip at a time."""

import asyncio
import contextvars

from keyedlock._core.cancellation import is_cancelling
from keyedlock._core.loops import clock_of
from keyedlock.redis._server import Server
from keyedlock.redis._shard import Shard
from keyedlock.redis._timing import ServerClock, Timing
from keyedlock.redis._watchdog import Watchdog
from keyedlock.redis._wires import Wire


class Lane:
    """All that its shards asked for during one turn of the loop, or one round trip, goes out together."""

    def __init__(self, loop: asyncio.AbstractEventLoop, server: Server, wire: Wire, timing: Timing) -> None:
        self.server_clock = ServerClock(max_age=10 * timing.lease)
        self._loop = loop
        self._clock = clock_of(loop)
        self._server = server
        self._wire = wire
        self._timing = timing
        self._watchdog = Watchdog(loop)
        self._timeouts = 0
        self._ready: dict[Shard, None] = {}
        self._idle: asyncio.Future[None] | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_closed = False

    def mark_ready(self, shard: Shard) -> None:
        self._ready[shard] = None
        if self._idle is not None and not self._idle.done():
            self._idle.set_result(None)
        elif self._task is None:
            self._start()

    async def aclose(self) -> None:
        self._is_closed = True
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        self._watchdog.stop()
        await self._wire.aclose()

    def _start(self) -> None:
        if not self._is_closed and not self._loop.is_closed():
            # Not `create_task`: an eager task factory would start sending inside the caller's `enter`.
            self._task = asyncio.Task(
                self._run(), loop=self._loop, name="keyedlock-redis", context=contextvars.Context()
            )
            self._task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        # `asyncio.run` cancels every task on its way out, and the others' releases still have to be sent.
        self._task = self._idle = None
        if self._ready:
            self._start()

    async def _run(self) -> None:
        # redis-py can swallow a cancellation, and `asyncio.run` would then wait for this task for ever.
        while not self._is_closed and not is_cancelling(self._task):
            if not self._ready:
                self._idle = self._loop.create_future()
                await self._idle
            await self._exchange()

    async def _exchange(self) -> None:
        sent_at = self._clock()
        shards, self._ready = self._ready, {}
        sending = [(shard, *prepared) for shard in shards if (prepared := shard.next_batch(sent_at))]
        if not sending:
            return
        replies: list[str | Exception]
        patience = self._timing.patience_after(self._timeouts)
        try:
            with self._watchdog.watch(self._task, sent_at + patience):
                replies = await self._wire.exchange(
                    [(shard.keys, arguments) for shard, _, arguments in sending]
                )
        except asyncio.CancelledError:
            self._ready.update(shards)
            raise
        except TimeoutError:
            replies = [TimeoutError(f"no answer within {patience:.3g} s")] * len(sending)
            self._timeouts += 1
        except Exception as error:
            replies = [error] * len(sending)
        else:
            self._timeouts = 0
        now = self._clock()
        for (shard, batch, _), reply in zip(sending, replies, strict=True):
            if isinstance(reply, str):
                shard.on_reply(batch, reply, sent_at, now)
            else:
                shard.on_failure(self._server.translate(reply), sent_at)
