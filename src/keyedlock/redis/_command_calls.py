"""Carrying a queue's operations to `commands.lua`, as many to a round trip as have gathered."""

import asyncio
import contextvars
import json
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from keyedlock._core.command_store import Rejection
from keyedlock._core.errors import BackendUnavailable, Closed, KeyedLockError
from keyedlock._core.loops import clock_of
from keyedlock.redis._calls import BACKEND_CLOSED
from keyedlock.redis._command_layout import QueueLayout
from keyedlock.redis._layout import to_json
from keyedlock.redis._link import Link
from keyedlock.redis._scripts import Script

_MAX_OPERATIONS = 100
_MAX_PAYLOAD = 1 << 20
# A short lease makes the backend impatient, but no lease hangs on these calls and they can be large.
_LEAST_PATIENCE = 1.0


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


@dataclass(slots=True)
class Operation:
    """One entry of the script's list. `size` is the length of its payload."""

    name: str
    keys: list[str]
    arguments: list[Any]
    size: int = 0
    # When it was first sent: on our clock, and no later than that on the server's (0 if that is unknown).
    sent_at: float | None = None
    server_sent_at: int = 0


@dataclass(slots=True)
class _Request:
    operation: Operation
    answer: asyncio.Future[Any]
    give_up_at: float
    failures: int = 0


class Courier:
    """Keeps one call in flight, and gives each operation its own `unavailable_after` in an outage."""

    def __init__(self, link: Link, layout: QueueLayout, script: Script) -> None:
        self._link = link
        self._layout = layout
        self._script = script
        self._clock = clock_of(link.loop)
        self._requests: deque[_Request] = deque()
        self._task: asyncio.Task[None] | None = None
        self._clock_offset: float | None = None

    def ask(self, operation: Operation) -> asyncio.Future[Any]:
        """Return a future of the answer. Cancelling it withdraws an operation that has not been sent."""
        answer = self._link.loop.create_future()
        self._requests.append(
            _Request(operation, answer, self._clock() + self._link.timing.unavailable_after)
        )
        if self._task is None:
            self._start()
        return answer

    def _start(self) -> None:
        self._task = asyncio.Task(
            self._run(), loop=self._link.loop, name="keyedlock-redis-commands", context=contextvars.Context()
        )
        self._task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        # `asyncio.run` cancels every task on its way out, and commands still have to be handed back.
        self._task = None
        if any(not request.answer.done() for request in self._requests):
            self._start()

    async def _run(self) -> None:
        timing, failures = self._link.timing, 0
        while batch := self._next_batch():
            error: KeyedLockError | None = None
            try:
                async with asyncio.timeout(max(timing.patience, _LEAST_PATIENCE)):
                    await self._exchange(batch)
            except Closed as closed:
                error = closed
            except Exception as cause:
                error = self._link.server.translate(cause)
            finally:
                self._requests.extendleft(each for each in reversed(batch) if not each.answer.done())
            if error is None:
                failures = 0
            else:
                failures += 1
                self._give_up(error, batch)
                await asyncio.sleep(timing.backoff(failures))

    def _next_batch(self) -> list[_Request]:
        batch: list[_Request] = []
        size = 0
        while self._requests and len(batch) < _MAX_OPERATIONS and size < _MAX_PAYLOAD:
            request = self._requests.popleft()
            if not request.answer.done():
                batch.append(request)
                size += request.operation.size
        return batch

    async def _exchange(self, batch: list[_Request]) -> None:
        link, layout, offset = self._link, self._layout, self._clock_offset
        if link.is_closed:
            raise Closed(BACKEND_CLOSED)
        now = self._clock()
        positions = {layout.index: 1, layout.pending: 2}
        operations = []
        for request in batch:
            each = request.operation
            if each.sent_at is None:
                each.sent_at, each.server_sent_at = now, 0 if offset is None else int(now * 1000 + offset)
            keys = [positions.setdefault(key, len(positions) + 1) for key in each.keys]
            operations.append([each.name, each.server_sent_at, keys, each.arguments])
        header = [layout.name, layout.channel, milliseconds(link.timing.lease / 2), offset is None]
        reply = await link.server.run(self._script, list(positions), [to_json(header), to_json(operations)])
        received_at = self._clock()
        server_time, *answers = json.loads(reply.decode("latin-1"))
        self._clock_offset = server_time - received_at * 1000
        for request, (ok, answer) in zip(batch, answers, strict=False):
            if request.answer.done():
                continue
            if ok:
                request.answer.set_result(answer)
            else:
                request.answer.set_exception(Rejection(f"{link.server.address} refused ({answer})"))

    def _give_up(self, error: KeyedLockError, batch: list[_Request]) -> None:
        now = self._clock()
        is_outage = isinstance(error, BackendUnavailable)
        for request in self._requests if is_outage else batch:
            request.failures += 1
            # Two attempts at least, as the first may have met a connection that was closed while idle.
            is_over = not is_outage or (request.failures > 1 and now >= request.give_up_at)
            if is_over and not request.answer.done():
                own = type(error)(str(error))
                own.__cause__ = error.__cause__
                request.answer.set_exception(own)
