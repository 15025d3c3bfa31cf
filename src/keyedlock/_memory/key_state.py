"""Everything that the engine knows about one key."""

import copy
import math
from collections.abc import Hashable

from keyedlock._core.protocols import Ticket
from keyedlock._core.rates import Rate, Reservoir
from keyedlock._core.terms import Terms
from keyedlock._memory.deadlines import Deadline
from keyedlock._memory.meters import Meter, new_meter
from keyedlock._memory.waiters import Waiters


class KeyState:
    """A key's holders, waiters and rate state."""

    __slots__ = ("alarm", "head_due", "holders", "key", "meters", "paused_until", "used", "waiters")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.holders: dict[Ticket, Deadline | None] = {}
        self.used = 0
        self.waiters = Waiters()
        self.meters: dict[str, Meter] = {}
        self.paused_until = -math.inf
        # When the first waiter may go in, if time alone holds it back.
        self.head_due = math.inf
        self.alarm: Deadline | None = None

    def meter(self, state_id: str, rate: Rate, now: float) -> Meter:
        meter = self.meters.get(state_id)
        # A reservoir at rest is new to other amounts, whether or not it has been dropped yet.
        if meter is None or (
            meter.rate is not rate and isinstance(rate, Reservoir) and meter.fresh_at() <= now
        ):
            meter = self.meters[state_id] = new_meter(rate)
        meter.rate = rate
        return meter

    def ready_at(self, terms: Terms, now: float) -> float:
        """Return when the pause and all the rates allow `terms`."""
        ready = self.paused_until
        for state_id, rate in terms.limits.rates.items():
            meter = self.meters.get(state_id)
            if meter is None or meter.rate is not rate:
                meter = self.meter(state_id, rate, now)
            allowed = meter.ready_at(1 if rate.per_call else terms.cost, now)
            if allowed > ready:
                ready = allowed
        return ready

    def draw(self, terms: Terms, now: float, due: float) -> None:
        """Spend what `ready_at` has just allowed."""
        for state_id, rate in terms.limits.rates.items():
            self.meters[state_id].draw(1 if rate.per_call else terms.cost, now, due)

    def estimate(self, terms: Terms, now: float) -> float:
        """As `ready_at`, but it neither starts a reservoir's period nor changes its amounts."""
        trial = KeyState(self.key)
        trial.paused_until = self.paused_until
        trial.meters = {
            i: copy.copy(m) if isinstance(m.rate, Reservoir) else m for i, m in self.meters.items()
        }
        return trial.ready_at(terms, now)

    def can_never_fit(self, terms: Terms, now: float) -> bool:
        """Say whether `terms` needed a reservoir's first fill, which is gone, and exceeds its refills."""
        return any(
            self.meter(state_id, rate, now).ready_at(terms.cost, now) == math.inf
            for state_id, rate in terms.limits.rates.items()
            if isinstance(rate, Reservoir) and rate.every is not None and not rate.per_call
        )

    def fresh_at(self) -> float:
        """Return when this key, left alone, equals one that was never used."""
        return max([self.paused_until, *(meter.fresh_at() for meter in self.meters.values())])
