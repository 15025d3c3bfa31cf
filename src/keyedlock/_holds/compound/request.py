"""A request that takes its own key, or the fallback's, and then a key of the outer primitive.

It stays WAITING until it has them all, and they start together. A ticket that leaves without starting gets
its cost back, so a request that gives up anywhere has spent nothing.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Generator, Hashable
from contextvars import Context, copy_context
from functools import partial
from typing import Any, cast

from keyedlock._api.capabilities import is_down, outage_of
from keyedlock._api.errors import (
    MAX_HOLD_PASSED,
    AcquireTimeout,
    BackendUnavailable,
    Deadlock,
    HoldLost,
    KeyedLockError,
    QueueFull,
)
from keyedlock._api.events import logger
from keyedlock._api.keys import K
from keyedlock._holds.compound.legs import Leg, OwnTicket
from keyedlock._holds.compound.terms import CompoundTerms, Step, outer_steps
from keyedlock._holds.compound.turnstile import Turnstile
from keyedlock._holds.deadlock import would_wait_for_caller
from keyedlock._holds.loop_state import LoopState
from keyedlock._holds.request import DONE, GRANTED, HELD, WAITING, Obstacle, Request, Waker, new_request
from keyedlock._kernel.engine import Engine

# An outer that takes this long to answer is as good as full, and what waits for it must not pile up.
_SLOW_ANSWER = 0.25
# In a flood, the next request to be sent has this many times as long as the one that missed its turn had.
_MORE_TIME = 4


class CompoundEntrance:
    """What a primitive's compound requests on one loop enter and leave by, in place of the keyspace."""

    def __init__(self, here: LoopState, others: Callable[[], list[LoopState]]) -> None:
        self.turnstiles: dict[Hashable, Turnstile] = {}
        self.unreachable_key: Hashable | None = None  # Set while the fallback is in use.
        self._keyspace = here.keyspace
        self._others = others

    def enter(self, ticket: Any) -> None:
        ticket.arrive()

    def leave(self, ticket: Any) -> Awaitable[None] | None:
        confirmation: Awaitable[None] | None = ticket.depart()
        return confirmation

    async def flush(self) -> None:
        await self._keyspace.flush()
        for other in self._others():
            await other.keyspace.flush()


