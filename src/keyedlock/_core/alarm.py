"""A timer that is cheap to ask for again and again."""

import asyncio
import contextvars
import math
from collections.abc import Callable


class Alarm:
    """Rings at the earliest time that it was asked for. The callback must check whether anything is due."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        self._loop = loop
        self._callback = callback
        self._when = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def ring_by(self, when: float) -> None:
        if when < self._when:
            self.cancel()
            self._when = when
            self._timer = self._loop.call_at(when, self._ring, context=contextvars.Context())

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._when = None, math.inf

    def _ring(self) -> None:
        self._timer, self._when = None, math.inf
        self._callback()
