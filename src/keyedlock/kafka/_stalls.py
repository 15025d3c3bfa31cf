"""Noticing that the process or its loop stood still for so long that the group may have moved on."""

import asyncio
import functools
import sys
import time
from collections.abc import Callable

from keyedlock._core.events import logger

_TICK_SECONDS = 0.1

# Not the loop's clock: uvloop's stands still within a turn, and a monotonic one while the machine sleeps.
if sys.platform == "linux":
    _now = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    _now = time.time


class StallWatch:
    """After a stall, our place in the group is in doubt until the group confirms it.

    Stalls with no calm moment between them count as one, as a heartbeat takes several turns of the loop.
    """

    def __init__(self, label: str, limit: float, on_stall: Callable[[], object]) -> None:
        self._label = label
        self._limit = limit
        self._on_stall = on_stall
        self._calm_at = _now()
        self._stalls = 0
        self._confirmed = asyncio.Event()
        self._confirmed.set()

    async def run(self) -> None:
        self._calm_at = _now()
        while True:
            before = _now()
            await asyncio.sleep(_TICK_SECONDS)
            self.count()
            if (now := _now()) - before < 2 * _TICK_SECONDS:
                self._calm_at = now

    def count(self) -> int:
        """Return how many stalls there have been. This reads the clock, so it is right straight after one."""
        now = _now()
        if now - self._calm_at > self._limit:
            message = "%s: the event loop stood still for %.3g s. No record starts until the group answers."
            logger.warning(message, self._label, now - self._calm_at)
            self._calm_at = now
            self._stalls += 1
            self._confirmed.clear()
            self._on_stall()
        return self._stalls

    def doubt(self) -> asyncio.Event | None:
        """If our place is in doubt, return an event that is set when it is confirmed."""
        self.count()
        return None if self._confirmed.is_set() else self._confirmed

    def confirm(self, count: int) -> None:
        """Take the group's yes to a question that was asked after `count` stalls."""
        if count == self.count():
            self._confirmed.set()
