"""What each rate promises, worked out the slow way: a second at a time, in exact numbers.

Each ledger answers with a range. To admit more than `most` breaks a promise, and to keep a request of `least`
or less waiting wastes the rate. The two differ only where the library is free to choose.
"""

from dataclasses import dataclass
from fractions import Fraction

from keyedlock import Bucket, Reservoir, Window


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


class WindowLedger(Ledger):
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

    def _begun(self):
        return {(level, self.second if began is None else began) for level, began in self._worlds}

    def _after_tick(self, level, began):
        if began is None or self.second - began != self.rate.every:
            return level, began
        debt = max(0, -level)
        is_at_rest = self.rate.refill == self.rate.n and not debt
        return self.rate.refill - debt, None if is_at_rest else self.second


def ledger_for(rate):
    return {Window: WindowLedger, Bucket: BucketLedger, Reservoir: ReservoirLedger}[type(rate)](rate)
