"""The rules of admission, on an event loop's clock and timer.

A release hands the key over on the spot, so nobody can barge in between. `max_hold` is left to the holders,
as they cannot stall without the engine stalling too.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

from keyedlock._admission.key_state import NEVER, KeyState
from keyedlock._admission.meters import Calendar
from keyedlock._api.capabilities import ADDED_ID_LIFETIME
from keyedlock._api.errors import LOOP_ENDED, NEVER_FITS, Closed, NeverFits
from keyedlock._api.protocols import Ticket
from keyedlock._api.rates import Quota, Rate, period_around
from keyedlock._api.status import Holder, Status, this_process
from keyedlock._api.terms import Limits, Terms
from keyedlock._api.usage import Observed, Usage, usage_of
from keyedlock._loop.timers import Deadline, Deadlines, real_monotonic

T = TypeVar("T")

# Timers fire about a millisecond late. Dating an admission from when it was due keeps a fast bucket at its
# rate; this bound keeps a long stall from turning into a burst.
MAX_BACKDATE = 0.010

# Fencing tokens start from the time in microseconds, as on Redis, so that they rise across a restart.
tokens = itertools.count(time.time_ns() // 1000)

_ADDED = object()  # Part of no user's key.

# Below this, a change in the offset is noise, and following it could count a period's last moment twice.
_LEAST_STEP = 0.5


class LoopTime(Deadlines):
    """A loop's timers, and the date on its clock. A test's virtual clock starts at the real date."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._offset = time.time() - self.clock()
        self.is_real = abs(self.clock() - real_monotonic()) < 1

    def calendar(self, quota: Quota, now: float) -> tuple[float, float]:
        """See `Calendar`."""
        # The system's clock may have been set, or the machine suspended.
        if self.is_real and abs((offset := time.time() - real_monotonic()) - self._offset) > _LEAST_STEP:
            self._offset = offset
        start, end = period_around(now + self._offset, quota.per, quota.tz)
        if end - self._offset <= now:  # Rounding.
            start, end = period_around(end, quota.per, quota.tz)
        return min(start - self._offset, now), end - self._offset


class _Rank(float):
    """A number that can be weakly referenced."""


class _TimedKey(KeyState):
    """A key's state and its alarm. It refers to its engine in order to keep it alive: see `ByName`."""

    __slots__ = ("alarm", "engine", "key")

    def __init__(self, engine: "Engine", key: Hashable) -> None:
        super().__init__(engine.calendar)
        self.engine = engine
        self.key = key
        self.alarm: Deadline | None = None


def _takes_turns(terms: Terms) -> bool:
    return terms.wait and terms.weight == terms.limits.slots and terms.limits.answered_at is None


