"""What a rate takes over from meters other than its own. `carry_over.lua` does the same.

Each period has a meter of its own, as it has under fixed limits. A meter that the rates do not name is a
*predecessor* of the rates of its kind, for as long as it counts anything. With several of a kind, there is no
telling which one it was, so its heirs are the one with the nearest period and all those with longer ones.

A reservoir with a *first fill*, whose `refill` is not its `n`, is never forgotten. A meter for each period
would hand that fill out again and stay for good, so its one meter moves to each new period.

Rates of one kind and period are *twins*. Their ids go by position, so after any change to the list, live or
fixed, what a rate has spent may be in a twin's meter. Once they are *in step*, it is all in its own.
"""

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from keyedlock._admission.meters import BucketMeter, Meter, ReservoirMeter
from keyedlock._api.rates import LONGEST, Bucket, Quota, Rate, Reservoir
from keyedlock._api.terms import Limits
from keyedlock._api.usage import Allowance


def is_carried_over(meters: dict[str, Any], limits: Limits, now: float) -> bool:
    """Say whether each rate's own meter is enough to judge it, for as long as only `limits` draw."""
    rates = limits.rates
    for old_id, meter in meters.items():
        if old_id not in rates and (
            limits.answered_at is not None or (_first_twin(old_id) in rates and meter.forgettable_at() > now)
        ):
            return False
    if "+" in "".join(rates):
        for one, other in itertools.permutations(rates, 2):
            if _first_twin(one) == _first_twin(other) and not _is_in_step(
                rates[one], meters.get(one), rates[other], meters.get(other), now
            ):
                return False
    return True


def _is_in_step(rate: Rate, meter: Any, twin_rate: Rate, twin: Any, now: float) -> bool:
    if _has_first_fill(rate) != _has_first_fill(twin_rate):
        return False  # Only one of them comes to rest, so their periods drift apart.
    if meter is None or twin is None:
        return meter is twin
    if isinstance(meter, BucketMeter):
        return meter.pace == rate.n and (rate.n > twin_rate.n or meter.owes_as_much_as(twin))
    if isinstance(meter, ReservoirMeter):
        return meter.rate == rate and meter.resets_with(twin)
    # The first twin has seen all the draws of the others, so equal totals are the same draws.
    return bool(meter.rate.n - meter.allowance(now)[0] == twin.rate.n - twin.allowance(now)[0])


def carry_levels_over(meters: dict[str, Any], limits: Limits, now: float) -> None:
    """Give each reservoir's own meter the level that it goes on from."""
    if any(isinstance(rate, Reservoir) for rate in limits.rates.values()):
        _match_twin_levels(meters, limits.rates, now)
        if limits.answered_at is not None:
            _move_first_fills(meters, limits.rates, now)


def _match_twin_levels(meters: dict[str, Any], rates: Mapping[str, Rate], now: float) -> None:
    """If any of some twin reservoirs is new to its meter, have each go on from the others' meters."""
    in_use = {
        i: copy.copy(m) for i, m in meters.items() if type(m) is ReservoirMeter and m.forgettable_at() > now
    }
    changed = {_first_twin(i) for i, rate in rates.items() if i not in in_use or in_use[i].rate != rate}
    for state_id, rate in rates.items():
        if isinstance(rate, Reservoir) and _first_twin(state_id) in changed:
            twins = [m for m in _twins(in_use, state_id) if _has_first_fill(m.rate) == _has_first_fill(rate)]
            if twins:
                if state_id not in in_use:
                    meters[state_id] = ReservoirMeter(rate)
                meters[state_id].join(twins, rate)


def _move_first_fills(meters: dict[str, Any], rates: Mapping[str, Rate], now: float) -> None:
    """Give each such reservoir that has no meter one that the rates do not name, the nearest pairs first.

    A meter that has moved before goes ahead of the rest. Fixed limits may still use one of those, and would
    get their first fill again each time that it was taken.
    """
    pairs = [
        (not meter.has_moved, _distance(_period(rate), _period(meter.rate)), state_id, old_id)
        for state_id, rate in rates.items()
        if _has_first_fill(rate) and (state_id not in meters or meters[state_id].forgettable_at() <= now)
        for old_id, meter in meters.items()
        if old_id not in rates and _has_first_fill(meter.rate) and meter.rate.per_call == rate.per_call
    ]
    served = set()
    for *_, state_id, old_id in sorted(pairs):
        if state_id not in served and old_id in meters:
            served.add(state_id)
            meters[state_id] = meters.pop(old_id)
            meters[state_id].change_period(rates[state_id], now)


def predecessors(meters: dict[str, Meter], rates: Mapping[str, Rate], now: float) -> dict[str, list[Any]]:
    """Return them by the id of each heir, and drop the meters that count nothing any more."""
    found: dict[str, list[Any]] = {}
    for old_id in [each for each in meters if each not in rates]:
        meter = meters[old_id]
        if meter.forgettable_at() <= now:
            del meters[old_id]
        elif _first_twin(old_id) not in rates and _adds_anything(old_id, meter, now):
            old = _period(meter.rate)
            periods = {i: _period(rate) for i, rate in rates.items() if _inherits(rate, meter.rate)}
            nearest = min(periods.values(), key=lambda new: _distance(new, old), default=old)
            for state_id, period in periods.items():
                if period >= min(nearest, old):
                    found.setdefault(state_id, []).append(meter)
    return found


