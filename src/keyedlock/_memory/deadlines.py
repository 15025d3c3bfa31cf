"""Any number of deadlines behind one loop timer."""

import asyncio
import contextvars
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from sortedcontainers import SortedList

from keyedlock._core.loops import clock_of

T = TypeVar("T")

# When it is due, a tie-breaker, what to call, and with what.
Deadline: TypeAlias = tuple[float, int, Callable[[Any], None], Any]


class Deadlines:
    """Unlike the loop's own timers, these leave nothing behind when cancelled, and never fire early."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.clock = clock_of(loop)
        self._entries: SortedList[Deadline] = SortedList()
        self._sequence = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._armed_for = math.inf

    def add(self, when: float, callback: Callable[[T], None], argument: T) -> Deadline:
        deadline = (when, next(self._sequence), callback, argument)
        self._entries.add(deadline)
        if when < self._armed_for:
            self._arm(when)
        return deadline

    def cancel(self, deadline: Deadline) -> None:
        self._entries.discard(deadline)

    def clear(self) -> None:
        self._entries.clear()

    def _arm(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._armed_for = when
        # An empty context, or the timer would keep some request's variables alive.
        self._timer = self.loop.call_at(when, self._fire, context=contextvars.Context())

    def _fire(self) -> None:
        self._timer = None
        self._armed_for = -math.inf  # The callbacks add deadlines; arm once, after them all.
        now = self.clock()
        try:
            while self._entries and self._entries[0][0] <= now:
                _, _, callback, argument = self._entries.pop(0)
                callback(argument)
        finally:
            self._armed_for = math.inf
            if self._entries:
                self._arm(self._entries[0][0])