class Engine:
    """The keys of one name. `bind` moves the engine to the running loop, and returns that loop's deadlines.

    Attributes:
        keys: Each key's state. Most keys have one holder and no rates, and such a key maps straight to its
            ticket, or after `line_up` to a deque of that ticket and its waiters. It gets a `KeyState` when
            anything else is asked of it.
        is_contested: Whether it has left a loop that could run again, so that each call must check the loop.
    """

    def __init__(self, bind: Callable[[], LoopTime], *, is_contested: bool) -> None:
        self.keys: dict[Hashable, _TimedKey | Ticket | deque[Ticket]] = {}
        self.anchor = self.keys  # Both a state and a ticket lead back to this engine.
        self.is_contested = is_contested
        self.max_backdate = MAX_BACKDATE
        self._bind = bind
        self._deadlines = bind()
        self._clock = self._deadlines.clock
        self.calendar: Calendar = self._deadlines.calendar
        self._ranks: WeakValueDictionary[Hashable, _Rank] = WeakValueDictionary()
        self._job_ids: Engine | None = None

    def enter(self, ticket: Ticket) -> None:
        if self.is_contested:
            self._bind()
        state = self.keys.get(ticket.key)
        if type(state) is not _TimedKey:
            if state is None and not ticket.terms.limits.rates:
                self.keys[ticket.key] = ticket
                self.admitted(ticket)
                return
            if self.line_up(ticket):
                ticket.blocked()
                return
            state = self._state_of(ticket.key)
        was_admitted = state.enter(ticket, self._clock(), self)
        if state.head_due < NEVER:
            self._wake_by(state, state.head_due)
        if not was_admitted:
            ticket.blocked()

    def line_up(self, ticket: Ticket) -> bool:
        """Queue a ticket, and return `True`, if there is nothing for the rules to decide but arrival order.

        That is so while all the key's tickets have the very same fixed terms, and each takes every slot.
        """
        line, terms = self.keys.get(ticket.key), ticket.terms
        if type(line) is not deque:
            if line is None or isinstance(line, (_TimedKey, deque)) or not _takes_turns(terms):
                return False
            line = self.keys[ticket.key] = deque([line])
        if line[0].terms is not terms:
            return False
        clock = self._clock
        ticket.receipt = clock()
        line.append(ticket)
        return True

    def leave(self, ticket: Ticket) -> None:
        state = self.keys.get(ticket.key)
        if state is ticket:
            del self.keys[ticket.key]
        elif type(state) is deque and state[0] is ticket:
            state.popleft()
            if state:
                state[0].grant(next(tokens))
            else:
                del self.keys[ticket.key]
        elif state is not None:
            if type(state) is not _TimedKey:
                state = self._state_of(ticket.key)
            head = state.waiters.head
            if head is not None and head is not ticket and ticket not in state.holders:
                state.waiters.remove(ticket)  # Nobody is admitted sooner for it.
                return
            now = self._clock()
            state.leave(ticket, now)
            if head is not None or not ticket.started or not state.meters:
                self._review(state, now)
            elif state.alarm is None:
                # Leave the forgetting to the alarm, as a key with rates is likely to be used again at once.
                self._wake_by(state, max(now, state.forgettable_at()))

    def retry_after(self, ticket: Ticket) -> float | None:
        state = self.keys.get(ticket.key)
        return state.retry_after(ticket.terms, self._clock()) if type(state) is _TimedKey else None

    def rank(self, key: Hashable) -> float:
        # Keys need not support `<`, so each takes its place in the order when `many` first names it.
        return self._ranks.setdefault(key, _Rank(next(tokens)))

    def job_ids(self) -> "Engine":
        if self._job_ids is None:
            self._job_ids = Engine(self._bind, is_contested=self.is_contested)
        return self._job_ids

    async def flush(self) -> None:
        """Return at once: `leave` takes effect on the spot."""

    async def status(self, key: Hashable) -> Status:
        state = self._state(key)
        now, owner = self._clock(), this_process()
        self._review(state, now)
        holders = (
            Holder(t.fencing_token, t.terms.weight, owner, now - t.granted_at, t.terms.label)
            for t in state.holders
        )
        return Status(tuple(holders), len(state.waiters), state.longest_wait(now))

    async def settle(self, ticket: Ticket, cost: int) -> None:
        self._change(ticket.key, KeyState.settle, ticket, cost)

    async def pause(self, key: Hashable, seconds: float) -> None:
        self._change(key, KeyState.pause, seconds)

    async def add(self, key: Hashable, limits: Limits, amount: int) -> None:
        self._change(key, KeyState.add, limits, amount)

    async def add_once(self, key: Hashable, limits: Limits, amount: int, id: Hashable) -> None:
        # An id is a paused key of its own, so it expires, and moves to a new loop, as any key does.
        marker = _ADDED, key, id
        if self._state(marker).paused_until <= self._clock():
            self._change(marker, KeyState.pause, ADDED_ID_LIFETIME)
            self._change(key, KeyState.add, limits, amount)

    # See `KnowsLimits`.

    async def refresh(self, key: Hashable, limits: Limits) -> None:
        state = self._state(key)
        now = self._clock()
        state.refresh(limits, now, self)
        self._review(state, now)

    async def usage(self, key: Hashable, limits: Limits) -> Usage:
        if self.is_contested:
            self._bind()
        found, now = self.keys.get(key), self._clock()
        state = found if type(found) is _TimedKey else KeyState(self.calendar)
        return usage_of(limits.rates.values(), state.allowances(limits, now), state.slowed(now))

    async def back_off(self, ticket: Ticket, pause: float) -> float | None:
        return self._change(ticket.key, KeyState.back_off, ticket, pause, next(tokens))

    async def observe(self, ticket: Ticket, observed: Observed) -> None:
        self._change(ticket.key, KeyState.observe, ticket, ticket.fencing_token, observed)

    async def reset(self, key: Hashable, rate_ids: Sequence[str]) -> None:
        self._change(key, KeyState.reset)

    async def resume(self, key: Hashable) -> None:
        self._change(key, KeyState.resume)

    def obstacle(self, ticket: Ticket) -> Rate | None:
        state = self.keys.get(ticket.key)
        return state.obstacle(ticket.terms, self._clock()) if type(state) is _TimedKey else None

    # The decisions of `KeyState`.

    def admitted(self, ticket: Ticket) -> None:
        ticket.grant(next(tokens))

    def never_fits(self, ticket: Ticket) -> None:
        ticket.fail(NeverFits(NEVER_FITS))

    def move_to(self, deadlines: LoopTime, *, keep_rates: bool, is_contested: bool) -> None:
        """End the tickets of the last loop, and go on with what the rates remember on a new one."""
        states = [self._state_of(key) for key in list(self.keys)]
        self.keys.clear()
        for state in states:
            for ticket in state.waiters:
                ticket.fail(Closed(LOOP_ENDED))
            for ticket in state.holders:
                ticket.lose(LOOP_ENDED)
        self._deadlines, self._clock, self.is_contested = deadlines, deadlines.clock, is_contested
        self.calendar = deadlines.calendar
        for old in states if keep_rates else ():
            state = self._state_of(old.key)
            state.meters, state.paused_until, state.learnt = old.meters, old.paused_until, old.learnt
            self._review(state, self._clock())
        if self._job_ids is not None:
            self._job_ids.move_to(deadlines, keep_rates=False, is_contested=is_contested)

    def _state(self, key: Hashable) -> _TimedKey:
        if self.is_contested:
            self._bind()
        return self._state_of(key)

    def _state_of(self, key: Hashable) -> _TimedKey:
        found = self.keys.get(key)
        if isinstance(found, _TimedKey):
            return found
        state = self.keys[key] = _TimedKey(self, key)
        if isinstance(found, deque):
            state.hold(found.popleft())
            for waiter in found:
                state.waiters.add(waiter)
        elif found is not None:
            state.hold(found)
        return state

    def _change(self, key: Hashable, change: Callable[..., T], *args: object) -> T:
        state = self._state(key)
        now = self._clock()
        result = change(state, *args, now)
        if state.alarm is not None:  # The key may now be forgotten sooner.
            self._deadlines.cancel(state.alarm)
            state.alarm = None
        self._review(state, now)
        return result

    def _review(self, state: _TimedKey, now: float) -> None:
        """Act on a change to a key: admit whoever now fits, and drop the key if it is as new."""
        state.admit(now, self)
        if state.head_due < NEVER:
            self._wake_by(state, state.head_due)
        if state.holders or state.waiters.head is not None:
            return
        has_history = state.meters or state.paused_until > now or state.learnt
        if has_history and (forgettable_at := state.forgettable_at()) > now:
            self._wake_by(state, forgettable_at)
            return
        if state.alarm is not None:
            self._deadlines.cancel(state.alarm)
        if self.keys.get(state.key) is state:
            del self.keys[state.key]

    def _wake_by(self, state: _TimedKey, when: float) -> None:
        # An alarm that is too early stays: looking once more costs less than moving it on every request.
        if state.alarm is not None:
            if state.alarm[0] <= when:
                return
            self._deadlines.cancel(state.alarm)
        if when < NEVER:
            state.alarm = self._deadlines.add(when, self._ring, state)

    def _ring(self, state: _TimedKey) -> None:
        state.alarm = None
        now = self._clock()
        if now < state.head_due < NEVER:
            self._wake_by(state, state.head_due)
        else:
            self._review(state, now)