def _adds_anything(state_id: str, meter: Meter, now: float) -> bool:
    if isinstance(meter, ReservoirMeter):
        return meter.refilled_at() > now
    return isinstance(meter, BucketMeter) or state_id == _first_twin(state_id)


def _first_twin(state_id: str) -> str:
    """Every list that has any of the twins has this one, so its meter has seen all their draws."""
    return state_id.rstrip("+")


def _twins(by_id: Mapping[str, Any], state_id: str) -> list[Any]:
    return [each for i, each in by_id.items() if i != state_id and _first_twin(i) == _first_twin(state_id)]


def _inherits(rate: Rate, old: Rate) -> bool:
    if type(rate) is not type(old) or rate.per_call != old.per_call:
        return False
    if isinstance(rate, Reservoir):
        return rate.every is not None
    # What a month has spent says nothing about today.
    return not isinstance(rate, Quota) or _period(rate) >= _period(old)


def _has_first_fill(rate: Rate) -> bool:
    return isinstance(rate, Reservoir) and rate.every is not None and rate.refill != rate.n


def _distance(period: float, other: float) -> float:
    return max(period, other) / min(period, other)


def _period(rate: Rate) -> float:
    if isinstance(rate, Reservoir):
        return rate.every or math.inf
    return LONGEST[rate.per] if isinstance(rate, Quota) else rate.per


class SummedMeters:
    """A window or a quota, which counts what its first twin does, and what its predecessors still count."""

    def __init__(self, own: Meter, first: Meter, earlier: list[Any], now: float) -> None:
        self._own, self._first = own, first
        self._smaller_by: int = first.rate.n - own.rate.n
        self._carried = [found for meter in earlier if (found := meter.carried(own.rate, now)) is not None]

    def ready_at(self, cost: int, now: float) -> float:
        """If a predecessor is in the way, this is when it next gives something back, and so may be early."""
        cost += self._smaller_by
        ready, spent = self._first.ready_at(cost, now), sum(each.amount for each in self._carried)
        if not spent:
            return ready
        falls_at = min(each.falls_at for each in self._carried)
        return max(ready, min(self._first.ready_at(cost + spent, now), falls_at))

    def draw(self, cost: int, now: float, due: float) -> None:
        # Version 0.2 reads a later twin's own meter. Only asking drops what has expired from it.
        self._own.ready_at(0, now)
        self._own.draw(cost, now, due)

    def allowance(self, now: float) -> Allowance:
        left, resets_in = self._first.allowance(now)
        for amount, _, ends_at in self._carried:
            left, resets_in = left - amount, max(resets_in or 0, ends_at - now)
        return Allowance(left - self._smaller_by, resets_in)


class FullestBucket:
    """A bucket that owes as much as any predecessor or twin. In a sum, they would all refill at once."""

    def __init__(self, own: BucketMeter, earlier: list[BucketMeter]) -> None:
        self._own = own
        self._all = [own, *(meter.under(own.rate) for meter in earlier)]

    def ready_at(self, cost: int, now: float) -> float:
        return max(meter.ready_at(cost, now) for meter in self._all)

    def draw(self, cost: int, now: float, due: float) -> None:
        owed = [meter.owed_at(due) for meter in self._all]
        self._own.draw(cost + (max(owed) - owed[0]), now, due)

    def allowance(self, now: float) -> Allowance:
        lefts, waits = zip(*(meter.allowance(now) for meter in self._all), strict=True)
        return Allowance(min(lefts), max(filter(None, waits), default=None))


class EmptiestReservoir:
    """A reservoir that goes on with the level and the start of its emptiest predecessor."""

    def __init__(self, own: ReservoirMeter, earlier: list[ReservoirMeter], now: float) -> None:
        self._own = own
        self._earlier = earlier
        self._spent = [found for meter in earlier if (found := meter.spent_under(own.rate, now)) is not None]

    def ready_at(self, cost: int, now: float) -> float:
        in_the_way = (each.ends_at for each in self._spent if cost > each.level)
        return max([self._own.ready_at(cost, now), *in_the_way])

    def draw(self, cost: int, now: float, due: float) -> None:
        if self._spent:
            level, began, _ = min(self._spent)
            self._own.draw(0, now, min(began, now))
            self._own.level = min(self._own.level, level)
        self._own.draw(cost, now, due)
        for meter in self._earlier if cost < 0 else ():
            if meter.level >= 0:  # A debt decides when the meter is dropped, so it is left alone.
                meter.level -= cost  # Or it would hold back the credit.

    def allowance(self, now: float) -> Allowance:
        left, resets_in = self._own.allowance(now)
        for level, _, ends_at in self._spent:
            left, resets_in = min(left, level), max(resets_in or 0, ends_at - now)
        return Allowance(left, resets_in)


Judge: TypeAlias = SummedMeters | FullestBucket | EmptiestReservoir


def judge_of(
    state_id: str, meters: dict[str, Any], rates: Mapping[str, Rate], earlier: list[Any], now: float
) -> Judge:
    own = meters[state_id]
    if isinstance(own.rate, Reservoir):
        return EmptiestReservoir(own, earlier, now)
    if not isinstance(own.rate, Bucket):
        return SummedMeters(own, meters[_first_twin(state_id)], earlier, now)
    # A twin's level passes to the slowest bucket that keeps up with it, and to all that are slower.
    slower = [rate.n for rate in _twins(rates, state_id) if rate.n < own.rate.n]
    twins = [
        m for m in _twins(meters, state_id) if m.pace > max(slower, default=0) and m.forgettable_at() > now
    ]
    return FullestBucket(own, earlier + twins)
