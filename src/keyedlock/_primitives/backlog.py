"""Submitted work that is waiting, and so has no task for `asyncio.run` to cancel when it shuts down."""

import asyncio
import contextvars
from typing import Any

from keyedlock._core.cancellation import is_cancelling


class Backlog:
    """One task stands in for all that work, for as long as there is any. Cancelling it cancels the work.

    Otherwise each cancelled holder would admit a job, which would start as the loop closes and be cut off.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._futures: dict[asyncio.Future[Any], None] = {}
        self._emptied = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, future: asyncio.Future[Any]) -> None:
        self._futures[future] = None
        if self._task is None or self._task.done():
            # An empty context, or the task would keep some request's variables alive.
            self._task = self._loop.create_task(
                self._stand_in(), name="keyedlock backlog", context=contextvars.Context()
            )
            self._task.add_done_callback(self._on_task_done, context=contextvars.Context())

    def discard(self, future: asyncio.Future[Any]) -> None:
        if self._futures.pop(future, True) is None and not self._futures:
            self._emptied.set()

    def is_cancelling(self, future: asyncio.Future[Any]) -> bool:
        """Say whether `future` is about to be cancelled, and so must not start its work."""
        return is_cancelling(self._task) and future in self._futures

    async def _stand_in(self) -> None:
        while self._futures:
            self._emptied.clear()
            await self._emptied.wait()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        # Here, as a task that is cancelled before its first step runs no `except`.
        if task.cancelled():
            # Last first, so that withdrawing one does not admit the one behind it.
            for future in list(self._futures)[::-1]:
                future.cancel()
