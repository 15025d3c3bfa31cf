"""Calendar periods on a loop's clock, which does not count from any date."""

import time
from weakref import WeakKeyDictionary

from keyedlock._api.calendar import period_around
from keyedlock._api.rates import Quota
from keyedlock._loop.timers import Deadlines, real_monotonic

# Below this, a change in the offset is noise, and following it could count a period's last moment twice.
_LEAST_STEP = 0.5


class WallClock:
    """A `Calendar`. A test's virtual clock starts at the real date, and then moves the date with it."""

    def __init__(self, loop_time: float) -> None:
        self._offset = time.time() - loop_time
        self.is_real = abs(loop_time - real_monotonic()) < 1

    def __call__(self, quota: Quota, now: float) -> tuple[float, float]:
        # The system's clock may have been set, or the machine suspended.
        if self.is_real and abs((offset := time.time() - real_monotonic()) - self._offset) > _LEAST_STEP:
            self._offset = offset
        start, end = period_around(now + self._offset, quota.per, quota.tz)
        if end - self._offset <= now:  # Rounding.
            start, end = period_around(end, quota.per, quota.tz)
        return min(start - self._offset, now), end - self._offset


_clocks: WeakKeyDictionary[Deadlines, WallClock] = WeakKeyDictionary()


def calendar_of(deadlines: Deadlines) -> WallClock:
    """Return the one calendar of a backend's loop, which must outlast each name's engine."""
    if deadlines not in _clocks:
        _clocks[deadlines] = WallClock(deadlines.clock())
    return _clocks[deadlines]
