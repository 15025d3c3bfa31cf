"""The rules of admission for one key.

Only the head of the queue is ever admitted, and it takes its slots and all its rates together. Time is always
an argument. After any change, the caller calls `admit`, and calls it again at `head_due`.
"""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from keyedlock._admission.carry_over import Judge, carry_levels_over, is_carried_over, judge_of, predecessors
from keyedlock._admission.learning import Learnt, Observation
from keyedlock._admission.meters import Calendar, Meter, epoch_calendar, new_meter
from keyedlock._admission.waiters import Waiters
from keyedlock._api.protocols import Ticket
from keyedlock._api.rates import Rate, Reservoir, is_prepaid
from keyedlock._api.terms import Limits, Terms, are_alike, misfit
from keyedlock._api.usage import Allowance, Observed

NEVER = math.inf

# How many calls, and how much cost, a key has admitted since it last had no holder, not counting the first.
Tally: TypeAlias = tuple[int, int]
NO_TALLY: Tally = (0, 0)


class Decisions(Protocol):
    """Hears each decision once it is recorded, so it may call straight back in.

    Attributes:
        max_backdate: How far back a waiter's admission may be dated, when `admit` is called after `head_due`.
    """

    max_backdate: float

    def admitted(self, ticket: Ticket) -> None: ...

    def never_fits(self, ticket: Ticket) -> None: ...


