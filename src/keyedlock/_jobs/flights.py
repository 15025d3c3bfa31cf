"""Callers that share one run of a function."""

import asyncio
import dataclasses
from collections.abc import Hashable
from typing import Any

from keyedlock._api.errors import AcquireTimeout, Deadlock, ExecutionCancelled
from keyedlock._api.terms import Terms
from keyedlock._jobs.equal_calls import is_unchanged, signature_of_call
from keyedlock._jobs.jobs import Function
from keyedlock._jobs.submissions import Submission
from keyedlock._kernel.awaits import DependentFuture
from keyedlock._kernel.blocks import is_in_block, still_deadlocked
from keyedlock._kernel.deadlock import detector_of
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.long_waits import state_of
from keyedlock._kernel.request import Table
from keyedlock._kernel.waits import Join


@dataclasses.dataclass(slots=True)
class Call:
    """One call of `single_flight`."""

    key: Hashable
    terms: Terms
    fn: Function
    args: tuple[Any, ...]


class _Run(Submission):
    __slots__ = ()

    may_be_patient = False  # Its callers are there to hear of an outage.


class _Flights(Table["Flight"]):
    """One primitive's unfinished flights on one loop, by key and call."""


class Flight:
    """A submission and the callers who wait for it. It belongs to none of them."""

    def __init__(
        self, factory: RequestFactory[Any], call: Call, flight_id: tuple[Hashable, Hashable]
    ) -> None:
        # Each caller keeps its own timeout, as a later one may be more patient than the first.
        terms = dataclasses.replace(call.terms, timeout=None)
        self._submission = _Run(factory, call.key, terms, call.fn, call.args)
        self.future = self._submission.enter()
        self._loop_state = self._submission.loop_state
        self._flights = self._loop_state.extension(_Flights)
        self._hold = self._submission.hold
        self._id = flight_id
        self._callers: dict[asyncio.Future[None], Call] = {}
        self.strays: set[int] = set()  # The `id` of each joined call that the run turned out not to be.
        if not self.future.done():
            self._flights[flight_id] = self
            self._loop_state.watch([self._submission], self._land)

    @property
    def has_started(self) -> bool:
        return self._hold is not None and self._hold.request.started

    async def wait(self, call: Call, *, is_first: bool) -> None:
        """Wait until `future` is done."""
        here, terms = self._loop_state, call.terms
        if self.future.done():
            return
        if not is_first:
            self._submission.check_awaitable()
            if not terms.wait:
                raise here.report.reject(AcquireTimeout, call.key, "a flight is under way")
        # The first caller waits for its own function, so a circle of flights has a later one.
        is_watched = not is_first and terms.timeout is None
        caller: DependentFuture
        if is_watched and is_in_block():
            detector_of(here.loop).watch_join(caller := Join(here, call.key, self.future))
        else:
            caller = DependentFuture(here.loop, (self.future,))
        self._callers[caller] = call
        timer = (
            here.loop.call_later(terms.timeout, self._time_out, caller, is_first) if terms.timeout else None
        )
        try:
            if is_watched:
                await detector_of(here.loop).stalls.wait(caller, here.report.log, self._describe)
            else:
                await caller
        except BaseException:
            self._leave(caller)
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def _describe(self) -> str:
        hold = self._submission.hold
        return "a flight to end" + ("" if hold is None else f". {state_of(hold.request)}")

    def _leave(self, caller: asyncio.Future[None]) -> None:
        self._callers.pop(caller, None)
        if not self._callers and not self.has_started and not self._loop_state.is_gone:
            self._forget()
            self.future.cancel()

    def _time_out(self, caller: asyncio.Future[None], is_first: bool) -> None:
        if self._hold is not None and self._submission.is_waiting and not caller.done():
            self._hold.last_chance()
        is_waiting = self._submission.is_waiting
        if caller.done() or (is_first and not is_waiting):
            return
        here, hold = self._loop_state, self._hold
        text = "the flight did not start, or end, within the timeout"
        if hold is not None and is_waiting:
            caller.set_exception(hold.timeout_error(text))
        else:
            caller.set_exception(here.subject.error(AcquireTimeout, self._submission.key, text))
        self._leave(caller)

    def _forget(self) -> None:
        if self._flights.get(self._id) is self:
            del self._flights[self._id]

    def _find_strays(self) -> None:
        """The run had the first caller's objects, which may have changed while the others' did not."""
        ran = self._submission
        others = [s for s in self._callers.values() if s.fn is not ran.fn or s.args is not ran.args]
        if others and not is_unchanged(self._id[1], now := signature_of_call(ran.fn, ran.args)):
            self.strays = {id(call) for call in others if signature_of_call(call.fn, call.args) != now}

    def _land(self, work: object, error: BaseException | None) -> None:
        self._forget()
        self._find_strays()
        for caller in self._callers:
            if not caller.done():
                caller.set_result(None)


async def share_flight(factory: RequestFactory[Any], call: Call) -> Any:
    here = factory.states.get()
    trial = factory.request(call.key, call.terms)
    is_stuck = await still_deadlocked(lambda: trial.caller_in_the_way(here))
    here.check_open(call.key)
    while True:
        flight_id = (call.key, signature_of_call(call.fn, call.args) or object())
        flight = here.extension(_Flights).get(flight_id)
        is_first = flight is None
        if flight is None:
            if is_stuck:
                raise here.report.reject(Deadlock, call.key, "this task holds what the flight would wait for")
            flight = Flight(factory, call, flight_id)
        await flight.wait(call, is_first=is_first)
        if flight.future.cancelled():
            raise here.subject.error(ExecutionCancelled, call.key, "the flight was cancelled")
        if id(call) in flight.strays:
            continue
        # A flight that was turned away only because its first caller would not wait is no answer for others.
        if is_first or flight.has_started or not isinstance(flight.future.exception(), AcquireTimeout):
            return flight.future.result()
