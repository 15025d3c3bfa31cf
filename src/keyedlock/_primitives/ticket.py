"""The life cycle of one request: waiting, granted, held, done. It only moves forward.

Every change of state is a plain `def`, so cancellation cannot fall between a decision and its record, and
`finish` is right in every state.

Most keys never see a second request. Where there is nothing to enforce or report, the first is granted
*solo*: it is noted in the session and the backend is not told. Whoever next looks at that key calls
`leave_solo`, which makes it an ordinary hold.
"""

import asyncio
from asyncio import current_task, get_running_loop
from collections.abc import Awaitable, Callable
from functools import partial
from types import TracebackType
from typing import Any, ClassVar, Final, Protocol

from keyedlock._core import checks
from keyedlock._core.errors import AcquireTimeout, Deadlock, HoldLost, KeyedLockError, QueueFull, describe
from keyedlock._core.events import EventKind, logger
from keyedlock._core.keys import K
from keyedlock._core.loops import PerLoop, second_loop_error
from keyedlock._core.terms import Terms
from keyedlock._core.tokens import next_token
from keyedlock._primitives.actors import Actor, actor_of, inherited_actor
from keyedlock._primitives.deadlock import lasts, waits_for_itself
from keyedlock._primitives.hold import Hold
from keyedlock._primitives.interruption import Interruption
from keyedlock._primitives.session import Line, Session
from keyedlock._primitives.work import Work

NEW: Final[str] = "new"
WAITING: Final = "waiting"
GRANTED: Final = "granted"  # Admitted, and its work has not woken yet.
SOLO: Final = "solo"
HELD: Final = "held"
LOST: Final = "lost"  # Taken away, and its work still runs.
DONE: Final = "done"


class Waker(Protocol):
    """Told once, when a ticket stops waiting. A future is one."""

    def done(self) -> bool: ...

    def set_result(self, result: None, /) -> None: ...


