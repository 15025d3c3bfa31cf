"""uvloop on a virtual clock."""

import contextvars
import heapq
import itertools

import uvloop

_A_YEAR = 365 * 24 * 3600


class VirtualUvloop(uvloop.Loop):
    """Jumps to the next timer after a turn in which nothing was scheduled. It is for programs without I/O.

    Each timer is also one of uvloop's own, set far ahead, so the loop shows it as it would any other.
    """

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._timers = []
        self._numbers = itertools.count()
        self._is_busy = True
        super().call_soon(self._tick)

    def time(self):
        return self._now

    def call_soon(self, callback, *args, context=None):
        self._is_busy = True
        return super().call_soon(callback, *args, context=context)

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        handle = super().call_later(_A_YEAR, callback, *args, context=context)
        heapq.heappush(self._timers, (when, next(self._numbers), handle, callback, args, context))
        return handle

    def _tick(self):
        was_busy, self._is_busy = self._is_busy, False
        while self._timers and (self._timers[0][0] <= self._now or not (was_busy or self._is_busy)):
            when, _, handle, callback, args, context = heapq.heappop(self._timers)
            if not handle.cancelled():
                self._now = max(self._now, when)
                self._is_busy = True
                super().call_soon(self._fire, handle, callback, args, context=context)
        super().call_soon(self._tick)

    def _fire(self, handle, callback, args):
        if not handle.cancelled():
            handle.cancel()
            callback(*args)
