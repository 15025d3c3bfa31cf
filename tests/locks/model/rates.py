"""What each rate promises, worked out the slow way: a second at a time, in exact numbers.

Each ledger answers with a range. To admit more than `most` breaks a promise, and to keep a request of `least`
or less waiting wastes the rate. The two differ only where the library is free to choose.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

from keyedlock import Bucket, Quota, Reservoir, Window


def short_period_around(moment):
    """Stands in for the calendar. As in the real one, periods differ in length: 3, 2 and 4 seconds."""
    bounds = [moment // 9 * 9 + offset for offset in (0, 3, 5, 9)]
    return max(bound for bound in bounds if bound <= moment), min(bound for bound in bounds if bound > moment)


def limit_of(rate):
    """Return what a rested key has."""
    if isinstance(rate, Reservoir):
        return rate.refill or rate.n
    return rate.burst if isinstance(rate, Bucket) else rate.n


def largest_cost(rate):
    if rate.per_call or (isinstance(rate, Reservoir) and rate.every is None):
        return math.inf
    return max(rate.n, rate.refill) if isinstance(rate, Reservoir) else limit_of(rate)


@dataclass
class Charge:
    second: int
    amount: int


class Ledger:
    """Everything that was charged to one rate on one key."""

    def __init__(self, rate):
        self.rate = rate
        self.second = 0
        self.charges = []

    def share_of(self, cost):
        return 1 if self.rate.per_call else cost

    def charge(self, amount):
        self.charges.append(Charge(self.second, amount))
        return self.charges[-1]

    def refund(self, charge, amount):
        charge.amount -= amount

    def tick(self):
        self.second += 1

    def notice_request(self):
        """A request is waiting, or has just been made."""

    def least(self):
        return self.most()

    def room_under(self, rate):
        """Return `least` and `most` if the limit were that of `rate`. What was spent stays spent."""
        more = limit_of(rate) - limit_of(self.rate)
        return self.least() + more, self.most() + more

    def check_usage(self, usage, rate):
        least, most = self.room_under(rate)
        assert (usage.rate, usage.limit) == (rate, limit_of(rate))
        assert max(0, math.floor(least)) <= usage.remaining <= max(0, most), f"{least} to {most}: {usage}"
        assert self.may_reset_in(usage.resets_in), usage


class QuotaLedger(Ledger):
    def most(self):
        start, _ = short_period_around(self.second)
        return self.rate.n - sum(charge.amount for charge in self.charges if charge.second >= start)

    def may_reset_in(self, seconds):
        return seconds == short_period_around(self.second)[1] - self.second


class WindowLedger(Ledger):
    def may_reset_in(self, seconds):
        ends = [charge.second + self.rate.per - self.second for charge in self.charges if charge.amount]
        return seconds == max((end for end in ends if end > 0), default=None)

    def most(self):
        span = range(self.second + 1)[-int(self.rate.per) :]
        return self.rate.n - sum(charge.amount for charge in self.charges if charge.second in span)


class BucketLedger(Ledger):
    def __init__(self, rate):
        super().__init__(rate)
        self._drip = Fraction(rate.n, int(rate.per))
        self._certain = rate.burst

    def most(self):
        """Replay the whole history, as though each settled cost had been known from the start."""
        level = self.rate.burst
        for second in range(self.second + 1):
            level = min(self.rate.burst, level + self._drip)
            level -= sum(charge.amount for charge in self.charges if charge.second == second)
        return level

    def least(self):
        return self._certain

    def may_reset_in(self, seconds):
        return seconds != 0 and self.least() <= self.rate.burst - (seconds or 0) * self._drip <= self.most()

    def charge(self, amount):
        self._certain -= amount
        return super().charge(amount)

    def refund(self, charge, amount):
        # Only the part that time cannot have given back already is certain to be returned.
        self._certain += max(0, amount - self._drip * (self.second - charge.second))
        super().refund(charge, amount)

    def tick(self):
        super().tick()
        self._certain = min(self.rate.burst, self._certain + self._drip)


class ReservoirLedger(Ledger):
    """Follows each `(level, second at which the period began)` that is possible. At rest there is no period.

    A request that was admitted and cancelled before it could start may or may not have begun a period.
    """

    def __init__(self, rate):
        super().__init__(rate)
        self._worlds = {(rate.n, None)}

    def most(self):
        return max(level for level, _ in self._worlds)

    def least(self):
        return min(level for level, _ in self._worlds)

    def may_reset_in(self, seconds):
        if self.rate.every is None:
            return seconds is None
        return any(seconds == self._until_refilled(*world) for world in self._worlds)

    def charge(self, amount):
        self._worlds = {(level - amount, began) for level, began in self._begun()}
        return super().charge(amount)

    def refund(self, charge, amount):
        self._worlds = {
            (level + amount if began is not None and began <= charge.second else level, began)
            for level, began in self._worlds
        }

    def notice_request(self):
        can_rest = self.rate.refill == self.rate.n
        self._worlds = self._begun() | (self._worlds if can_rest else set())

    def tick(self):
        super().tick()
        self._worlds = {self._after_tick(*world) for world in self._worlds}

    def _until_refilled(self, level, began):
        if began is None:
            return None
        resets = 1 + math.ceil(max(0, -level) / self.rate.refill)
        return began + resets * self.rate.every - self.second

    def _begun(self):
        return {(level, self.second if began is None else began) for level, began in self._worlds}

    def _after_tick(self, level, began):
        if began is None or self.second - began != self.rate.every:
            return level, began
        debt = max(0, -level)
        is_at_rest = self.rate.refill == self.rate.n and not debt
        return self.rate.refill - debt, None if is_at_rest else self.second


def ledger_for(rate):
    kinds = {Window: WindowLedger, Bucket: BucketLedger, Reservoir: ReservoirLedger, Quota: QuotaLedger}
    return kinds[type(rate)](rate)
