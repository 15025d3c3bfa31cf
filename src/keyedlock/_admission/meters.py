"""What each rate remembers about one key. Time is always an argument.

The Lua in `keyedlock/redis/_queues/lua` does the same arithmetic, and a property test holds the two together.
"""

import bisect
import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from keyedlock._admission.window import Carried, WindowMeter
from keyedlock._api.rates import Bucket, Quota, Rate, Reservoir, Window, period_around
from keyedlock._api.usage import Allowance, limit_of

# How many past levels a bucket keeps for working out refunds.
MAX_LOWS = 8

# Gives the start and the end of a quota's period around `now`, on the clock of `now`.
Calendar: TypeAlias = Callable[[Quota, float], tuple[float, float]]


def epoch_calendar(quota: Quota, now: float) -> tuple[float, float]:
    """The calendar of a clock that counts seconds since 1970."""
    return period_around(now, quota.per, quota.tz)


class Meter(Protocol):
    """The state of one rate. `rate` is that of the latest request, as limits can change between requests."""

    rate: Any

    def ready_at(self, cost: int, now: float) -> float:
        """Return when `cost` fits, which may be in the past or never. Asking spends nothing."""

    def draw(self, cost: int, now: float, due: float) -> None:
        """Spend `cost`, even into debt. `due` is when a waiter would have been let in by a perfect timer."""

    def refund(self, amount: int, drawn_at: float, now: float) -> None:
        """Give back part of a draw, unless time has already done so."""

    def allowance(self, now: float) -> Allowance:
        """Return what is left, which a debt may take below 0. Asking changes nothing."""

    def forgettable_at(self) -> float:
        """Return when this state equals that of a key that was never used."""


class BucketMeter:
    """How far the bucket was from full at one instant. In units of cost, so that it survives a new `n`."""

    __slots__ = ("_at", "_drawn_under", "_lows", "_owed", "rate")

    def __init__(self, rate: Bucket) -> None:
        self.rate = self._drawn_under = rate
        self._owed = 0.0
        self._at = -math.inf
        # A monotonic queue of (time of a draw, what was owed just before it), which bounds refunds.
        self._lows: list[tuple[float, float]] = []

    def ready_at(self, cost: int, now: float) -> float:
        rate = self.rate
        ready = self._at + (self._owed - (rate.burst - cost)) * rate.per / rate.n
        # A bucket that has filled under its old rate may have been dropped, so it is full under any other.
        return ready if rate is self._drawn_under else min(ready, self.forgettable_at())

    def draw(self, cost: float, now: float, due: float) -> None:
        if due < self._at:
            due = self._at
        if owed := self.owed_at(due):
            self._note_low(due, owed)
        else:
            self._lows = [(due, 0.0)]
        self._owed, self._at, self._drawn_under = owed + cost, due, self.rate

    @property
    def pace(self) -> int:
        return self._drawn_under.n

    def owed_at(self, due: float) -> float:
        if due < self._at:
            due = self._at
        owed = self._owed - (due - self._at) * self.rate.n / self.rate.per
        return 0.0 if owed <= 0 or due >= self.forgettable_at() else owed

    def owes_as_much_as(self, other: "BucketMeter") -> bool:
        return self._at == other._at and self._owed >= other._owed

    def under(self, rate: Bucket) -> "BucketMeter":
        """Return this level in a bucket of `rate`'s size, which refills at the quicker of the two paces."""
        old = self._drawn_under
        if old.n / old.per > rate.n / rate.per:
            rate = Bucket(old.n, per=old.per, burst=rate.burst)
        meter = BucketMeter(rate)
        meter._owed, meter._at = self._owed, self._at
        return meter

    def refund(self, amount: int, drawn_at: float, now: float) -> None:
        # Refund at most the least that was owed since the draw. Any more would have overflowed the bucket.
        index = bisect.bisect_right(self._lows, (drawn_at, math.inf))
        later = self._lows[index:]
        back = min(amount, later[0][1] if later else self._owed)
        self._owed = max(0.0, self._owed - back)
        del self._lows[index:]
        for at, owed in later:
            self._note_low(at, owed - back)

    def allowance(self, now: float) -> Allowance:
        rate = self.rate
        full_in = min(self._at + self._owed * rate.per / rate.n, self.forgettable_at()) - now
        if full_in <= 0:
            return Allowance(rate.burst, None)
        owed = self._owed - (now - self._at) * rate.n / rate.per
        return Allowance(max(0, math.floor(rate.burst - owed + 1e-9)), full_in)

    def forgettable_at(self) -> float:
        # Not `rate`, or merely asking under a quicker one would have a slow bucket forgotten early.
        return self._at + self._owed * self._drawn_under.per / self._drawn_under.n

    def _note_low(self, at: float, owed: float) -> None:
        lows = self._lows
        while lows and lows[-1][1] >= owed:
            lows.pop()
        lows.append((at, owed))
        if len(lows) > MAX_LOWS:
            # Merge the two closest lows. That can only shrink a refund, and by no more than their difference.
            index = min(range(MAX_LOWS), key=lambda i: lows[i + 1][1] - lows[i][1])
            lows[index : index + 2] = [(lows[index + 1][0], lows[index][1])]


class Remainder(NamedTuple):
    level: int
    began: float
    ends_at: float


