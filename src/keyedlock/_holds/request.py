"""The life cycle of one request. It only moves forward, and `finish` is right in every state.

    NEW --enter--> WAITING --grant--> GRANTED --start--> HELD --finish--> DONE

Every change of state is a plain `def`, so cancellation cannot fall between a decision and its record. A hold
that is lost stays HELD, with its `error` set, until its work ends.
"""

import asyncio
from asyncio import Future, get_running_loop
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from types import TracebackType
from typing import TYPE_CHECKING, Any, Final, Protocol, TypeAlias

from keyedlock._api import checks
from keyedlock._api.capabilities import knowing_limits
from keyedlock._api.errors import AcquireTimeout, Deadlock, HoldLost, KeyedLockError, QueueFull
from keyedlock._api.events import new_event
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._api.protocols import Ticket
from keyedlock._api.rates import Quota
from keyedlock._api.terms import Terms
from keyedlock._holds.circles import NestedWait
from keyedlock._holds.deadlock import still_deadlocked, would_wait_for_caller
from keyedlock._holds.local_queue import LocalQueue
from keyedlock._holds.loop_state import LoopState
from keyedlock._holds.open_blocks import (
    OpenBlock,
    ThreadBlocks,
    caller,
    get_front,
    is_in_own_block,
    nest,
    set_front,
)
from keyedlock._holds.work import Work
from keyedlock._loop.cancellation import Interruption
from keyedlock._loop.per_loop import PerLoop, second_loop_error, task_running_on
from keyedlock._loop.timers import Deadline

NEW: Final[str] = "new"
WAITING: Final[str] = "waiting"
GRANTED: Final[str] = "granted"  # Admitted, and its work has not woken yet.
HELD: Final[str] = "held"
DONE: Final[str] = "done"

Obstacle: TypeAlias = tuple[LoopState, Ticket]


class Waker(Protocol):
    """Told once, when a request stops waiting. A future is one."""

    def done(self) -> bool: ...

    def set_result(self, result: None, /) -> None: ...


