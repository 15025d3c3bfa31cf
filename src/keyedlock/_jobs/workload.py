"""One primitive's jobs on one event loop."""

import asyncio
from collections.abc import Hashable
from typing import Any

from keyedlock._holds.loop_state import LoopState
from keyedlock._loop.cancellation import ShutdownSentinel


class Workload:
    """Finds flights and jobs by their ids, and cancels queued submissions when the loop shuts down."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.flights: dict[Hashable, Any] = {}
        self.jobs_by_id: dict[Hashable, Any] = {}
        self._queued: dict[asyncio.Future[Any], None] = {}
        self._sentinel = ShutdownSentinel(loop, "keyedlock backlog", self._cancel_queued)

    def add_queued(self, future: asyncio.Future[Any]) -> None:
        self._queued[future] = None
        self._sentinel.start()

    def remove_queued(self, future: asyncio.Future[Any]) -> bool:
        """Forget that the work was queued. Return whether it may start."""
        may_start = not self._sentinel.loop_is_ending
        del self._queued[future]
        if not self._queued:
            self._sentinel.stop()
        return may_start

    def _cancel_queued(self) -> None:
        # Last first, so that withdrawing one does not admit the one behind it.
        for future in list(self._queued)[::-1]:
            future.cancel()


def workload_of(loop_state: LoopState) -> Workload:
    if loop_state.workload is None:
        loop_state.workload = Workload(loop_state.loop)
    workload: Workload = loop_state.workload
    return workload
