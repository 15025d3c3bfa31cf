"""Callers that share one run of a function."""

import asyncio
import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any

from keyedlock._core.errors import AcquireTimeout, Deadlock, ExecutionCancelled
from keyedlock._core.loops import PerLoop
from keyedlock._primitives.actors import actor_of
from keyedlock._primitives.deadlock import lasts, waits_for_itself
from keyedlock._primitives.jobs import Call
from keyedlock._primitives.session import Session
from keyedlock._primitives.submissions import Submission


def _identity(fn: object) -> tuple[int, ...]:
    """Return the same value for closures of one `def`, and another for functions behind one decorator."""
    if isinstance(fn, functools.partial):
        inner = filter(inspect.iscoroutinefunction, (*fn.args, *fn.keywords.values()))
        return (*_identity(fn.func), *(part for routine in inner for part in _identity(routine)))
    if inspect.ismethod(fn):
        return (id(fn.__self__), *_identity(fn.__func__))
    if inspect.isfunction(fn):
        wrapped = getattr(fn, "__wrapped__", None)
        return (id(fn.__code__), *(() if wrapped is None else _identity(wrapped)))
    return (id(fn),)


class Flight:
    """A submission and the callers who wait for it. It belongs to none of them."""

    def __init__(self, sessions: PerLoop[Session], call: Call, flight_id: Hashable) -> None:
        # Each caller keeps its own timeout, as a later one may be more patient than the first.
        patient = call._replace(terms=dataclasses.replace(call.terms, timeout=None))
        self._submission = Submission(sessions, patient)
        self._session = self._submission.session
        self._ticket = self._submission.ticket
        self._id = flight_id
        self._callers: dict[asyncio.Future[None], None] = {}
        self.future = self._submission.future
        if not self.future.done():
            self._session.flights[flight_id] = self
            self._submission.watch(self._land)

    @property
    def has_started(self) -> bool:
        return self._ticket is not None and self._ticket.started

    async def wait(self, call: Call, *, is_first: bool) -> None:
        """Wait until `future` is done."""
        session, terms = self._session, call.terms
        if self.future.done():
            return
        if not is_first:
            self._submission.check_awaitable()
            if not terms.wait:
                raise session.reject(AcquireTimeout, call.key, "a flight is under way")
        caller = session.loop.create_future()
        self._callers[caller] = None
        timer = (
            session.loop.call_later(terms.timeout, self._time_out, caller, is_first)
            if terms.timeout
            else None
        )
        try:
            await caller
        except BaseException:
            self._leave(caller)
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def _leave(self, caller: asyncio.Future[None]) -> None:
        self._callers.pop(caller, None)
        if not self._callers and not self.has_started and not self._session.is_gone:
            self._forget()
            self.future.cancel()

    def _time_out(self, caller: asyncio.Future[None], is_first: bool) -> None:
        is_waiting = self._submission.is_waiting
        if caller.done() or (is_first and not is_waiting):
            return
        session, ticket = self._session, self._ticket
        retry_after = session.keyspace.retry_after(ticket) if ticket is not None and is_waiting else None
        text = "the flight did not start, or end, within the timeout"
        caller.set_exception(
            session.error(AcquireTimeout, self._submission.call.key, text, retry_after=retry_after)
        )
        self._leave(caller)

    def _forget(self) -> None:
        if self._session.flights.get(self._id) is self:
            del self._session.flights[self._id]

    def _land(self, result: Any, error: BaseException | None) -> None:
        self._forget()
        for caller in self._callers:
            if not caller.done():
                caller.set_result(None)


async def share_flight(sessions: PerLoop[Session], call: Call) -> Any:
    session = sessions.get()
    actor = actor_of(asyncio.current_task())
    is_stuck = False
    if actor and call.terms.wait:
        is_stuck = await lasts(lambda: waits_for_itself(session, call.key, call.terms, actor))
    session.check_open(call.key, actor)
    flight_id = (call.key, _identity(call.fn))
    while True:
        flight = session.flights.get(flight_id)
        is_first = flight is None
        if flight is None:
            if is_stuck:
                raise session.reject(Deadlock, call.key, "this task holds what the flight would wait for")
            flight = Flight(sessions, call, flight_id)
        await flight.wait(call, is_first=is_first)
        if flight.future.cancelled():
            raise session.error(ExecutionCancelled, call.key, "the flight was cancelled")
        # A flight that was turned away only because its first caller would not wait is no answer for others.
        if is_first or flight.has_started or not isinstance(flight.future.exception(), AcquireTimeout):
            return flight.future.result()
