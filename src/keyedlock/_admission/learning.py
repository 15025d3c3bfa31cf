"""What a key has learnt of its service's real limit. Time is always an argument.

All of it runs out by itself, so recovery needs no report of success, and a key that has recovered keeps
nothing. `redis/_queues/lua/learning.lua` does the same arithmetic.
"""

import math
from dataclasses import dataclass, field

from keyedlock._api.rates import Bucket, Reservoir, Window
from keyedlock._api.terms import Terms

# What a back-off keeps of the key's share. The first is deep, as a ceiling is often far too high.
FIRST_CUT, LATER_CUT = 0.5, 0.9
LEAST_SHARE = 1e-6
# Recovery takes as long as so many starts at the ceiling, within these bounds in seconds.
RECOVERY_STARTS, SHORTEST_RECOVERY, LONGEST_RECOVERY = 1000, 10.0, 300.0
# Starts that are counted for fewer seconds than this say little about a key's pace.
LEAST_MEASURED = 1.0
# After a back-off, each start waits half of what is left of these seconds. So if the service still refuses,
# it refuses one call, and not one for each free slot.
EASING = 0.2
# A window or a reservoir with a longer period, in seconds, is a budget that is not meant to be spent evenly.
LONGEST_PACE = 60.0
# The seconds that a slot is taken to last on a key with no rate, so that even one at a time can be slowed.
SHORTEST_CALL = 0.02
# How far each settled call moves a slowdown's `discount` toward its own. A back-off moves it toward 1, as
# nothing is heard of an estimate that was exact.
DISCOUNT_STEP = 0.25


def spacing_of(terms: Terms, cost: float) -> float | None:
    """Return the seconds between starts of that cost at the ceiling, or `None` if no rate sets a pace.

    Only the rates with the shortest period count.
    """
    shortest, spacing = math.inf, None
    for rate in terms.limits.rates.values():
        if isinstance(rate, Bucket) or (isinstance(rate, Window) and rate.per <= LONGEST_PACE):
            period, n = rate.per, rate.n
        elif isinstance(rate, Reservoir) and rate.every and rate.refill and rate.every <= LONGEST_PACE:
            period, n = rate.every, rate.refill
        else:
            continue
        own = (1 if rate.per_call else cost) * period / n
        if period < shortest or (period == shortest and own > (spacing or 0)):
            shortest, spacing = period, own
    return spacing


@dataclass(slots=True)
class Slowdown:
    """A key's share of its ceiling, which is `low` until `since`, and whole again `span` later.

    In between it rises with the cube of the time: it stays for long just below where the service refused, and
    yet finds a far higher limit quickly.

    Attributes:
        token: The last fencing token before the back-off. Holds up to it were already under way.
        next_start: No start may come sooner.
        starts: How many there have been, counting the call that was turned away.
        discount: How much of their estimates the last calls that were settled really cost. A refund alone
            would not do, as it cannot give back the time for which an estimate has held up other starts.
    """

    low: float
    since: float
    span: float
    token: int
    next_start: float
    starts: int = 0
    discount: float = 1.0

    @property
    def ends_at(self) -> float:
        return self.since + self.span

    def share(self, now: float) -> float:
        progress = min(max(0.0, now - self.since) / self.span, 1.0)
        return math.pow(self.low, 1 - progress * progress * progress)

    def ready_at(self, terms: Terms, used: int) -> float:
        """Return when `terms` may start beside `used` slots. A lone request needs no share of the slots."""
        ready, slots = self.next_start, terms.limits.slots
        if slots is not None and used and (needed := min(1.0, (used + terms.weight) / slots)) > self.low:
            progress = math.pow(1 - math.log(needed) / math.log(self.low), 1 / 3)
            ready = max(ready, self.since + self.span * progress)
        return min(ready, self.ends_at)

    def span_for_slots(self, now: float) -> float:
        """Return the next `span` of a key with no rate, from how far apart its starts have been."""
        if now - self.since < LEAST_MEASURED:
            return self.span
        return RECOVERY_STARTS * self.low * (now - self.since) / self.starts

    def note_start(self, terms: Terms, cost: int, at: float) -> None:
        if (spacing := spacing_of(terms, cost * self.discount)) is None:
            spacing = SHORTEST_CALL * terms.weight / (terms.limits.slots or 1)
        self.starts += 1
        eased = (at + self.since + EASING) / 2
        self.next_start = max(self.next_start, at + spacing / self.share(at), eased)

    def settle(self, terms: Terms, token: int, cost: int, now: float) -> None:
        """Space the next start by a call's real `cost`, if it started since the back-off."""
        if token > self.token:
            real, charged = spacing_of(terms, cost), spacing_of(terms, terms.cost * self.discount)
            self.next_start += ((real or 0) - (charged or 0)) / self.share(now)
        if cost:  # One that cost nothing was most likely refused.
            self.discount += DISCOUNT_STEP * (cost / max(cost, terms.cost) - self.discount)


