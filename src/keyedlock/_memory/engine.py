"""Admission in one process.

Only the head of a key's queue is ever admitted, and it takes its slots and all its rates together. A release
hands over on the spot, so nobody can barge in between.
"""

import math
from asyncio import get_running_loop
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from keyedlock._core.errors import LOOP_ENDED, MAX_HOLD_PASSED, NEVER_FITS, Closed
from keyedlock._core.protocols import Ticket
from keyedlock._core.rates import Reservoir
from keyedlock._core.status import Holder, Status, this_process
from keyedlock._core.terms import Limits
from keyedlock._core.tokens import next_token
from keyedlock._memory.deadlines import Deadlines
from keyedlock._memory.key_state import KeyState

# Timers fire about a millisecond late. Dating an admission from when it was due keeps a fast bucket at its
# rate; this bound keeps a long stall from turning into a burst.
MAX_BACKDATE = 0.010

_NEVER = math.inf


class _Rank(float):
    """A number that can be weakly referenced."""


class Engine:
    """The keys of one name. `bind` moves the engine to the running loop, and returns its deadlines."""

    def __init__(self, bind: Callable[[], Deadlines]) -> None:
        self._bind = bind
        self._deadlines = bind()
        self._clock = self._deadlines.clock
        self._states: dict[Hashable, KeyState] = {}
        self._ranks: WeakValueDictionary[Hashable, _Rank] = WeakValueDictionary()
        self._job_ids: Engine | None = None

    def enter(self, ticket: Ticket) -> None:
        state = self._state(ticket.key)
        terms = ticket.terms
        now = self._clock()
        if state.head_due <= now:
            self._admit(state, now)
        head = state.waiters.head
        is_first = head is None or terms.priority < head.terms.priority
        slots = terms.limits.slots
        has_room = slots is None or state.used + terms.weight <= slots
        if is_first and has_room and state.ready_at(terms, now) <= now:
            self._grant(state, ticket, now, now)
            if head is not None:
                self._admit(state, now)
            return
        if terms.wait:
            state.waiters.add(ticket)
            if is_first:
                self._admit(state, now)
        ticket.blocked()

    def leave(self, ticket: Ticket) -> None:
        state = self._states.get(ticket.key)
        if state is None:
            return
        if ticket in state.holders:
            deadline = state.holders.pop(ticket)
            state.used -= ticket.terms.weight
            if deadline is not None:
                self._deadlines.cancel(deadline)
            if not ticket.started:
                self._refund_all(state, ticket)
        else:
            head = state.waiters.head
            state.waiters.remove(ticket)
            if head is not None and head is not ticket:
                return
        self._review(state)

    def charge(self, ticket: Ticket, now: float) -> bool:
        """Draw from the rates, if they allow, for a ticket that has not entered and is alone on its key."""
        terms = ticket.terms
        state = self._states.get(ticket.key)
        if state is None:
            if not terms.limits.rates:
                return True
            state = self._states[ticket.key] = KeyState(ticket.key)
        if state.ready_at(terms, now) > now:
            return False
        state.draw(terms, now, now)
        ticket.receipt = now
        if state.alarm is None:
            self._wake_by(state, max(now, state.fresh_at()))
        return True

    def adopt(self, ticket: Ticket) -> None:
        """Count as a holder a ticket that was granted without entering."""
        state = self._state(ticket.key)
        state.holders[ticket] = None
        state.used += ticket.terms.weight

    def retry_after(self, ticket: Ticket) -> float | None:
        state = self._states.get(ticket.key)
        if state is None:
            return None
        now = self._clock()
        ready = state.estimate(ticket.terms, now)
        if state.head_due < _NEVER:
            ready = max(ready, state.head_due)
        return ready - now if now < ready < _NEVER else None

    def rank(self, key: Hashable) -> float:
        # Keys need not support `<`, so each takes its place in the order when `many` first names it.
        return self._ranks.setdefault(key, _Rank(next_token()))

    def job_ids(self) -> "Engine":
        if self._job_ids is None:
            self._job_ids = Engine(self._bind)
        return self._job_ids

    async def flush(self) -> None:
        """Return at once: `leave` takes effect on the spot."""

    async def status(self, key: Hashable) -> Status:
        self._bind()
        state = self._states.get(key)
        if state is None:
            return Status((), 0)
        self._review(state)
        now, owner = self._clock(), this_process()
        holders = (Holder(t.fencing_token, t.terms.weight, owner, now - t.granted_at) for t in state.holders)
        return Status(tuple(holders), len(state.waiters))

    async def settle(self, ticket: Ticket, cost: int) -> None:
        state = self._state(ticket.key)
        now, extra = self._clock(), cost - ticket.terms.cost
        for state_id, rate in ticket.terms.limits.rates.items():
            if extra > 0 and not rate.per_call:
                state.meter(state_id, rate, now).draw(extra, now, now)
            elif extra < 0 and not rate.per_call:
                state.meter(state_id, rate, now).refund(-extra, ticket.receipt, now)
        self._review(state)

    async def pause(self, key: Hashable, seconds: float) -> None:
        state = self._state(key)
        state.paused_until = max(state.paused_until, self._clock() + seconds)
        self._review(state)

    async def add(self, key: Hashable, limits: Limits, amount: int) -> None:
        state = self._state(key)
        now = self._clock()
        for state_id, rate in limits.rates.items():
            if isinstance(rate, Reservoir):
                state.meter(state_id, rate, now).draw(-amount, now, now)
        self._review(state)

    def move_to(self, deadlines: Deadlines, *, keep_rates: bool) -> None:
        """End the tickets of the last loop, and go on with what the rates remember on a new one."""
        states, self._states = self._states, {}
        for state in states.values():
            for ticket in state.waiters:
                ticket.fail(Closed(LOOP_ENDED))
            for ticket in state.holders:
                ticket.lose(LOOP_ENDED)
        self._deadlines, self._clock = deadlines, deadlines.clock
        for key, old in states.items() if keep_rates else ():
            state = self._states[key] = KeyState(key)
            state.meters, state.paused_until = old.meters, old.paused_until
            self._review(state)
        if self._job_ids is not None:
            self._job_ids.move_to(deadlines, keep_rates=False)

    def _state(self, key: Hashable) -> KeyState:
        if self._deadlines.loop is not get_running_loop():
            self._bind()
        state = self._states.get(key)
        if state is None:
            state = self._states[key] = KeyState(key)
        return state

    def _review(self, state: KeyState) -> None:
        """Act on a change to a key: admit whoever now fits, and drop the key if it is idle."""
        if state.waiters.head is not None:
            self._admit(state, self._clock())
        else:
            state.head_due = _NEVER
        if state.holders or state.waiters.head is not None:
            return
        if state.meters or state.paused_until > -_NEVER:
            fresh_at = state.fresh_at()
            if fresh_at > self._clock():
                self._wake_by(state, fresh_at)
                return
        if state.alarm is not None:
            self._deadlines.cancel(state.alarm)
        if self._states.get(state.key) is state:
            del self._states[state.key]

    def _admit(self, state: KeyState, now: float) -> None:
        earliest = now if state.head_due > now else max(state.head_due, now - MAX_BACKDATE)
        state.head_due = _NEVER
        waiters = state.waiters
        while (head := waiters.head) is not None:
            terms = head.terms
            slots = terms.limits.slots
            if slots is not None and state.used + terms.weight > slots:
                return
            ready = state.ready_at(terms, now)
            if ready <= now:
                waiters.remove(head)
                self._grant(state, head, now, ready if ready > earliest else earliest)
            elif ready == _NEVER and state.can_never_fit(terms, now):
                waiters.remove(head)
                head.fail(ValueError(NEVER_FITS))
            else:
                state.head_due = ready
                self._wake_by(state, ready)
                return

    def _grant(self, state: KeyState, ticket: Ticket, now: float, due: float) -> None:
        terms = ticket.terms
        limits = terms.limits
        state.used += terms.weight
        if limits.rates:
            ticket.receipt = now
            state.draw(terms, now, due)
        if limits.max_hold is None:
            state.holders[ticket] = None
            ticket.grant(next_token())
        else:
            clock, expiry = self._clock, now + limits.max_hold
            state.holders[ticket] = self._deadlines.add(expiry, self._expire, ticket)
            ticket.grant(next_token(), lambda: clock() >= expiry)

    def _refund_all(self, state: KeyState, ticket: Ticket) -> None:
        now, terms = self._clock(), ticket.terms
        for state_id, rate in terms.limits.rates.items():
            state.meter(state_id, rate, now).refund(1 if rate.per_call else terms.cost, ticket.receipt, now)

    def _expire(self, ticket: Ticket) -> None:
        # Interrupt the holder before admitting its successor, so that it is the first of the two to run.
        ticket.lose(MAX_HOLD_PASSED)
        self.leave(ticket)

    def _wake_by(self, state: KeyState, when: float) -> None:
        # An alarm that is too early stays: looking once more costs less than moving it on every request.
        if state.alarm is not None:
            if state.alarm[0] <= when:
                return
            self._deadlines.cancel(state.alarm)
        if when < _NEVER:
            state.alarm = self._deadlines.add(when, self._ring, state)

    def _ring(self, state: KeyState) -> None:
        state.alarm = None
        if self._clock() < state.head_due < _NEVER:
            self._wake_by(state, state.head_due)
        else:
            self._review(state)
