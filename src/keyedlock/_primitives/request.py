"""A ticket as its caller sees it: a context manager, and then a hold.

Most keys need nothing but a holder, and perhaps a row of waiters with no options. With a private backend and
no `max_hold` or `on_event`, such requests take a *shortcut*: the holder stands for its key in the session, a
lock's waiters are parked behind it, and the engine queues none of them. Whoever needs more from that key
calls `leave_shortcut`, which makes them all ordinary tickets, in the same order.
"""

import asyncio
from asyncio import get_running_loop
from collections import OrderedDict
from collections.abc import Awaitable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Final

from keyedlock._core import checks
from keyedlock._core.errors import Deadlock, describe
from keyedlock._core.keys import K
from keyedlock._core.loops import PerLoop, second_loop_error, task_running_on
from keyedlock._core.terms import Terms
from keyedlock._core.tokens import next_token
from keyedlock._primitives.actors import Actor, actor_of, inherited_actor
from keyedlock._primitives.deadlock import lasts, waits_for_itself
from keyedlock._primitives.hold import Hold
from keyedlock._primitives.session import Line, Session
from keyedlock._primitives.ticket import DONE, GRANTED, HELD, WAITING, Ticket

NEW: Final[str] = "new"
# The shortcut's WAITING, GRANTED and HELD.
PARKED: Final = "parked"
HANDED: Final = "handed"
SOLO: Final = "solo"