class ReservoirMeter:
    """What is left, and when the present period began. A reservoir at rest has no period."""

    __slots__ = ("_began", "has_moved", "level", "rate")

    def __init__(self, rate: Reservoir) -> None:
        self.rate = rate
        self.level = rate.n
        self.has_moved = False
        self._began: float | None = None

    def ready_at(self, cost: int, now: float) -> float:
        meter = self
        # Only a change of level records a reset. Or its amount would depend on who happened to ask first.
        if self._began is not None and self._began + (self.rate.every or math.inf) <= now:
            meter = copy.copy(self)
        meter._catch_up(now)
        if cost <= meter.level:
            return -math.inf
        return math.inf if cost > (self.rate.refill or -1) else meter._reaches(cost)

    def draw(self, cost: int, now: float, due: float) -> None:
        self._catch_up(now)
        if self._began is None:
            # A period that had already ended would refill it again at once, and so on without end.
            self._began = due if due + (self.rate.every or 0) > now else now
        self.level -= cost

    def refund(self, amount: int, drawn_at: float, now: float) -> None:
        self._catch_up(now)
        if self.rate.every is None or (self._began is not None and drawn_at >= self._began):
            self.level += amount

    def allowance(self, now: float) -> Allowance:
        trial = copy.copy(self)
        trial._catch_up(now)
        is_refilling = self.rate.refill is not None and self._began is not None and trial._began is not None
        return Allowance(max(0, trial.level), trial.refilled_at() - now if is_refilling else None)

    def forgettable_at(self) -> float:
        if self.rate.every is None:
            # Even at a level of `n`, since the next request may come with another `n`.
            return -math.inf if self._began is None else math.inf
        return self.refilled_at() if self.rate.refill == self.rate.n else math.inf

    def refilled_at(self) -> float:
        return self._reaches(self.rate.refill or 0)

    def resets_with(self, other: "ReservoirMeter") -> bool:
        return self._began == other._began and self.level >= 0  # A debt takes more periods.

    def change_period(self, rate: Reservoir, now: float) -> None:
        self._catch_up(now)  # The time until now has passed under the old one.
        self.rate, self.has_moved = rate, True

    def join(self, twins: list["ReservoirMeter"], rate: Reservoir) -> None:
        """Share their period, and have no more left in it than any of them that is as large as `rate`."""
        self.rate = rate
        # A first fill's meter is kept for good, so its level may be from long ago.
        since = self._began if rate.every and rate.refill != rate.n else None
        for twin in twins:
            if twin._began is None or (since is not None and twin._began + (rate.every or 0) <= since):
                continue
            self._began = twin._began if self._began is None else max(self._began, twin._began)
            if limit_of(twin.rate) >= limit_of(rate):
                self.level = min(self.level, twin.level)

    def spent_under(self, heir: Reservoir, now: float) -> Remainder | None:
        """Return what is left for `heir`, unless that is all, or the shorter of their periods has passed."""
        began = self.refilled_at() - (self.rate.every or 0)
        ends_at = began + min(self.rate.every or 0, heir.every or 0)
        is_spent = self.level < max(heir.n, heir.refill or 0)
        return Remainder(max(0, self.level), began, ends_at) if is_spent and ends_at > now else None

    def _reaches(self, level: int) -> float:
        every, refill = self.rate.every, self.rate.refill
        if self._began is None or every is None or refill is None:
            return -math.inf
        return self._began + every * max(1, math.ceil((level - self.level) / refill))

    def _catch_up(self, now: float) -> None:
        every, refill = self.rate.every, self.rate.refill
        if every is None or refill is None:
            return
        if refill == self.rate.n and self.forgettable_at() <= now:
            self.level, self._began = refill, None
        elif self._began is None:
            self._began = now
        else:
            periods = math.floor((now - self._began) / every)
            if self._began + every * (periods + 1) <= now:  # The division rounded down across a boundary.
                periods += 1
            if periods > 0:
                self._began += every * periods
                self.level = min(refill, self.level + refill * periods)


class QuotaMeter:
    """What was spent in the period from `start` to `end`. A debt ends with its period."""

    __slots__ = ("_calendar", "end", "rate", "spent", "start")

    def __init__(self, rate: Quota, calendar: Calendar) -> None:
        self.rate = rate
        self.spent = 0
        self.start = self.end = -math.inf
        self._calendar = calendar

    def ready_at(self, cost: int, now: float) -> float:
        self._catch_up(now)
        return -math.inf if self.spent + cost <= self.rate.n else self.end

    def draw(self, cost: int, now: float, due: float) -> None:
        self._catch_up(now)
        self.spent += cost

    def refund(self, amount: int, drawn_at: float, now: float) -> None:
        self._catch_up(now)
        if drawn_at >= self.start:
            self.spent = max(0, self.spent - amount)

    def allowance(self, now: float) -> Allowance:
        self._catch_up(now)
        return Allowance(self.rate.n - self.spent, self.end - now)

    def forgettable_at(self) -> float:
        return self.end if self.spent else -math.inf

    def carried(self, heir: Quota, now: float) -> Carried:
        return Carried(self.spent, self.end, self.end)

    def _catch_up(self, now: float) -> None:
        if now >= self.end:
            self.spent = 0
            self.start, self.end = self._calendar(self.rate, now)


def new_meter(rate: Rate, calendar: Calendar = epoch_calendar) -> Meter:
    if isinstance(rate, Window):
        return WindowMeter(rate)
    if isinstance(rate, Quota):
        return QuotaMeter(rate, calendar)
    return BucketMeter(rate) if isinstance(rate, Bucket) else ReservoirMeter(rate)