class CompoundRequest(Leg[K]):
    """`_own` is its ticket for its own key. `_legs` are the outer's requests, after the fallback's if any."""

    __slots__ = (
        "_context",
        "_expected_by",
        "_expiry",
        "_has_fallen_back",
        "_legs",
        "_outer_asked_at",
        "_own",
        "_passed_over_for",
        "_set_out_at",
        "_turnstile",
    )

    terms: CompoundTerms
    _context: Context

    def __init__(self) -> None:
        self.whole = None
        self._own: OwnTicket | None = None
        self._legs: list[Leg[Any]] = []
        self._turnstile: Turnstile | None = None
        self._expected_by: list[LoopState] = []
        self._expiry: asyncio.TimerHandle | None = None
        self._has_fallen_back = False
        self._passed_over_for: Obstacle | None = None
        self._outer_asked_at = self._set_out_at = 0.0

    # The caller's side.

    @property
    def is_fallback(self) -> bool:
        return self._has_fallen_back or any(leg.is_fallback for leg in self._legs)

    def refuse_if_deadlocked(self) -> None:
        for step in list(outer_steps(self.terms))[::-1] if self.terms.wait else ():
            if would_wait_for_caller(there := step.states.get(), step.key, step.terms):
                raise there.reject(Deadlock, step.key, "the caller holds what it would wait for")
        super().refuse_if_deadlocked()

    def enter(self, waker: Waker | None = None, here: LoopState | None = None) -> None:
        self.loop_state = here = here or self._states.get()
        self._context = copy_context()
        if self.whole is None:
            # The outer levels count it as their work from now on, so that closing them waits for it.
            expected_by = [(step.states.get(), step.key) for step in outer_steps(self.terms)]
            for there, key in () if self.is_accepted else [(here, self.key), *expected_by]:
                if there.closing:
                    there.check_open(key)
            for there, _ in expected_by:
                there.other_work[self] = None
                self._expected_by.append(there)
        Request.enter(self, waker, here)

    def start(self, task: asyncio.Task[Any] | None) -> None:
        if self.state is GRANTED and self._has_own_expired():
            self.refuse(self._loss("it expired before the work could start"))
        if self.error is None:
            for leg in self._legs[::-1]:
                leg.start(task)
            if self._own is not None:
                self._own.started = True
        Request.start(self, task)

    def detach(self) -> None:
        for leg in self._legs:
            leg.detach()
        Request.detach(self)

    def finish(self, error: BaseException | None) -> Awaitable[None] | None:
        was_lost = self.state is HELD and self.error is not None
        confirmation = Request.finish(self, error)
        # Only one level is gone. The others were kept for as long as the work went on.
        return self.depart() if was_lost and not self.loop_state.is_gone else confirmation

    def lose(self, reason: str) -> None:
        was_held = self.state is HELD
        Leg.lose(self, reason)
        if was_held and self.state is DONE:
            self.depart()

    def abort(self, error: Exception) -> bool:
        there = next((each for each in self._expected_by if each.aborted), self.loop_state)
        key = next((step.key for step in outer_steps(self.terms) if step.states.peek() is there), self.key)
        self.refuse(there.subject.relabel(error, key))
        return False

    def obstacle(self) -> Obstacle | None:
        turnstile, waiting = self._turnstile, self._waiting_part()
        if isinstance(waiting, OwnTicket):
            # Its turn has only just come, so what kept it waiting is what kept the one before it.
            is_new = turnstile is not None and self._is_queued and self not in turnstile.stuck
            if turnstile is not None and is_new and outage_of(self.loop_state.keyspace, waiting) is None:
                return turnstile.last_obstacle or (self.loop_state, waiting)
            return self.loop_state, waiting
        if waiting is not None:
            return waiting.obstacle()
        if turnstile is not None and self in turnstile.behind:
            ahead: Any = next(iter(turnstile.stuck or turnstile.sent), None)
            return None if ahead is None else CompoundRequest.obstacle(ahead)
        return self._passed_over_for

    def timeout_error(self, text: str) -> AcquireTimeout:
        if (obstacle := self.obstacle()) is None:
            return self.loop_state.subject.error(AcquireTimeout, self.key, text)
        return obstacle[0].timeout_error(obstacle[1], text)

    def last_chance(self) -> None:
        obstacle = self.obstacle()
        if obstacle is not None and outage_of(obstacle[0].keyspace, obstacle[1]) is not None:
            while self.state is WAITING and self._fall_back_where_waiting():
                pass

    # The entrance's side.

    def arrive(self) -> None:
        if not self.terms.share:
            self.set_out()
            return
        turnstiles, key = self._entrance.turnstiles, self.key
        if (turnstile := turnstiles.get(key)) is None:
            turnstile = turnstiles[key] = Turnstile(partial(turnstiles.pop, key, None))
        self._turnstile = turnstile
        turnstile.share = self.terms.share
        turnstile.join(self)
        if (
            (outage := turnstile.outage)
            and not self.is_patient
            and is_down(outage[0].keyspace, outage[1].key)
        ):
            self.refuse(outage[0].timeout_error(outage[1], "it cannot be granted now"))
        elif not self.terms.wait and self._turnstile is not None and self in turnstile.behind:
            obstacle = self.obstacle()
            if obstacle is not None and is_down(obstacle[0].keyspace, obstacle[1].key):
                self.refuse(self.timeout_error("it cannot be granted now"))

    def depart(self) -> Awaitable[None] | None:
        if self._expiry is not None:
            self._expiry.cancel()
        self._expired = self._expiry = None
        turnstile, self._turnstile = self._turnstile, None
        if turnstile is not None:
            turnstile.remove(self)
        confirmation = self._give_back()
        if turnstile is not None:
            turnstile.run()
        elif self.started and (others := self._entrance.turnstiles.get(self.key)) and self._is_distant():
            others.note_release()
        return confirmation

    # The turnstile's side: see `Passenger`.

    @property
    def destination(self) -> object:
        return [step.key for step in self.terms.outer]

    def pass_over(self, unless_left: float) -> bool:
        deadline, timeout = self.deadline, self.terms.timeout or 0
        if deadline is None or deadline - self.loop_state.clock() >= min(unless_left, timeout / 2):
            return False
        assert self._turnstile is not None
        self._passed_over_for, self._turnstile = self.obstacle() or self._turnstile.last_obstacle, None
        return True

    def set_out(self) -> None:
        keyspace, self._set_out_at = self.loop_state.keyspace, self.loop_state.clock()
        try:
            if self.terms.fallback is not None and is_down(keyspace, self.key):
                self._fall_back()
            else:
                self._own = own = OwnTicket(self, self.key, self.terms)
                keyspace.enter(own)
        except Exception as error:
            self._own = None
            self.fail(error)

    def turn_back(self) -> None:
        self._give_back()
        self._legs = []
        self._has_fallen_back = False

    def held_back(self) -> None:
        if self.state is not WAITING:
            return
        if self._turnstile is not None and not self._is_queued:
            self._turnstile.news.report(Step(self._states, self.key, self.terms))
        if self.terms.wait or (obstacle := self.obstacle()) is None:
            self.blocked()
        else:
            self.refuse(obstacle[0].refusal(AcquireTimeout, obstacle[1], "it is not free now"))

    # The parts' side: see `Whole`.

    def part_granted(self, part: OwnTicket | Leg[Any]) -> None:
        if self._turnstile is None:
            self._go_on(part)
        else:
            self._turnstile.run(partial(self._go_on, part))

    def part_blocked(self, part: OwnTicket | Leg[Any]) -> None:
        if self._turnstile is None or not self.terms.wait:
            self._note_blocked(part)
        else:
            self._turnstile.run(partial(self._note_blocked, part))

    def part_lost(self, part: OwnTicket | Leg[Any], reason: str) -> None:
        here = self.loop_state
        if here.is_gone or not (self._has(part) or (self.started and self.state is DONE)):
            return
        if self.state is WAITING:
            self.turn_back()  # Nothing has started, so it can ask again.
            self.set_out()
        elif isinstance(part, OwnTicket):
            self.lose(reason)
        elif self.error is None:
            there = part.loop_state.subject
            loss = part.error or there.error(HoldLost, part.key, f"the hold was lost, as {reason}")
            if self.state is GRANTED:
                self.refuse(loss)
            else:
                self.lose(reason)
                self.error = loss

    def part_failed(self, part: OwnTicket | Leg[Any], error: Exception) -> None:
        if not self._has(part):
            if isinstance(part, OwnTicket) and part.started:
                self.fail(error)  # Its release was not confirmed.
        elif part is self._own and self.terms.fallback is not None and isinstance(error, BackendUnavailable):
            self._fall_back()
        elif self._turnstile is None:
            self._give_up(part, error)
        else:
            self._turnstile.run(partial(self._give_up, part, error))

    def part_outlasts(self, part: OwnTicket | Leg[Any], error: Exception) -> bool:
        if (part is self._own and self.terms.fallback is not None) or not self.outlast(error):
            return False
        if self._turnstile is not None:
            there = part.loop_state if isinstance(part, Leg) else self.loop_state
            self._turnstile.outage = self.obstacle()
            _refuse_behind(self._turnstile, there.subject.relabel(error, part.key))
        return True

    # Going from level to level.

    @property
    def _entrance(self) -> CompoundEntrance:
        return cast(CompoundEntrance, self.loop_state.entrance)

    def _is_distant(self) -> bool:
        return any(type(each.loop_state.keyspace) is not Engine for each in (self, *self._legs))

    def _has(self, part: OwnTicket | Leg[Any]) -> bool:
        return part is self._own or (self.state is not DONE and part in self._legs)

    def _waiting_part(self) -> OwnTicket | Leg[Any] | None:
        if self._legs:
            return self._legs[-1] if self._legs[-1].state is WAITING else None
        return self._own if self._own is not None and not self._own.fencing_token else None

    def _go_on(self, part: OwnTicket | Leg[Any]) -> None:
        if self.state is not WAITING or not self._has(part):
            return
        here, turnstile, outer = self.loop_state, self._turnstile, self.terms.outer
        now = here.clock()
        taken = len(self._legs) - self._has_fallen_back
        if part is self._own:
            self.receipt, part.granted_at = part.receipt, now
            if self.terms.fallback is not None and self._entrance.unreachable_key is not None:
                self._note_recovery()
        if not taken:
            self._outer_asked_at = now
        if taken < len(outer):
            if turnstile is not None:
                turnstile.stuck.pop(self, None)
            self._ask(outer[taken])
            return
        if turnstile is not None:
            if now - self._outer_asked_at > _SLOW_ANSWER and self not in turnstile.stuck:
                turnstile.narrow()
                if not self._has(part):
                    return
            turnstile.note_admitted(self)
            self._turnstile = None
        if (max_hold := self.terms.limits.max_hold) is not None:
            self._expiry = here.loop.call_later(max_hold, self.lose, MAX_HOLD_PASSED, context=Context())
        self.grant((self._own or self._legs[0]).fencing_token, self._has_any_expired)

    def _ask(self, step: Step) -> None:
        terms, own = step.terms, self.terms
        if terms.wait is not own.wait or terms.priority != own.priority:
            terms = dataclasses.replace(terms, wait=own.wait, priority=own.priority)
        kind: Any = CompoundRequest if isinstance(terms, CompoundTerms) else Leg
        leg: Any = new_request(kind, step.states, step.key, terms)
        leg.whole = self
        leg.is_accepted = step in own.outer
        self._legs.append(leg)
        try:
            # This may be inside another task's release, and the leg's events belong to our caller.
            self._context.copy().run(leg.enter)
        except Exception as error:
            self.refuse(error)

    def _note_blocked(self, part: OwnTicket | Leg[Any]) -> None:
        if self.state is not WAITING or part is not self._waiting_part():
            return
        self.blocked()
        if (turnstile := self._turnstile) is not None:
            turnstile.last_obstacle = self.obstacle()
            turnstile.note_blocked(self, len(self._legs) > self._has_fallen_back)

    def _give_up(self, part: OwnTicket | Leg[Any], error: Exception) -> None:
        turnstile = self._turnstile
        if turnstile is not None and part is not self._own and isinstance(error, QueueFull):
            turnstile.narrow()  # One that was only sent ahead need not have been in that queue at all.
        if not self._has(part):
            return
        subject, key = self.loop_state.subject, self.key
        if isinstance(part, OwnTicket):
            error = subject.relabel(error, key)
        self.refuse(error)
        if turnstile is not None and self.terms.wait and isinstance(error, BackendUnavailable):
            _refuse_behind(turnstile, error)

    def _give_back(self) -> Awaitable[None] | None:
        own, self._own = self._own, None
        confirmations = []
        for leg in self._legs[::-1]:
            leg.whole = None
            confirmations.append(leg.finish(self.error))
        if own is not None:
            confirmations.append(self.loop_state.keyspace.leave(own))
        pending = [each for each in confirmations if each is not None]
        return _All(pending) if pending else None

    # Falling back.

    def _fall_back(self) -> None:
        here, entrance, fallback = self.loop_state, self._entrance, self.terms.fallback
        assert fallback is not None
        self._give_back()
        is_switch = entrance.unreachable_key is None
        if is_switch:
            entrance.unreachable_key = self.key
            logger.warning("%s: its backend cannot be reached, so its fallback admits.", here.subject.label)
        if isinstance(fallback, Exception):
            self.refuse(fallback)
        else:
            self._has_fallen_back = True
            self._ask(fallback._replace(key=self.key))  # Terms that no key changes are shared by all keys.
        if is_switch:
            here.loop.call_soon(_move_to_fallback, here, context=Context())

    def _fall_back_where_waiting(self) -> bool:
        part = self._waiting_part()
        if isinstance(part, OwnTicket) and self.terms.fallback is not None:
            self._fall_back()
            return True
        return isinstance(part, CompoundRequest) and part._fall_back_where_waiting()

    def _note_recovery(self) -> None:
        here, entrance = self.loop_state, self._entrance
        # In a cluster, this key's server may have been up all along.
        if not is_down(here.keyspace, entrance.unreachable_key):
            entrance.unreachable_key = None
            logger.warning("%s: its backend is back, and admits again.", here.subject.label)

    # What differs from an ordinary request.

    def _has_own_expired(self) -> bool:
        if self._expiry is not None and self.loop_state.clock() >= self._expiry.when():
            return True
        return self._own is not None and self._own.expired is not None and self._own.expired()

    def _has_any_expired(self) -> bool:
        return self._has_own_expired() or any(leg.lost for leg in self._legs)

    async def _correct(self, cost: int) -> None:
        corrections = [leg.settle(cost) for leg in self._legs]
        if not self._has_fallen_back:
            corrections.append(Request._correct(self, cost))
        if len(corrections) == 1 or not self._is_distant():
            for correction in corrections:
                await correction
            return
        # Together, to share a round trip. Neither a failure nor a cancellation may leave a level uncorrected.
        for error in await asyncio.shield(asyncio.gather(*corrections, return_exceptions=True)):
            if error is not None:
                raise error

    def _time_out(self) -> None:
        turnstile, had = self._turnstile, self.loop_state.clock() - self._set_out_at
        if turnstile is not None and self in turnstile.sent and had * _MORE_TIME < (self.terms.timeout or 0):
            obstacle = self.obstacle()
            closed_for = obstacle and obstacle[0].keyspace.retry_after(obstacle[1])
            turnstile.note_miss(had * _MORE_TIME, closed_for or 0)
        Request._time_out(self)

    def _turn_away(self, kind: type[KeyedLockError], text: str) -> None:
        here, obstacle = self.loop_state, self.obstacle()
        if obstacle is not None and obstacle[0] is here:
            self.refuse(here.refusal(kind, obstacle[1], text))
        else:
            retry_after = None if obstacle is None else obstacle[0].keyspace.retry_after(obstacle[1])
            self.refuse(here.subject.error(kind, self.key, text, retry_after=retry_after))

    def _end(self, error: BaseException | None) -> None:
        for there in self._expected_by:
            there.other_work.pop(self, None)
        Request._end(self, error)


def _refuse_behind(turnstile: Turnstile, error: Any) -> None:
    """Sent in their turn, each would wait out `unavailable_after` anew."""
    behind: list[Any] = [*turnstile.sent, *turnstile.behind][::-1]
    for request in behind:
        if not request.is_patient:
            request.refuse(error.__class__(*error.args, name=error.name, key=error.key))


def _move_to_fallback(here: LoopState) -> None:
    """Spare the requests that came during the outage the rest of their wait for a backend that is down."""
    for work in here.all_work():
        is_at_own_level = isinstance(work, CompoundRequest) and isinstance(work._waiting_part(), OwnTicket)
        if isinstance(work, CompoundRequest) and is_at_own_level and is_down(here.keyspace, work.key):
            work._fall_back()


class _All:
    """Several backends' confirmations. Unlike a coroutine, it may be dropped."""

    def __init__(self, confirmations: list[Awaitable[None]]) -> None:
        self._confirmations = confirmations

    def __await__(self) -> Generator[Any, None, None]:
        for confirmation in self._confirmations:
            yield from confirmation.__await__()