class Ticket(Work, Hold[K]):
    """A request, the context manager that makes it, and the `Hold` that it becomes: one object, for speed."""

    __slots__ = (
        "_actor",
        "_asked_at",
        "_cancelling",
        "_expired",
        "_interruption",
        "_line",
        "_queued",
        "_sessions",
        "_settled",
        "_timer",
        "_waker",
        "error",
        "fencing_token",
        "granted_at",
        "key",
        "receipt",
        "result",
        "session",
        "started",
        "state",
        "task",
        "terms",
    )

    minds_closing: ClassVar[bool] = True

    session: Session
    granted_at: float
    task: asyncio.Task[Any] | None
    receipt: Any
    _actor: Actor | None
    _line: Line
    _queued: bool
    _waker: Waker | None
    _timer: asyncio.TimerHandle | None
    _expired: Callable[[], bool] | None
    _interruption: Interruption | None

    def __init__(self, sessions: PerLoop[Session], key: K, terms: Terms) -> None:
        self._sessions = sessions
        self.key = key
        self.terms = terms
        self.state: str = NEW
        self.fencing_token = 0
        self.result: Any = None
        # Why it was turned away, or lost.
        self.error: Exception | None = None
        self._settled = False

    def __repr__(self) -> str:
        return f"<Hold key={self.key!r} fencing_token={self.fencing_token} {self.state}>"

    # The caller's side.

    async def __aenter__(self) -> Hold[K]:
        if self.state is not NEW:
            raise RuntimeError("A request can be entered once. Call the primitive again for each block.")
        loop = get_running_loop()
        bound = self._sessions.bound
        session = bound[2] if bound is not None and bound[0] is loop else self._sessions.get()
        task = current_task(loop)
        actor = inherited_actor.get()
        if actor.task_id != id(task):
            actor = actor_of(task)

        if session.allows_solo and session.lines.setdefault(self.key, self) is self:
            self.state = SOLO
            self.session = session
            self.fencing_token = next_token()
            self.granted_at = session.clock()
            self.task = task
            self._actor = actor
            actor.tickets[self] = None
            return self

        if (
            actor.tickets
            and self.terms.wait
            and waits_for_itself(session, self.key, self.terms, actor)
            and await lasts(partial(waits_for_itself, session, self.key, self.terms, actor))
        ):
            raise session.reject(
                Deadlock, self.key, "this task holds what it would wait for. Release it first"
            )
        if session.closing and self.minds_closing:
            session.check_open(self.key, actor)
        self.enter(session)
        try:
            if self.state is WAITING:
                self._waker = waker = loop.create_future()
                if session.events is not None:
                    session.events.deliver()
                await waker
            elif self._line.waking > 1:
                await asyncio.sleep(0)  # Those admitted earlier are already scheduled: let them start first.
            self.start(task, actor)
        except BaseException as error:
            self.finish(error)
            session.deliver_events()
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self.state is SOLO:
            self.state = DONE
            del self.session.lines[self.key]
            if self._actor is not None:
                del self._actor.tickets[self]
            self.task = None
            return
        loss, confirmation = self.exit(error)
        if confirmation is not None and (error is None or isinstance(error, Exception)):
            await confirmation
        if loss is not None:
            raise loss from error

    @property
    def lost(self) -> bool:
        if self.error is not None:
            return True
        if self.state is SOLO or self.state is HELD:
            return self.session.is_gone or (self.state is HELD and self._has_expired())
        return False

    async def release(self) -> None:
        if self.state is DONE or self.session.is_gone:
            return
        if self.session.loop is not get_running_loop() and self.session.loop.is_running():
            raise second_loop_error(self.session.settings.label)
        if self.state is SOLO:
            self.leave_solo()
        confirmation = self.finish(None)
        self.session.deliver_events()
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

    # The steps that blocks, `many` and submitted work are made of.

    def enter(self, session: Session, waker: Waker | None = None) -> None:
        """Join the key's queue. `waker` is told when the wait ends, which may be before this returns."""
        key = self.key
        line = session.lines.get(key)
        if line is None:
            line = session.lines[key] = Line()
        elif not isinstance(line, Line):
            line = line.leave_solo()
        self._join(session, line, WAITING)
        line.waiters[self] = None  # First, or the line would go if the backend turned its last waiter away.
        self.task = self._actor = None
        self._waker = waker
        if session.events is not None:
            self._asked_at = session.clock()
        try:
            session.keyspace.enter(self)
        except Exception as error:
            self._close_out(error)
            raise session.relabel(error, key) from None
        if self.state is WAITING:
            if not self._queued and self._is_certain_to_overflow():
                self._overflow()
            elif self.terms.timeout:
                self._timer = session.loop.call_later(self.terms.timeout, self._time_out)

    def start(self, task: asyncio.Task[Any] | None, actor: Actor) -> None:
        """Begin the work in `task`, or raise why it cannot begin."""
        session = self.session
        if self._expired is not None and self.state is GRANTED and self._expired():
            self.refuse(self._loss("it expired before the work could start"))
        if self.error is not None:
            raise self.error
        self.state = HELD
        self.started = True
        self._line.waking -= 1
        self.task = task
        self._actor = actor
        actor.tickets[self] = None
        if task is not None:
            self._cancelling = task.cancelling()
        if session.events is not None:
            self._note_wait("acquired", fencing_token=self.fencing_token)
            session.events.deliver()

    def detach(self) -> None:
        """Make the hold no task's own: it is not interrupted, and waiting for it is no deadlock."""
        if self._actor is not None:
            del self._actor.tickets[self]
        self.task = self._actor = None

    def exit(self, error: BaseException | None) -> tuple[Exception | None, Awaitable[None] | None]:
        """End the block. Return what to raise in place of `error`, and the backend's confirmation."""
        if self.state is SOLO:
            if self.session.is_gone:
                return None, None  # It must not take a place in a backend that has moved to another loop.
            self.leave_solo()
        elif self.state is DONE and self.error is None:
            return None, None
        loss = None if self._interruption is None else self.end_interruption(error)
        confirmation = self.finish(loss or error)
        if self.session.events is not None:
            self.session.events.deliver()
        return loss, confirmation

    def end_interruption(self, error: BaseException | None) -> Exception | None:
        """Return `HoldLost` if `error` is the cancellation that a loss caused."""
        return self.error if self._interruption is not None and self._interruption.end(error) else None

    def finish(self, error: BaseException | None) -> Awaitable[None] | None:
        """Leave the backend and the session, from any state. Return the backend's confirmation, if any."""
        state, session = self.state, self.session
        if state is DONE:
            return None
        # A coroutine that a finished loop left behind gets here when it is collected, on any thread.
        if not session.loop.is_running() and session.is_gone:
            self.state = DONE
            return None
        if state is HELD and self._expired is not None and self._expired():
            self._record_loss("it expired before the work ended")
        elif session.events is not None and state is not LOST:
            self._note_end(error)
        self._close_out(error)
        return None if state is LOST else session.keyspace.leave(self)

    def refuse(self, error: Exception) -> None:
        """End a request whose work has not started, and have its caller raise `error`."""
        if self.state is WAITING or self.state is GRANTED:
            self.error = error
            self.finish(error)
            self._wake()

    def abort(self, error: Exception) -> bool:
        self.refuse(self.session.relabel(error, self.key))
        return False

    def leave_solo(self) -> Line:
        """Give a solo hold a line, and a place in the backend."""
        session = self.session
        line = session.lines[self.key] = Line()
        line.holders[self] = None
        self._join(session, line, HELD)
        self.started = True
        session.keyspace.enter(self)  # Its key is free there, and `grant` ignores a ticket that is held.
        return line

    # The backend's side: see `keyedlock.backend.Ticket`.

    def grant(self, fencing_token: int, expired: Callable[[], bool] | None = None) -> None:
        if self.state is not WAITING:
            return
        self.state = GRANTED
        self.fencing_token = fencing_token
        self.granted_at = self.session.clock()
        self._expired = expired
        line = self._line
        line.waiters.pop(self, None)
        line.holders[self] = None
        line.waking += 1
        if self._queued:
            line.queued -= 1
        if self._timer is not None:
            self._timer.cancel()
        self._wake()

    def blocked(self) -> None:
        if self.state is not WAITING or self._queued:
            return
        session = self.session
        if not self.terms.wait:
            self._turn_away(AcquireTimeout, "it is not free now")
        elif session.settings.max_waiters is not None and self._line.queued >= session.settings.max_waiters:
            self._overflow()
        else:
            self._queued = True
            self._line.queued += 1
            if session.events is not None:
                session.note("queued", self.key)

    def lose(self, reason: str) -> None:
        session = self.session
        if session.is_gone:
            return
        if self.state is GRANTED:
            self.refuse(self._loss(reason))
        elif self.state is DONE and self.started and self.error is None:
            self._record_loss(reason)
        elif self.state is HELD:
            self._record_loss(reason)
            if self.task is None:
                self._close_out(self.error)
                return
            self._leave_line()
            self.state = LOST
            session.other_work[self] = None
            if self.terms.on_lost == "cancel":
                self._interruption = Interruption(self.task, self._cancelling)

    def fail(self, error: Exception) -> None:
        session = self.session
        if session.is_gone:
            return
        error = session.relabel(error, self.key)
        if self.state is not DONE:
            self.refuse(error)
        elif self.started:
            logger.warning("A release was not confirmed. %s", error)
            session.note("error", self.key, fencing_token=self.fencing_token, error=error)

    # The rest.

    def _join(self, session: Session, line: Line, state: str) -> None:
        self.session = session
        self.state = state
        self.started = self._queued = False
        self.receipt = self.watchers = None
        self._line = line
        self._cancelling = 0
        self._waker = self._timer = self._expired = self._interruption = None

    def _has_expired(self) -> bool:
        return self._expired is not None and self._expired()

    def _wake(self) -> None:
        # Let go of it: a submission's context has the hold that submitted it, and so on back to the first.
        waker, self._waker = self._waker, None
        if waker is not None and not waker.done():
            waker.set_result(None)

    def _leave_line(self) -> None:
        line = self._line
        if self.state is WAITING:
            line.waiters.pop(self, None)
            line.queued -= self._queued
            if self._timer is not None:
                self._timer.cancel()
        else:
            del line.holders[self]
            if self.state is GRANTED:
                line.waking -= 1
        if not line.holders and not line.waiters and self.session.lines.get(self.key) is line:
            del self.session.lines[self.key]

    def _close_out(self, error: BaseException | None) -> None:
        if self.state is LOST:
            del self.session.other_work[self]
        else:
            self._leave_line()
        self.state = DONE
        if self._actor is not None:
            del self._actor.tickets[self]
        self.task = self._actor = None
        if self.watchers is not None:
            self.announce(self.result, error)

    def _is_certain_to_overflow(self) -> bool:
        """Say whether `max_waiters` is passed whatever a distant backend is going to answer."""
        most, line, slots = self.session.settings.max_waiters, self._line, self.terms.limits.slots
        if most is None or not self.terms.wait:
            return False
        if slots is not None and len(line.holders) + len(line.waiters) > slots + most:
            return True
        return line.queued >= most > 0 and self.terms.priority >= next(iter(line.waiters)).terms.priority

    def _overflow(self) -> None:
        self._turn_away(QueueFull, f"max_waiters={self.session.settings.max_waiters} is reached")

    def _time_out(self) -> None:
        self._turn_away(AcquireTimeout, "it was not granted within the timeout")

    def _turn_away(self, kind: type[KeyedLockError], text: str) -> None:
        retry_after = self.session.keyspace.retry_after(self)
        self.refuse(self.session.error(kind, self.key, text, retry_after=retry_after))

    def _loss(self, reason: str) -> HoldLost:
        return self.session.error(HoldLost, self.key, f"the hold was lost, as {reason}")

    def _record_loss(self, reason: str) -> None:
        self.error = self._loss(reason)
        logger.warning("%s", self.error)
        held = None if self.state is DONE else self.session.clock() - self.granted_at
        self.session.note("lost", self.key, fencing_token=self.fencing_token, held=held, error=self.error)

    def _note_end(self, error: BaseException | None) -> None:
        session = self.session
        if self.started:
            held = session.clock() - self.granted_at
            session.note("released", self.key, fencing_token=self.fencing_token, held=held)
        elif self.error is None or self._queued:
            self._note_wait("abandoned", error=self.error)
        else:
            session.note("rejected", self.key, error=error)

    def _note_wait(self, kind: EventKind, **details: Any) -> None:
        waited = self.session.clock() - self._asked_at
        self.session.note(kind, self.key, waited=waited, was_queued=self._queued, **details)