class Request(Work, Hold[K]):
    """The caller's context manager and hold, and the backend's ticket. Make one with `new_request`.

    They are one object because making objects is most of the cost of a hold.
    """

    __slots__ = (
        "_asked",
        "_block",
        "_expired",
        "_interruption",
        "_is_queued",
        "_is_settled",
        "_queue",
        "_row",
        "_states",
        "_timer",
        "_waker",
        "error",
        "fencing_token",
        "granted_at",
        "is_accepted",
        "is_patient",
        "key",
        "loop_state",
        "receipt",
        "result",
        "started",
        "state",
        "terms",
    )

    terms: Terms
    state: str
    started: bool
    is_accepted: bool  # It is part of work that was accepted earlier, so `aclose` does not turn it away.
    is_patient: bool  # Nobody is there to ask again, so it waits out an outage.
    granted_at: float
    receipt: Any
    result: Any  # What its function returned, for those who watch it.
    error: Exception | None  # Why it was turned away, or lost.
    loop_state: LoopState  # Set when it stops being NEW.
    _states: PerLoop[LoopState]
    _queue: LocalQueue | None  # `None` while it is the only request for its key.
    _row: Any  # Belongs to `shortcut.py`.
    _block: OpenBlock | None
    _waker: Waker | None
    _timer: Deadline | None
    _asked: tuple[float, Context] | None  # When and in what context, if there is an `on_event` to tell.
    _expired: Callable[[], bool] | None
    _interruption: Interruption | None
    _is_queued: bool
    _is_settled: bool

    def __repr__(self) -> str:
        return f"<Hold key={self.key!r} fencing_token={self.fencing_token}>"

    # The caller's side.

    async def __aenter__(self) -> Hold[K]:
        if self.state is not NEW:
            raise RuntimeError("A request can be entered once. Call the primitive again for each block.")
        self.loop_state = here = self._states.get()
        task = task_running_on(here.loop)
        is_nested = is_in_own_block(task)
        if is_nested and self._is_deadlocked() and await still_deadlocked(self._is_deadlocked):
            self.refuse_if_deadlocked()
        self.enter(None, here)
        try:
            if self.state is WAITING:
                waker: Future[None] = Future(loop=here.loop)
                self._waker = waker
                if here.events is not None:
                    here.events.deliver()
                await (self._wait_nested(waker) if is_nested else waker)
            elif self._queue is not None and self._queue.waking > 1:
                await asyncio.sleep(0)  # Those admitted earlier are already scheduled: let them start first.
            self.start(task)
        except BaseException as error:
            self.finish(error)
            here.deliver_events()
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        loss, confirmation = self.exit(error)
        if confirmation is not None and (error is None or isinstance(error, Exception)):
            await confirmation
        if loss is not None:
            raise loss from error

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
        return self.state is not DONE and self.loop_state.is_gone

    async def release(self) -> None:
        here = self.loop_state
        if self.state is DONE or here.is_gone:
            return
        if here.loop is not get_running_loop() and here.loop.is_running():
            raise second_loop_error(here.subject.label)
        confirmation = self.finish(None)
        here.deliver_events()
        if confirmation is not None:
            await confirmation

    async def settle(self, cost: int) -> None:
        about = self.loop_state.subject.about(self.key)
        cost = checks.count(f"{about}: cost", cost, minimum=0)
        if self._is_settled:
            raise RuntimeError(f"{about}: this hold was already settled.")
        self._states.get()  # Refuses a second loop before anything changes.
        self._is_settled = True
        await self._correct(cost)

    async def _correct(self, cost: int) -> None:
        here = self._states.get()
        limits = self.terms.limits
        if (limits.rates or limits.answered_at is not None) and cost != self.terms.cost:
            await here.ask(self.key, here.keyspace.settle(self, cost))

    # The steps of the life cycle.

    def refuse_if_deadlocked(self) -> None:
        """Raise `Deadlock` if this new request would wait for a block that the caller is in."""
        self.loop_state = self._states.get()
        if self._is_deadlocked():
            text = "the caller holds what it would wait for. Release it first"
            raise self.loop_state.reject(Deadlock, self.key, text)

    def enter(self, waker: Waker | None = None, here: LoopState | None = None) -> None:
        """Join the key's queue. `waker` is told when the wait ends, which may be before this returns."""
        self.loop_state = here = here or self._states.get()
        key = self.key
        if here.closing and not self.is_accepted:
            here.check_open(key)
        # Register before calling the backend. It may reject the other waiters, and an empty queue is deleted.
        found = here.queues.setdefault(key, self)
        if found is not self:
            self._queue = queue = found if isinstance(found, LocalQueue) else found.local_queue()
            queue.waiters[self] = None
        self.state = WAITING
        self._waker = waker
        if here.events is not None:
            self._asked = here.clock(), copy_context()
        try:
            if not here.knows_limits and any(
                type(rate) is Quota for rate in self.terms.limits.rates.values()
            ):
                knowing_limits(here.keyspace, "a Quota")
            here.entrance.enter(self)
        except Exception as error:
            self._end(error)
            raise here.subject.relabel(error, key) from None
        if self.state is WAITING:
            if not self._is_queued and self._is_certain_to_overflow():
                self._overflow()
            elif self.terms.timeout:
                self._timer = here.deadlines.add(
                    here.clock() + self.terms.timeout, type(self)._time_out, self
                )

    def start(self, task: asyncio.Task[Any] | None) -> None:
        """Begin the work as a block of the running `task`, or raise why it cannot begin."""
        if self._expired is not None and self.state is GRANTED and self._expired():
            self.refuse(self._loss("it expired before the work could start"))
        if self.error is not None:
            self.loop_state.deliver_events()
            raise self.error
        self.state = HELD
        self.started = True
        if self._queue is not None:
            self._queue.waking -= 1
        self._block = block = OpenBlock()
        block.request = self
        block.owner = task
        block.cancelling = 0 if task is None else task.cancelling()
        front = get_front()
        if front.request is None and front.outer is None:
            block.outer = None
            set_front(block)
        else:
            nest(block, front)
        if self._asked is not None and (events := (here := self.loop_state).events) is not None:
            waited, token = here.clock() - self._asked[0], self.fencing_token
            events.tell(
                new_event("acquired", here.subject.name, self.key, token, waited, None, None, self._is_queued)
            )

    def detach(self) -> None:
        """Make the hold nobody's block: a loss interrupts nobody, and waiting for it is no deadlock."""
        if (block := self._block) is not None:
            self._block = block.request = block.owner = None

    def exit(self, error: BaseException | None) -> tuple[Exception | None, Awaitable[None] | None]:
        """End the block. Return what to raise in place of `error`, and the backend's confirmation."""
        loss = self.error if self._interruption is not None and self._interruption.end(error) else None
        confirmation = self.finish(loss or error)
        if self.error is not None or (not self.started and self.state is DONE):
            self.loop_state.deliver_events()
        return loss, confirmation

    def finish(self, error: BaseException | None) -> Awaitable[None] | None:
        """Leave the queue and the backend. Return the backend's confirmation, if there is one to wait for."""
        state = self.state
        if state is DONE or state is NEW:
            return None
        here = self.loop_state
        # A coroutine that a finished loop left behind gets here when it is collected, on any thread.
        if not here.loop.is_running() and here.is_gone:
            self.state = DONE
            return None
        if state is not HELD:
            if self._asked is not None:
                self._post_giving_up(self._asked, error)
        elif self.error is not None:
            self._end(error)
            return None  # The backend has taken it away already.
        elif self._expired is not None and self._expired():
            self._record_loss("it expired before the work ended")
        is_released = state is HELD and self.error is None
        self._end(error)
        confirmation = here.entrance.leave(self)
        if is_released and here.events is not None:
            held = here.clock() - self.granted_at
            here.events.tell(
                new_event("released", here.subject.name, self.key, self.fencing_token, None, held)
            )
        return confirmation

    def refuse(self, error: Exception) -> None:
        """End a request whose work has not started, and have its caller raise `error`."""
        if self.state is WAITING or self.state is GRANTED:
            waker, self.error = self._waker, error
            self.finish(error)
            if waker is not None and not waker.done():
                waker.set_result(None)

    def obstacle(self) -> Obstacle | None:
        """Return the ticket whose admission this request waits for, and the primitive that has it."""
        return (self.loop_state, self) if self.state is WAITING else None

    def last_chance(self) -> None:
        """Do what may yet admit a request whose time is up."""

    def timeout_error(self, text: str) -> AcquireTimeout:
        return self.loop_state.timeout_error(self, text)

    def abort(self, error: Exception) -> bool:
        self.refuse(self.loop_state.subject.relabel(error, self.key))
        return False

    # The backend's side: see `keyedlock.backend.Ticket`.

    def grant(self, fencing_token: int, expired: Callable[[], bool] | None = None) -> None:
        if self.state is not WAITING:
            return
        self.state = GRANTED
        self.fencing_token = fencing_token
        self.granted_at = self.loop_state.clock()
        self._expired = expired
        if (queue := self._queue) is not None:
            del queue.waiters[self]
            queue.holders[self] = None
            queue.queued -= self._is_queued
            queue.waking += 1
        if self._timer is not None:
            self.loop_state.deadlines.cancel(self._timer)
        if (waker := self._waker) is not None:
            # Let go of it: a submission's context has the hold that submitted it, and so on back.
            self._waker = None
            if not waker.done():
                waker.set_result(None)

    def blocked(self) -> None:
        if self.state is not WAITING or self._is_queued:
            return
        here, queue = self.loop_state, self._queue
        if not self.terms.wait:
            self._turn_away(AcquireTimeout, "it is not free now")
        elif here.max_waiters is not None and (0 if queue is None else queue.queued) >= here.max_waiters:
            self._overflow()
        else:
            self._is_queued = True
            if queue is not None:
                queue.queued += 1
            if self._asked is not None:
                here.post(self._asked[1], "queued", self.key)

    def lose(self, reason: str) -> None:
        if self.loop_state.is_gone or self.error is not None:
            return
        if self.state is GRANTED:
            self.refuse(self._loss(reason))
        elif self.started:
            self._record_loss(reason)
            block = self._block  # Read only now, as recording the loss may have ended the hold.
            if block is not None and self._interrupts_on_loss() and type(block.owner) is not ThreadBlocks:
                self._interruption = Interruption(block.owner, block.cancelling)
            elif block is None and self.state is HELD:
                self._end(self.error)

    def fail(self, error: Exception) -> None:
        here = self.loop_state
        if here.is_gone:
            return
        error = here.subject.relabel(error, self.key)
        if self.state is not DONE:
            self.refuse(error)
        elif self.started:
            here.log.warn("releases that were not confirmed", "A release was not confirmed. %s", error)
            here.post(None, "error", self.key, fencing_token=self.fencing_token, error=error)

    def outlast(self, error: Exception) -> bool:
        if self.is_patient:
            self.loop_state.note_outlasting(error)
        return self.is_patient

    # Bookkeeping.

    @property
    def deadline(self) -> float | None:
        """When its timeout ends."""
        return None if self._timer is None else self._timer[0]

    @property
    def owner(self) -> object:
        """The task or thread that is in the block, if there is one."""
        return None if self._block is None else self._block.owner

    def local_queue(self) -> LocalQueue:
        """Give a key that had only this request a queue, with this request in it."""
        self._queue = self.loop_state.queues[self.key] = queue = LocalQueue()
        (queue.waiters if self.state is WAITING else queue.holders)[self] = None
        queue.queued += self.state is WAITING and self._is_queued
        queue.waking += self.state is GRANTED
        return queue

    def _leave_queue(self) -> None:
        if self._timer is not None:
            self.loop_state.deadlines.cancel(self._timer)
        if (queue := self._queue) is not None:
            if self.state is WAITING:
                del queue.waiters[self]
                queue.queued -= self._is_queued
            else:
                del queue.holders[self]
                queue.waking -= self.state is GRANTED
            if queue.holders or queue.waiters:
                return
        del self.loop_state.queues[self.key]

    def _end(self, error: BaseException | None) -> None:
        if self.state is HELD and self.error is not None:
            del self.loop_state.other_work[self]
        elif self._queue is None and self._timer is None:
            del self.loop_state.queues[self.key]
        else:
            self._leave_queue()
        self.state = DONE
        self._waker = self._asked = None
        if (block := self._block) is not None:
            self._block = block.request = block.owner = None
        if self.watchers is not None:
            self.announce(self.result, error)

    async def _wait_nested(self, waker: Future[None]) -> None:
        wait = NestedWait(self, caller())
        try:
            await waker
        finally:
            wait.end()

    def _is_deadlocked(self) -> bool:
        return would_wait_for_caller(self.loop_state, self.key, self.terms)

    def _is_certain_to_overflow(self) -> bool:
        most, queue = self.loop_state.max_waiters, self._queue
        return (
            most is not None
            and queue is not None
            and self.terms.wait
            and queue.is_certain_to_overflow(self, most)
        )

    def _overflow(self) -> None:
        self._turn_away(QueueFull, f"max_waiters={self.loop_state.max_waiters} is reached")

    def _time_out(self) -> None:
        self.last_chance()
        if self.state is WAITING:
            self.refuse(self.timeout_error("it was not granted within the timeout"))

    def _turn_away(self, kind: type[KeyedLockError], text: str) -> None:
        self.refuse(self.loop_state.refusal(kind, self, text))

    def _interrupts_on_loss(self) -> bool:
        return self.terms.on_lost == "cancel"

    def _loss(self, reason: str) -> HoldLost:
        return self.loop_state.subject.error(HoldLost, self.key, f"the hold was lost, as {reason}")

    def _record_loss(self, reason: str) -> None:
        here, held = self.loop_state, None
        if self.state is HELD:
            held = here.clock() - self.granted_at
            self._leave_queue()
            here.other_work[self] = None
        self.error = self._loss(reason)
        here.log.warn("lost holds", "%s", self.error)
        context = None if self._asked is None else self._asked[1]
        here.post(context, "lost", self.key, fencing_token=self.fencing_token, held=held, error=self.error)

    def _post_giving_up(self, asked: tuple[float, Context], error: BaseException | None) -> None:
        here, (asked_at, context) = self.loop_state, asked
        if self.error is None or self._is_queued:
            waited = here.clock() - asked_at
            here.post(
                context, "abandoned", self.key, waited=waited, was_queued=self._is_queued, error=self.error
            )
        else:
            here.post(context, "rejected", self.key, error=error)


def new_request(kind: type[Request[K]], states: PerLoop[LoopState], key: K, terms: Terms) -> Request[K]:
    """Do the work of an `__init__`, which takes twice as long to call. This needs no running loop."""
    request = kind()
    request._states = states
    request.key = key
    request.terms = terms
    request.state = NEW
    request.fencing_token = 0
    request.granted_at = 0.0
    request.started = request.is_accepted = request.is_patient = False
    request._is_queued = request._is_settled = False
    request.result = request.error = request.receipt = request.watchers = request._expired = None
    request._queue = request._row = request._block = request._interruption = None
    request._waker = request._timer = request._asked = None
    return request