class Request(Ticket[K]):
    """One object is the ticket, the context manager and the hold, as making objects is most of the cost."""

    __slots__ = ("_parked", "_sessions", "_settled")

    minds_closing: ClassVar[bool] = True

    _sessions: PerLoop[Session]
    _settled: bool
    # The row of parked requests that this one is in, or holds the key ahead of.
    _parked: OrderedDict["Request[K]", None] | None

    def __repr__(self) -> str:
        return f"<Hold key={self.key!r} fencing_token={self.fencing_token}>"

    async def __aenter__(self) -> Hold[K]:
        if self.state is not NEW:
            raise RuntimeError("A request can be entered once. Call the primitive again for each block.")
        bound = self._sessions.bound
        self.session = session = (
            bound.state if bound is not None and bound.is_here() else self._sessions.get()
        )
        task = task_running_on(session.loop)
        actor = inherited_actor.get()
        if actor.task_id != id(task):
            actor = actor_of(task)

        if not session.has_shortcut:
            return await self._go_through_backend(task, actor)
        first = session.lines.setdefault(self.key, self)
        if first is self:
            self.granted_at = now = session.clock()
            if session.has_rates and not session.engine.charge(self, now):
                del session.lines[self.key]
                return await self._go_through_backend(task, actor)
            self.fencing_token = next_token()
        elif self.terms is session.parkable_terms and actor.outermost is None and not isinstance(first, Line):
            if (parked := first._parked) is None:
                parked = first._parked = OrderedDict()
            parked[self] = None
            self._parked = parked
            self.state = PARKED
            self._waker = waker = session.loop.create_future()
            try:
                await waker
            except BaseException as error:
                self._stop_waiting(error)
                raise
            if self.state is not HANDED:
                return self._start_or_finish(task, actor)
        else:
            return await self._go_through_backend(task, actor)

        self.state = SOLO
        self.task = task
        self._actor = actor
        if actor.outermost is None:
            actor.outermost = self
        else:
            actor.add(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self.state is not SOLO:
            loss, confirmation = self.exit(error)
            if confirmation is not None and (error is None or isinstance(error, Exception)):
                await confirmation
            if loss is not None:
                raise loss from error
            return
        self.state = DONE
        self.task = None
        actor, session = self._actor, self.session
        if actor is not None and actor.outermost is self and not actor.inner:
            actor.outermost = None
        elif actor is not None:
            actor.remove(self)
        if not self._parked:
            del session.lines[self.key]
        elif not session.loop.is_closed():
            heir = session.lines[self.key] = self._parked.popitem(last=False)[0]
            heir.state = HANDED
            heir.fencing_token = next_token()
            heir.granted_at = session.clock()
            heir._wake()

    if not TYPE_CHECKING:

        def __enter__(self):
            raise TypeError("Use `async with`. For threads and sync code, there is keyedlock.blocking.")

        __exit__ = __enter__

    @property
    def lost(self) -> bool:
        if self.error is not None:
            return True
        if self.state is HELD and self._expired is not None and self._expired():
            return True
        return self.state is not DONE and self.session.is_gone

    async def release(self) -> None:
        session = self.session
        if self.state is DONE or session.is_gone:
            return
        if session.loop is not get_running_loop() and session.loop.is_running():
            raise second_loop_error(session.settings.label)
        if self.state is SOLO:
            await self.__aexit__(None, None, None)
            return
        confirmation = self.finish(None)
        session.deliver_events()
        if confirmation is not None:
            await confirmation

    async def settle(self, cost: int) -> None:
        about = describe(self.session.settings.label, self.key)
        cost = checks.count(f"{about}: cost", cost, minimum=0)
        if self._settled:
            raise RuntimeError(f"{about}: this hold was already settled.")
        session = self._sessions.get()
        self._settled = True
        if self.terms.limits.rates and cost != self.terms.cost:
            await session.ask(self.key, session.keyspace.settle(self, cost))

    def exit(self, error: BaseException | None) -> tuple[Exception | None, Awaitable[None] | None]:
        """End the block. Return what to raise in place of `error`, and the backend's confirmation."""
        if self.state is SOLO:
            if self.session.is_gone:
                return None, None  # It must not take a place in an engine that has moved to another loop.
            self.leave_shortcut()
        elif self.state is DONE and self.error is None:
            return None, None
        loss = None if self._interruption is None else self.end_interruption(error)
        confirmation = self.finish(loss or error)
        if self.session.events is not None:
            self.session.events.deliver()
        return loss, confirmation

    def leave_shortcut(self) -> Line:
        """Give this holder, and all who are parked behind it, a line and their places in the engine."""
        session = self.session
        line = session.lines[self.key] = Line()
        line.holders[self] = None
        has_started = self.state is SOLO
        self._join(line, HELD if has_started else GRANTED)
        self.started = has_started
        if not has_started:
            line.waking = 1
            self.task = self._actor = None
        session.engine.adopt(self)
        parked, self._parked = self._parked, None
        for request in parked or ():
            request._parked = None
            request.enter(session, request._waker)
        return line

    async def _go_through_backend(self, task: asyncio.Task[Any] | None, actor: Actor) -> Hold[K]:
        session = self.session
        if actor.outermost is not None and self.terms.wait:
            is_stuck = partial(waits_for_itself, session, self.key, self.terms, actor)
            if is_stuck() and await lasts(is_stuck):
                raise session.reject(
                    Deadlock, self.key, "the caller holds what it would wait for. Release it first"
                )
        if session.closing and self.minds_closing:
            session.check_open(self.key, actor)
        self.enter(session)
        try:
            if self.state is WAITING:
                self._waker = waker = session.loop.create_future()
                if session.events is not None:
                    session.events.deliver()
                await waker
            elif self._line.waking > 1:
                await asyncio.sleep(0)  # Those admitted earlier are already scheduled: let them start first.
        except BaseException as error:
            self._stop_waiting(error)
            raise
        return self._start_or_finish(task, actor)

    def _start_or_finish(self, task: asyncio.Task[Any] | None, actor: Actor) -> Hold[K]:
        try:
            self.start(task, actor)
        except BaseException as error:
            self._stop_waiting(error)
            raise
        return self

    def _stop_waiting(self, error: BaseException) -> None:
        if self.state is PARKED and self._parked is not None:
            self.state = DONE
            del self._parked[self]
            return
        if self.state is HANDED:
            if self.session.is_gone:
                return
            self.leave_shortcut()
        self.finish(error)
        self.session.deliver_events()


def new_request(
    sessions: PerLoop[Session], key: K, terms: Terms, kind: type[Request[K]] = Request
) -> Request[K]:
    """Do the work of an `__init__`, which takes twice as long to call."""
    request = kind()
    request._sessions = sessions
    request.key = key
    request.terms = terms
    request.state = NEW
    request.fencing_token = 0
    request._settled = False
    request.result = request.error = request.receipt = request._parked = None
    return request