@dataclass(slots=True)
class Observation:
    """What the service had `left` at one time, less what has been admitted since.

    Attributes:
        token: The fencing token of the call that it came with.
        refill: What the service adds in a second.
    """

    left: float
    at: float
    ends_at: float
    token: int
    refill: float

    def ready_at(self, amount: int) -> float:
        if amount <= self.left:
            return -math.inf
        return (
            min(self.ends_at, self.at + (amount - self.left) / self.refill) if self.refill else self.ends_at
        )


@dataclass(slots=True)
class Learnt:
    """A key's slowdown, and its observations by whether they count calls."""

    slowdown: Slowdown | None = None
    observations: dict[bool, Observation] = field(default_factory=dict)

    def ends_at(self) -> float:
        ends = [each.ends_at for each in self.observations.values()]
        return max([-math.inf if self.slowdown is None else self.slowdown.ends_at, *ends])

    def slowed(self, now: float) -> float:
        """See `Usage.slowed`."""
        if any(each.ready_at(1) > now for each in self.observations.values()):
            return 1.0
        return 0.0 if self.slowdown is None else 1 - self.slowdown.share(now)

    def ready_at(self, terms: Terms, used: int) -> float:
        ready = -math.inf if self.slowdown is None else self.slowdown.ready_at(terms, used)
        for per_call, observation in self.observations.items():
            ready = max(ready, observation.ready_at(1 if per_call else terms.cost))
        return ready

    def draw(self, terms: Terms, due: float) -> None:
        if self.slowdown is not None:
            self.slowdown.note_start(terms, terms.cost, due)
        self.correct(math.inf, 1, terms.cost)

    def settle(self, terms: Terms, token: int, cost: int, now: float) -> None:
        if self.slowdown is not None:
            self.slowdown.settle(terms, token, cost, now)
        self.correct(token, 0, cost - terms.cost)

    def correct(self, token: float, calls: int, cost: int) -> None:
        """Count so much more for the hold with `token`, in the observations that had yet to see its call."""
        for per_call, observation in self.observations.items():
            if token > observation.token:
                observation.left -= calls if per_call else cost

    def back_off(
        self, terms: Terms, token: int, last_token: int, used: int, pause: float, now: float
    ) -> bool:
        """Slow down from the end of `pause`. Return `False` if it was under way at the last back-off."""
        old = self.slowdown if self.slowdown is not None and self.slowdown.ends_at > now else None
        since = max(now + pause, -math.inf if old is None else old.since)
        if old is not None and token <= old.token:
            if pause:
                old.since = since
            return False
        share = 1.0 if old is None else old.share(now)
        discount = 1.0 if old is None else old.discount + DISCOUNT_STEP * (1 - old.discount)
        spacing = spacing_of(terms, terms.cost * discount)
        if spacing is None and terms.limits.slots is not None:
            share = min(share, max(used, terms.weight) / terms.limits.slots)  # Unused slots slow nothing.
        low = max(LEAST_SHARE, share * (FIRST_CUT if old is None else LATER_CUT))
        span = old.span_for_slots(now) if old and spacing is None else RECOVERY_STARTS * (spacing or 0)
        span = min(max(SHORTEST_RECOVERY, span), LONGEST_RECOVERY)
        next_start = now if old is None else old.next_start
        self.slowdown = Slowdown(low, since, span, last_token, next_start, discount=discount)
        # The first refusal counts for little, as it spent nothing. If all did, they would come in a rush.
        self.slowdown.note_start(terms, min(terms.cost, 1) if old is None else terms.cost, now)
        return True

    def observe(self, per_call: bool, observation: Observation) -> None:
        """Keep it, unless a later call's is in force. Responses come in any order."""
        old = self.observations.get(per_call)
        if old is None or old.token <= observation.token or old.ends_at <= observation.at:
            self.observations[per_call] = observation

    def resume(self, now: float) -> None:
        """Begin the recovery now, and not at the end of a pause that was cut short."""
        if (slowdown := self.slowdown) is not None and slowdown.since > now:
            slowdown.since = slowdown.next_start = now