class KeyState:
    """A key's holders, waiters and rate state.

    A waiter's `receipt` is when it was queued, and a holder's is when it drew from the rates. `live` is the
    newest answer of a function of the key, which replaces the limits of a live waiter that is the head.
    `holders` has the `tally` as it was after each one's admission.
    """

    __slots__ = (
        "_asked",
        "_steady",
        "calendar",
        "head_due",
        "holders",
        "learnt",
        "live",
        "meters",
        "paused_until",
        "tally",
        "used",
        "waiters",
    )

    def __init__(self, calendar: Calendar = epoch_calendar) -> None:
        self.calendar = calendar
        self.live: Limits | None = None
        self.holders: dict[Ticket, Tally] = {}
        self.tally = NO_TALLY
        self.used = 0
        self.waiters = Waiters()
        self.meters: dict[str, Meter] = {}
        self.paused_until = -NEVER
        self.learnt: Learnt | None = None
        # When the first waiter may go in, if time alone holds it back.
        self.head_due = NEVER
        # Limits that have nothing to carry over. Their own draws keep that so, and any other change may not.
        self._steady: Limits | None = None
        # For any other limits, what `ready_at` has just asked, and so what `draw` spends from.
        self._asked: Sequence[tuple[Rate, Judge]] = ()

    def enter(self, ticket: Ticket, now: float, decisions: Decisions) -> bool:
        """Admit a newcomer, or else queue it if it waits. Return whether it was admitted on arrival."""
        is_idle = not self.holders and self.waiters.head is None
        if is_idle:
            self.live = None
        elif ticket.terms.limits.answered_at is not None:
            self.refresh(ticket.terms.limits, now, decisions)
            if not self._apply_live(ticket):
                decisions.never_fits(ticket)
                return False
        if self.head_due <= now:
            self.admit(now, decisions)
        terms, head = ticket.terms, self.waiters.head
        is_first = head is None or terms.priority < head.terms.priority
        slots = terms.limits.slots
        if (
            is_first
            and (slots is None or self.used + terms.weight <= slots)
            and self.ready_at(terms, now) <= now
        ):
            self.hold(ticket)
            if terms.limits.rates or self.learnt:
                self.draw(ticket, now, now)
            decisions.admitted(ticket)
            if head is not None:
                self.admit(now, decisions)
            return True
        if terms.wait:
            if ticket.receipt is None:
                ticket.receipt = now
            self.waiters.add(ticket)
            if is_first:
                self.admit(now, decisions)
        return False

    def refresh(self, limits: Limits, now: float, decisions: Decisions) -> None:
        """Take live `limits` as the key's, unless it has a newer answer, as a retry's limits may not be."""
        live = self.live
        if live is None or (limits.answered_at or 0) >= (live.answered_at or 0):
            self.live = limits
            if self.waiters.head is not None and (live is None or not are_alike(live, limits)):
                self.admit(now, decisions)

    def leave(self, ticket: Ticket, now: float) -> None:
        """Remove a holder or a waiter. A holder whose work never started gets its cost back."""
        if self.holders.pop(ticket, None) is None:
            self.waiters.remove(ticket)
            return
        self.used -= ticket.terms.weight
        if not ticket.started:
            self.refund(ticket, now)

    def refund(self, ticket: Ticket, now: float) -> None:
        """Give back all that a ticket drew."""
        self._refund(ticket.terms.limits, ticket.terms.cost, ticket.receipt, now)
        if self.learnt is not None:
            self.learnt.correct(ticket.fencing_token, -1, -ticket.terms.cost)

    def admit(self, now: float, decisions: Decisions) -> None:
        """Admit waiters from the head for as long as they fit."""
        earliest = now if self.head_due > now else max(self.head_due, now - decisions.max_backdate)
        self.head_due = NEVER
        waiters = self.waiters
        while (head := waiters.head) is not None:
            if self.live is not None and not self._apply_live(head):
                waiters.remove(head)
                decisions.never_fits(head)
                continue
            terms = head.terms
            slots = terms.limits.slots
            if slots is not None and self.used + terms.weight > slots:
                return
            is_metered = terms.limits.rates or self.learnt
            ready = self.ready_at(terms, now) if is_metered else self.paused_until
            if ready <= now:
                waiters.remove(head)
                self.hold(head)
                if is_metered:
                    self.draw(head, now, ready if ready > earliest else earliest)
                decisions.admitted(head)
            elif ready == NEVER and self._can_never_fit(terms, now):
                waiters.remove(head)
                decisions.never_fits(head)
            else:
                self.head_due = ready
                return

    def hold(self, ticket: Ticket) -> None:
        tally = (self.tally[0] + 1, self.tally[1] + ticket.terms.cost) if self.holders else NO_TALLY
        self.holders[ticket] = self.tally = tally
        self.used += ticket.terms.weight

    def draw(self, ticket: Ticket, now: float, due: float) -> None:
        """Spend what `ready_at` has just allowed."""
        terms = ticket.terms
        ticket.receipt = now
        limits = terms.limits
        if self.learnt is not None:
            self.learnt.draw(terms, due)
        if limits is not self._steady:
            for rate, judge in self._asked:
                judge.draw(1 if rate.per_call else terms.cost, now, due)
            return
        for state_id, rate in limits.rates.items():
            self.meters[state_id].draw(1 if rate.per_call else terms.cost, now, due)

    def settle(self, ticket: Ticket, cost: int, now: float) -> None:
        extra, limits = cost - ticket.terms.cost, ticket.terms.limits
        rates = {state_id: rate for state_id, rate in limits.rates.items() if not rate.per_call}
        limits = dataclasses.replace(limits, rates=rates)
        if extra > 0:
            for _, meter in self._judges(limits, now):
                meter.draw(extra, now, now)
        elif extra < 0:
            self._refund(limits, -extra, ticket.receipt, now)
        if self.learnt is not None:
            self.learnt.settle(ticket.terms, ticket.fencing_token, cost, now)

    def pause(self, seconds: float, now: float) -> None:
        self.paused_until = max(self.paused_until, now + seconds)

    def resume(self, now: float) -> None:
        self.paused_until = -NEVER
        if self.learnt is not None:
            self.learnt.resume(now)

    def reset(self, now: float) -> None:
        """Forget all but the queue and prepaid credit."""
        self.meters = {i: meter for i, meter in self.meters.items() if is_prepaid(meter.rate)}
        self.paused_until, self.learnt, self._steady = -NEVER, None, None

    def back_off(self, ticket: Ticket, pause: float, last_token: int, now: float) -> float | None:
        """Return how far the key is now slowed, if this slowed it. No hold has more than `last_token`."""
        if pause:
            self.pause(pause, now)
        learnt = self.learnt = self.learnt or Learnt()
        has_slowed = learnt.back_off(ticket.terms, ticket.fencing_token, last_token, self.used, pause, now)
        return learnt.slowed(now) if has_slowed else None

    def observe(self, ticket: Ticket, token: int, observed: Observed, now: float) -> None:
        """Note what came with the hold that had `token`. If `ticket` has left, nothing is taken off."""
        remaining, resets_in, per_call, refill = observed
        which = 0 if per_call else 1
        # Not below 0, as version 0.2 drops the tally when it writes a key to a store.
        since = max(0, self.tally[which] - self.holders.get(ticket, self.tally)[which])
        learnt = self.learnt = self.learnt or Learnt()
        learnt.observe(per_call, Observation(remaining - since, now, now + resets_in, token, refill))

    def slowed(self, now: float) -> float:
        return 0.0 if self.learnt is None else self.learnt.slowed(now)

    def add(self, limits: Limits, amount: int, now: float) -> None:
        rates = {state_id: rate for state_id, rate in limits.rates.items() if isinstance(rate, Reservoir)}
        for _, meter in self._judges(dataclasses.replace(limits, rates=rates), now):
            meter.draw(-amount, now, now)

    def retry_after(self, terms: Terms, now: float) -> float | None:
        """Return the seconds until the rates and any pause allow `terms`, if waiting will help."""
        ready = self._trial().ready_at(terms, now)
        if self.head_due < NEVER:
            ready = max(ready, self.head_due)
        return ready - now if now < ready < NEVER else None

    def obstacle(self, terms: Terms, now: float) -> Rate | None:
        """Return the rate that `terms` must wait longest for, or that the head must if that is longer."""
        trial, head = self._trial(), self.waiters.head
        latest, slowest = max(now, self._allowed_at(terms, now)), None
        for each in (terms,) if head is None or self.head_due == NEVER else (terms, head.terms):
            for rate, meter in trial._judges(each.limits, now):
                ready = meter.ready_at(1 if rate.per_call else each.cost, now)
                if ready > latest:
                    latest, slowest = ready, rate
        return slowest

    def allowances(self, limits: Limits, now: float) -> list[Allowance]:
        found = (meter.allowance(now) for _, meter in self._trial()._judges(limits, now))
        return [Allowance(max(0, left), resets_in) for left, resets_in in found]

    def longest_wait(self, now: float) -> float | None:
        head = self.waiters.head
        return None if head is None else max(0.0, now - head.receipt)

    def forgettable_at(self) -> float:
        """Return when this key, left alone, equals one that was never used."""
        learnt_until = -NEVER if self.learnt is None else self.learnt.ends_at()
        return max(
            [self.paused_until, learnt_until, *(each.forgettable_at() for each in self.meters.values())]
        )

    def _allowed_at(self, terms: Terms, now: float) -> float:
        """Return when the pause, and what the key has learnt, allow `terms`."""
        if self.learnt is not None and self.learnt.ends_at() <= now:
            self.learnt = None
        if self.learnt is None:
            return self.paused_until
        return max(self.paused_until, self.learnt.ready_at(terms, self.used))

    def _refund(self, limits: Limits, cost: int, drawn_at: float, now: float) -> None:
        self._steady = None
        carry_levels_over(self.meters, limits, now)
        for state_id, rate in limits.rates.items():
            self._meter(state_id, rate, now).refund(1 if rate.per_call else cost, drawn_at, now)

    def _trial(self) -> "KeyState":
        """Return a state to ask, as asking starts a reservoir's period and may change its amounts."""
        trial = KeyState(self.calendar)
        trial.paused_until, trial.learnt, trial.used = self.paused_until, self.learnt, self.used
        trial.meters = {
            i: copy.copy(m) if isinstance(m.rate, Reservoir) else m for i, m in self.meters.items()
        }
        return trial

    def _apply_live(self, ticket: Ticket) -> bool:
        """Give a ticket with live limits the newest ones, and return whether it could ever fit them."""
        own, live = ticket.terms.limits, self.live
        if live is None or own.answered_at is None or own is live or are_alike(own, live):
            return True
        limits = Limits(live.slots, live.rates, own.max_hold, live.answered_at)
        ticket.terms = dataclasses.replace(ticket.terms, limits=limits)
        return misfit(ticket.terms) is None

    def _meter(self, state_id: str, rate: Rate, now: float) -> Meter:
        meter = self.meters.get(state_id)
        # A full reservoir has nothing to remember, so a request with other amounts starts from its own.
        if meter is None or (
            meter.rate is not rate and isinstance(rate, Reservoir) and meter.forgettable_at() <= now
        ):
            meter = self.meters[state_id] = new_meter(rate, self.calendar)
        meter.rate = rate
        return meter

    def _is_steady(self, limits: Limits, now: float) -> bool:
        last = self._steady
        if last and last.rates == limits.rates and (last.answered_at is None) is (limits.answered_at is None):
            return True
        return is_carried_over(self.meters, limits, now)

    def _judges(self, limits: Limits, now: float) -> list[tuple[Rate, Judge]]:
        """Return each rate and its meter, which takes in its twins, and a live rate's earlier periods."""
        self._steady = None
        carry_levels_over(self.meters, limits, now)
        earlier = {} if limits.answered_at is None else predecessors(self.meters, limits.rates, now)
        for state_id, rate in limits.rates.items():
            self._meter(state_id, rate, now)
        return [
            (rate, judge_of(state_id, self.meters, limits.rates, earlier.get(state_id, []), now))
            for state_id, rate in limits.rates.items()
        ]

    def ready_at(self, terms: Terms, now: float) -> float:
        """Return when the pause, what the key has learnt, and all the rates allow `terms`."""
        limits = terms.limits
        ready = self.paused_until if self.learnt is None else self._allowed_at(terms, now)
        if limits is not self._steady and not self._is_steady(limits, now):
            self._asked = self._judges(limits, now)
            for rate, judge in self._asked:
                ready = max(ready, judge.ready_at(1 if rate.per_call else terms.cost, now))
            return ready
        self._steady = limits
        for state_id, rate in limits.rates.items():
            meter = self.meters.get(state_id)
            if meter is None or meter.rate is not rate:
                meter = self._meter(state_id, rate, now)
            allowed = meter.ready_at(1 if rate.per_call else terms.cost, now)
            if allowed > ready:
                ready = allowed
        return ready

    def _can_never_fit(self, terms: Terms, now: float) -> bool:
        """Say whether `terms` needed a reservoir's first fill, which is gone, and exceeds its refills."""
        return any(
            self._meter(state_id, rate, now).ready_at(terms.cost, now) == NEVER
            for state_id, rate in terms.limits.rates.items()
            if isinstance(rate, Reservoir) and rate.every is not None and not rate.per_call
        )
