"""The life cycle of one request, and a primitive's record of its requests on one loop.

    NEW --enter--> WAITING --grant--> GRANTED --start--> HELD --finish--> DONE

A request only moves forward, and `finish` is right in every state. Every change of state is a plain `def`, so
cancellation cannot fall between a decision and its record. A hold that is lost stays HELD, with its `error`
set, until its work ends.
"""

import asyncio
import os
from abc import abstractmethod
from asyncio import Future, get_running_loop
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import partial
from itertools import islice
from types import TracebackType
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol, TypeAlias, TypeVar, cast, final
from weakref import ref

from keyedlock._api import checks
from keyedlock._api.capabilities import KnowsLimits, knowing_limits, knows_limits, obstacle_of, outage_of
from keyedlock._api.checks import Duration
from keyedlock._api.errors import (
    LOOP_ENDED,
    MAX_HOLD_PASSED,
    AcquireTimeout,
    Closed,
    Deadlock,
    HoldLost,
    MaxHoldPassed,
    QueueFull,
    Subject,
    TimeoutInOutage,
    copy_of,
    show_key,
)
from keyedlock._api.events import Hooks, new_event
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._api.protocols import Backend, Ticket
from keyedlock._api.rates import Quota
from keyedlock._api.terms import Limits, Terms
from keyedlock._api.usage import Observed
from keyedlock._kernel.blocks import (
    NEAREST_BLOCKS,
    OpenBlock,
    Owner,
    ThreadBlocks,
    Waiting,
    caller,
    enclosing_blocks,
    get_front,
    is_in_block,
    is_in_own_block,
    open_block,
    set_front,
    still_deadlocked,
)
from keyedlock._kernel.engine import Engine, tokens
from keyedlock._kernel.local_queue import LocalQueue
from keyedlock._kernel.reporter import Reporter
from keyedlock._loop.cancellation import GRACE, Interruption
from keyedlock._loop.per_loop import PerLoop, clock_of, running_task
from keyedlock._loop.timers import Deadline, Deadlines, has_lapsed

T = TypeVar("T")

NEW: Final[str] = "new"
WAITING: Final[str] = "waiting"
GRANTED: Final[str] = "granted"  # Admitted, and its work has not woken yet.
HELD: Final[str] = "held"
DONE: Final[str] = "done"

# What has happened to a request. These are bits of one number, as a slot each would enlarge every held key.
_QUEUED, _STARTED, _SETTLED = 1, 2, 4

_NOT_SENT: Final = object()  # The `receipt` of a request that its observer answers in place of a backend.

Confirmation: TypeAlias = Awaitable[None] | None
# Who took a hold that is nobody's block. A task is referred to weakly, as its result may be the hold.
_Taker: TypeAlias = "ref[asyncio.Task[Any]] | ThreadBlocks"
Watcher: TypeAlias = Callable[["Work", BaseException | None], None]


class Observer:
    """Hears what becomes of a `source`. It may be inside a backend's call, so it runs no user code."""

    __slots__ = ()

    @property
    def is_patient(self) -> bool:
        """Whether the source keeps its place in an outage that turns other waiters away."""
        return False

    @property
    def wants_place(self) -> bool:
        """Whether the source should wait at the backend, and hear `on_blocked` only from there."""
        return False

    @property
    def caller(self) -> Future[Any] | None:
        """The task or future whose cancellation would withdraw a source that waits, if there is just one."""
        return None

    @property
    def is_detached(self) -> bool:
        """Whether any task may release a source that is held, though it has a block."""
        return False

    def on_blocked(self, source: object) -> None:
        """It has to wait."""

    def on_outage(self, source: object, error: Exception) -> None:
        """It would have been refused with `error`, had the observer not been patient."""

    def on_granted(self, source: object) -> None:
        """It may start."""

    def on_lost(self, source: object, error: Exception) -> None:
        """It was lost after it started. Stopping the work is left to the observer."""

    def on_overdue(self, source: object) -> None:
        """Its key must pass on though its work has not ended, and the observer has the ticket for it."""

    def on_end(self, source: object, error: BaseException | None) -> None:
        """It is over, whether it was refused, withdrawn or released."""


class _Patient(Observer):
    """Stands in for a patient `_Waiter`, which is made only once the request turns out to wait."""

    __slots__ = ()

    is_patient = True


class _Waiter(Observer):
    """Wakes the task that waits."""

    __slots__ = ("caller", "future", "is_patient")

    caller: Future[Any] | None
    future: Future[None]
    is_patient: bool

    def on_granted(self, source: object) -> None:
        if not self.future.done():
            self.future.set_result(None)

    def on_end(self, source: object, error: BaseException | None) -> None:
        self.on_granted(source)


class Obstacle(NamedTuple):
    """A ticket that a backend has yet to admit, and the request that it stands for."""

    request: "Request[Any]"
    ticket: Ticket

    def outage(self) -> str | None:
        return outage_of(self.request.loop_state.keyspace, self.ticket)

    def retry_after(self) -> float | None:
        return self.request.loop_state.keyspace.retry_after(self.ticket)

    def error(self, text: str, kind: type[AcquireTimeout] = AcquireTimeout) -> AcquireTimeout:
        there, ticket = self.request.loop_state, self.ticket
        rate = obstacle_of(there.keyspace, ticket) if ticket.terms.limits.rates else None
        return there.subject.error(kind, ticket.key, text, retry_after=self.retry_after(), rate=rate)

    def timeout_error(self, text: str) -> AcquireTimeout:
        outage = self.outage()
        return self.error(text) if outage is None else self.error(f"{text}, as {outage}", TimeoutInOutage)


class Acquisition(Hold[K]):
    """The steps by which work takes a key and gives it back, and the context manager that takes them.

    `Request` has the only state machine. Any other acquisition owns requests, and passes each step on.

    Attributes:
        observer: Is told what becomes of it. With none, a loss does what `on_lost` says.
    """

    __slots__ = ("fencing_token", "key", "observer")

    key: K
    fencing_token: int
    observer: Observer | None

    @property
    @abstractmethod
    def request(self) -> "Request[K]":
        """The request that stands for it in its primitive's queue. Its `state` and `error` speak for it."""

    @abstractmethod
    def enter(self, here: "LoopState", observer: Observer | None = None, is_accepted: bool = False) -> None:
        """Join the key's queue. Work that `is_accepted` already is not turned away by `aclose`."""

    @abstractmethod
    def begin(self, task: asyncio.Task[Any] | None) -> None:
        """Go from GRANTED to HELD. This runs no user code, so several requests can begin together."""

    @abstractmethod
    def report_start(self) -> None:
        """Tell `on_event` that the work has begun."""

    @abstractmethod
    def detach(self) -> None:
        """Make the hold nobody's block: a loss interrupts nobody, and waiting for it is no deadlock."""

    @abstractmethod
    def finish(self, error: BaseException | None) -> Confirmation:
        """Leave the queue and the backend. Return the backend's confirmation, if there is one to wait for."""

    @abstractmethod
    def obstacle(self) -> Obstacle | None:
        """Return what it waits for."""

    @abstractmethod
    def outermost(self) -> "tuple[LoopState, Ticket]":
        """Return the primitive that admitted it last, which stands for the service, and its ticket there."""

    def caller_in_the_way(self, here: "LoopState") -> "tuple[LoopState, Hashable] | None":
        """Return a key that it needs, and could get only after the caller leaves a block that it is in."""
        request = self.request
        return (here, self.key) if here.needs_caller(self.key, request.terms, request) else None

    def last_chance(self) -> bool:
        """Do what may yet admit it now that its time is up, and say whether there was anything to do."""
        return False

    def start(self, task: asyncio.Task[Any] | None) -> None:
        """Begin the work as a block of the running `task`, or raise why it cannot begin."""
        request = self.request
        if request.state is GRANTED and request.expired is not None and request.expired():
            request.refuse(request.loss("it expired before the work could start"))
        if request.error is not None:
            request.loop_state.report.deliver()
            raise request.error
        self.begin(task)
        self.report_start()

    @property
    def expired(self) -> Callable[[], bool] | None:
        """Once it is granted, what says whether the grant has lapsed, if it can."""
        return self.request.expired

    @property
    def is_over(self) -> bool:
        return self.request.state is DONE

    def timeout_error(self, text: str) -> AcquireTimeout:
        if (obstacle := self.obstacle()) is None:
            return self.request.loop_state.subject.error(AcquireTimeout, self.key, text)
        return obstacle.timeout_error(text)

    async def acquire(
        self,
        here: "LoopState | None" = None,
        *,
        is_accepted: bool = False,
        is_patient: bool = False,
        check: Callable[[], None] | None = None,
    ) -> Hold[K]:
        """Enter, wait and start, unless `check` raises first. One that `is_patient` waits out an outage."""
        request = self.request
        if request.state is not NEW:
            raise RuntimeError("A request can be entered once. Call the primitive again for each block.")
        task, is_nested = running_task(), is_in_block()
        here = here or request.loop_state.states.get_on(None if task is None else task.get_loop())
        if is_nested and is_in_own_block(task) and self.caller_in_the_way(here):
            await self._refuse_deadlock(here)
        self.enter(here, _Patient() if is_patient else None, is_accepted)
        self.observer = None
        try:
            if request.state is WAITING:
                self.observer = waiter = _Waiter()
                waiter.future = Future(loop=here.loop)
                waiter.is_patient = is_patient
                waiter.caller = task
                # No hook runs until it sleeps: if one let it in, it would start ahead of those woken before.
                await (self._wait_nested(waiter.future) if is_nested else waiter.future)
                self.observer = None
            elif request._queue is not None and request._queue.waking > 1:
                await asyncio.sleep(0)  # Those admitted earlier are already scheduled: let them start first.
            if check is not None:
                check()
            self.start(task)
        except BaseException as error:
            self.finish(error)
            here.report.deliver()
            raise
        return self

    def exit(self, error: BaseException | None) -> tuple[Exception | None, Confirmation]:
        """End the block. Return what to raise in place of `error`, and the backend's confirmation."""
        request, loss = self.request, None
        if request.error is not None:
            loss = request.loss_behind(error, request.loop_state.interruptions.pop(request, None))
        confirmation = self.finish(loss or error)
        if request.error is not None or (not request._history & _STARTED and request.state is DONE):
            request.loop_state.report.deliver()
        return loss, confirmation

    async def release(self) -> None:
        here = self.request.loop_state
        if self.is_over or here.is_gone:
            return
        is_own_loop = here.loop is get_running_loop()
        if not is_own_loop and here.loop.is_running():
            raise RuntimeError(
                f"{here.subject.about(self.key)}: the hold belongs to another running event loop. Release it "
                "on that loop, or use keyedlock.blocking, whose holds any thread may release."
            )
        confirmation = self.finish(None)
        here.report.deliver()
        if confirmation is not None and is_own_loop:  # A stopped loop sends it only when it runs again.
            await confirmation

    async def back_off(self, retry_after: Duration | None = None) -> None:
        what = f"{self.request.loop_state.subject.about(self.key)}: retry_after"
        pause = 0.0 if retry_after is None else checks.seconds(what, retry_after, allow_zero=True)
        there, ticket = self.outermost()
        key = ticket.key
        if slowed := await there.ask(key, there.knowing_limits(key, "back_off").back_off(ticket, pause)):
            there.report.post(
                copy_context(), "slowed", key, fencing_token=ticket.fencing_token, slowed=slowed
            )
            there.report.deliver()

    async def observe(
        self, remaining: float, resets_in: Duration, per_call: bool = True, *, refill: float = 0
    ) -> None:
        about = self.request.loop_state.subject.about(self.key)
        observed = Observed(
            checks.amount(f"{about}: remaining", remaining),
            checks.seconds(f"{about}: resets_in", resets_in, allow_zero=True),
            checks.flag(f"{about}: per_call", per_call),
            checks.amount(f"{about}: refill", refill),
        )
        there, ticket = self.outermost()
        await there.ask(ticket.key, there.knowing_limits(ticket.key, "observe").observe(ticket, observed))

    async def __aenter__(self) -> Hold[K]:
        return await self.acquire()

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

        def __await__(self):
            raise TypeError(
                "Write `async with lock(key):` for a block, or `await lock.acquire(key)` for a hold."
            )

    def __repr__(self) -> str:
        return f"<Hold key={show_key(self.key)} fencing_token={self.fencing_token}>"

    def time_out(self) -> None:
        self.last_chance()
        if self.request.state is WAITING:
            self.request.refuse(self.timeout_error("it was not granted within the timeout"))

    async def _refuse_deadlock(self, here: "LoopState") -> None:
        await still_deadlocked(lambda: self.caller_in_the_way(here))
        if (own := self.caller_in_the_way(here)) is not None:
            there, key = own
            raise there.report.reject(
                Deadlock, key, "the caller holds what it would wait for. Release it first"
            )

    async def _wait_nested(self, woken: Future[None]) -> None:
        forget = self.request.loop_state.watch_wait(self, caller())
        try:
            await woken
        finally:
            forget()


@final
class Request(Acquisition[K]):
    """The caller's context manager and hold, and the backend's ticket. `request_maker` makes them.

    They are one object because making objects is most of the cost of a hold.
    """

    __slots__ = (
        "_asked",
        "_history",
        "_holder",
        "_queue",
        "_timer",
        "error",
        "expired",
        "granted_at",
        "loop_state",
        "receipt",
        "state",
        "terms",
    )

    terms: Terms
    state: str
    granted_at: float
    receipt: Any
    error: Exception | None  # Why it was turned away, or lost.
    loop_state: "LoopState"  # While it is NEW, this is an `_Unbound`.
    _queue: "LocalQueue[Request[Any]] | None"  # `None` while it is the only request for its key.
    _holder: "OpenBlock | _Taker | None"  # Its block, or after `detach`, who took it.
    _timer: Deadline | None  # Ends the wait, then the hold, then the grace.
    _asked: tuple[float, Context] | None  # When and in what context, if there is an `on_event` to tell.
    expired: Callable[[], bool] | None
    _history: int

    # The quick path, for a key in memory. It skips the steps that have nothing to do, and calls little, as
    # each call would add a twentieth to a hold. It decides nothing: the engine says whose turn it is.

    def __aenter__(self) -> Coroutine[Any, Any, Hold[K]]:
        bound = self.loop_state.states.bound
        if bound is None or bound.state.engine is None or self.terms.limits.rates:
            return self.acquire()
        return self._acquire_quickly(bound.state)

    async def _acquire_quickly(self, here: "LoopState") -> Hold[K]:
        if (
            (engine := here.engine) is None
            or engine.is_contested
            or self.state is not NEW
            or (task := running_task()) is None
            or task.get_loop() is not here.loop
        ):
            return await self.acquire()
        key = self.key
        if engine.keys.setdefault(key, self) is self:
            here.queues[key] = self
            self.loop_state = here
            self.fencing_token = next(tokens)
            clock = here.clock
            self.granted_at = clock()
            self._history = _STARTED
        elif (
            self.terms.timeout is None
            and here.max_waiters is None
            and here.events is None
            and type(queue := here.queues.get(key)) is LocalQueue
            and not is_in_block()
            and engine.line_up(self)
        ):
            self.loop_state, self._queue = here, queue
            self.state, self._history = WAITING, _QUEUED
            queue.waiters[self] = None
            queue.queued += 1
            self.observer = waiter = _Waiter()
            waiter.future, waiter.caller, waiter.is_patient = Future(loop=here.loop), task, False
            try:
                await waiter.future
                if self.error is not None:
                    raise self.error
            except BaseException as error:
                self.finish(error)
                raise
            self.observer = None
            self._history = _QUEUED | _STARTED
            queue.waking -= 1
        else:
            return await self.acquire(here)
        self.state = HELD
        front = get_front()
        if front.hold is None and front.outer is None:
            self._holder = block = OpenBlock()
            block.hold = self
            block.owner = task
            block.cancelling = task.cancelling()
            block.outer = None
            set_front(block)
        else:
            self._holder = open_block(self, task)
        if self.terms.limits.max_hold is not None:
            self.start_max_hold()
        if here.events is not None:
            self._asked = self.granted_at, copy_context()
            here.events.tell(new_event("acquired", here.subject.name, key, self.fencing_token, 0.0))
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._exit_quickly():
            return
        if self.error is not None:
            await super().__aexit__(kind, error, traceback)
        elif (confirmation := self.finish(error)) is not None and (
            error is None or isinstance(error, Exception)
        ):
            await confirmation

    def exit(self, error: BaseException | None) -> tuple[Exception | None, Confirmation]:
        return (None, None) if self._exit_quickly() else super().exit(error)

    def _exit_quickly(self) -> bool:
        """Do what `finish` comes down to for a block that is not lost or watched, or else return `False`."""
        here = self.loop_state
        if (engine := here.engine) is None or type(block := self._holder) is not OpenBlock:
            return False
        key = self.key
        if (
            self.observer is not None
            or self.error is not None
            or here.watchers
            or (self.expired is not None and self.expired())
            or not ((is_alone := engine.keys.get(key) is self) or here.loop.is_running())
        ):
            return False
        if (queue := self._queue) is not None:
            del queue.holders[self]
        if queue is None or not (queue.waiters or queue.holders):
            del here.queues[key]
        self.state = DONE
        self._holder = self._asked = block.hold = block.owner = None
        if self._timer is not None:
            here.deadlines.cancel(self._timer)
        if is_alone:
            del engine.keys[key]
        else:
            engine.leave(self)
        if here.events is not None:
            clock = here.clock
            held = clock() - self.granted_at
            here.events.tell(new_event("released", here.subject.name, key, self.fencing_token, None, held))
        return True

    # The caller's side: see `Hold` and `Acquisition`.

    @property
    def request(self) -> "Request[K]":
        return self

    @property
    def started(self) -> bool:
        return self._history & _STARTED != 0

    @property
    def is_queued(self) -> bool:
        """Whether it has had to wait."""
        return self._history & _QUEUED != 0

    @property
    def lost(self) -> bool:
        if self.error is not None:
            return True
        if self.state is HELD and self.expired is not None and self.expired():
            return True
        return self.state is not DONE and self.loop_state.is_gone

    async def settle(self, cost: int) -> None:
        await self.correct(self, self.begin_settling(cost))

    def outermost(self) -> "tuple[LoopState, Ticket]":
        return self.loop_state.states.get(), self

    def begin_settling(self, cost: int) -> int:
        """Return the checked `cost`, or raise if this hold cannot be settled."""
        about = self.loop_state.subject.about(self.key)
        cost = checks.count(f"{about}: cost", cost, minimum=0)
        if self._history & _SETTLED:
            raise RuntimeError(f"{about}: this hold was already settled.")
        self.loop_state.states.get()  # Refuses a second loop before anything changes.
        self._history |= _SETTLED
        return cost

    async def correct(self, ticket: Ticket, cost: int) -> None:
        """Have the backend replace what it charged `ticket`."""
        here = self.loop_state.states.get()
        if cost != ticket.terms.cost:  # Even with no rates, it may have drawn from an observation.
            await here.ask(self.key, here.keyspace.settle(ticket, cost))

    def enter(self, here: "LoopState", observer: Observer | None = None, is_accepted: bool = False) -> None:
        if (  # The quick path, for a free key.
            (engine := here.engine) is not None
            and here.events is None
            and not self.terms.limits.rates
            and not engine.is_contested
            and engine.keys.setdefault(self.key, self) is self
        ):
            here.queues[self.key] = self
            self.loop_state, self.observer, self.state = here, observer, GRANTED
            self.fencing_token = next(tokens)
            clock = here.clock
            self.granted_at = clock()
            if observer is not None:
                observer.on_granted(self)
            return
        # Join before calling the backend. It may reject the other waiters, and an empty queue is deleted.
        self.join(here, observer, is_accepted)
        self.receipt = None
        try:
            here.keyspace.enter(self)
        except Exception as error:
            # It never had a place, so there is nobody to tell and nothing to leave.
            self.observer, self._asked, self.receipt = None, None, _NOT_SENT
            self.finish(error)
            raise here.subject.relabel(error, self.key) from None
        if self.state is WAITING and (self.terms.timeout or here.max_waiters is not None):
            self.limit_wait(self)

    def join(self, here: "LoopState", observer: Observer | None, is_accepted: bool) -> None:
        """Be a waiter of the primitive, with no word to the backend. Whoever calls this answers it."""
        key = self.key
        if here.closing and not is_accepted:
            here.check_open(key)
        if not here.knows_limits:
            here.check_rates(key, self.terms.limits)
        self.loop_state = here
        found = here.queues.setdefault(key, self)
        if found is not self:
            self._queue = queue = found if type(found) is LocalQueue else here.queue(key)
            queue.waiters[self] = None
        self.state = WAITING
        self.observer = observer
        self.receipt = _NOT_SENT
        self.granted_at = 0.0
        if here.events is not None:
            self._asked = here.clock(), copy_context()

    def limit_wait(self, whole: Acquisition[K]) -> None:
        """Apply `max_waiters` and `timeout` to a new waiter, which stands for `whole`."""
        here, queue, terms = self.loop_state, self._queue, self.terms
        if (
            (most := here.max_waiters) is not None
            and queue is not None
            and terms.wait
            and not self.is_queued
            and queue.is_certain_to_overflow(self, most)
        ):
            self._overflow(whole)
        elif terms.timeout:
            self._timer = here.deadlines.add(here.clock() + terms.timeout, type(whole).time_out, whole)

    def note_blocked(self, whole: Acquisition[K]) -> None:
        """Count as queued, as `whole` has to wait, or be refused if it may not."""
        if self.state is not WAITING or self._history & _QUEUED:
            return
        here, queue = self.loop_state, self._queue
        if not self.terms.wait:
            text, obstacle = "it is not free now", whole.obstacle()
            self.refuse(whole.timeout_error(text) if obstacle is None else obstacle.error(text))
        elif here.max_waiters is not None and (0 if queue is None else queue.queued) >= here.max_waiters:
            self._overflow(whole)
        else:
            self._history |= _QUEUED
            if queue is None:
                if here.on_contention is not None:
                    here.on_contention(here)
            else:
                queue.queued += 1
            if self._asked is not None:
                here.report.post(self._asked[1], "queued", self.key)
            if self.terms.limits.rates:
                here.watch_rates(self)

    def start(self, task: asyncio.Task[Any] | None) -> None:
        if self.error is None and self._asked is None and (self.expired is None or not self.expired()):
            self.begin(task)  # There is nothing to raise or report.
        else:
            super().start(task)

    def begin(self, task: asyncio.Task[Any] | None) -> None:
        self.state = HELD
        self._history |= _STARTED
        self._holder = open_block(self, task)
        if self._queue is not None:
            self._queue.waking -= 1
        if self.terms.limits.max_hold is not None:
            self.start_max_hold()

    def report_start(self) -> None:
        here = self.loop_state
        if self._asked is not None and here.events is not None:
            waited, token = here.clock() - self._asked[0], self.fencing_token
            here.events.tell(
                new_event("acquired", here.subject.name, self.key, token, waited, None, None, self.is_queued)
            )

    def detach(self) -> None:
        if type(block := self._holder) is OpenBlock:
            owner = block.owner
            self._holder = ref(owner) if isinstance(owner, Future) else owner
            block.hold = block.owner = None

    @property
    def block(self) -> OpenBlock | None:
        return self._holder if type(self._holder) is OpenBlock else None

    @property
    def owner(self) -> Owner:
        """Whose block it is, if anyone's."""
        return None if (block := self.block) is None else block.owner

    @property
    def taker(self) -> Owner:
        """The task or thread whose block it is, or else the one that took it with `acquire`."""
        holder = self._holder
        if isinstance(holder, ref):
            return holder()
        return holder if isinstance(holder, ThreadBlocks) else self.owner

    def move_block(self, task: asyncio.Task[Any]) -> None:
        """Make the hold a block of `task`, in whose context this must run."""
        self.detach()
        self._holder = open_block(self, task)

    def finish(self, error: BaseException | None) -> Confirmation:
        state = self.state
        if state is DONE or state is NEW:
            return None
        here = self.loop_state
        # A coroutine that a finished loop left behind gets here when it is collected, on any thread.
        if not here.loop.is_running() and here.is_gone:
            self.state = DONE
            return None
        is_known_to_backend = self.receipt is not _NOT_SENT
        if self._timer is not None:
            here.deadlines.cancel(self._timer)
        if state is not HELD:
            self._note_giving_up(error)
        elif self.error is not None:
            is_known_to_backend &= self._timer is not None  # Without one, the key has passed on already.
        elif self.expired is not None and self.expired():
            self._record_loss(self.loss("it expired before the work ended"))
        if self.error is not None and state is HELD:
            del here.other_work[self]
        elif self._queue is None:
            del here.queues[self.key]
        else:
            self._leave_queue()
        self.state = DONE
        self._asked = self.expired = None
        if type(block := self._holder) is OpenBlock:
            self._holder = block.hold = block.owner = None
        confirmation = here.keyspace.leave(self) if is_known_to_backend else None
        if (observer := self.observer) is not None:
            self.observer = None
            observer.on_end(self, error)
        if here.watchers:
            here.announce(self, error)
        if here.events is not None and state is HELD and self.error is None:
            held = here.clock() - self.granted_at
            event = new_event("released", here.subject.name, self.key, self.fencing_token, None, held)
            if error is not None and isinstance(error, HoldLost):
                # Defer the hooks, as another level's loss ends this hold from inside a backend's call.
                here.events.post(event, copy_context())
            else:
                here.events.tell(event)
        return confirmation

    def refuse(self, error: Exception) -> None:
        """End a request whose work has not started, and have its caller raise `error`."""
        if self.state is WAITING or self.state is GRANTED:
            self.error = error
            self.finish(error)

    def abort(self, error: Exception) -> bool:
        self.refuse(self.loop_state.subject.relabel(error, self.key))
        return False

    def obstacle(self) -> Obstacle | None:
        return Obstacle(self, self) if self.state is WAITING else None

    # The backend's side: see `keyedlock.backend.Ticket`.

    def grant(self, fencing_token: int, expired: Callable[[], bool] | None = None) -> None:
        if self.state is not WAITING:
            return
        self.state = GRANTED
        self.fencing_token = fencing_token
        clock = self.loop_state.clock
        self.granted_at = clock()
        self.expired = expired
        if (queue := self._queue) is not None:
            del queue.waiters[self]
            queue.holders[self] = None
            queue.queued -= self._history & _QUEUED
            queue.waking += 1
        if self._timer is not None:
            self.loop_state.deadlines.cancel(self._timer)
            self._timer = None
        if self.observer is not None:
            self.observer.on_granted(self)

    def blocked(self) -> None:
        self.note_blocked(self)
        if self.observer is not None and self.state is WAITING:
            self.observer.on_blocked(self)

    def lose(self, reason: str) -> None:
        if self.state is not NEW and self.state is not WAITING:
            self.take_loss(self.loss(reason))

    def fail(self, error: Exception) -> None:
        here = self.loop_state
        if here.is_gone:
            return
        error = here.subject.relabel(error, self.key)
        if self.state is not DONE:
            self.refuse(error)
        elif self.started:
            here.report.log.warn("releases that were not confirmed", "A release was not confirmed. %s", error)
            here.report.post(None, "error", self.key, fencing_token=self.fencing_token, error=error)

    def outlast(self, outage: Exception) -> bool:
        return self.loop_state.outlast(self, self.observer, outage)

    @property
    def deadline(self) -> float | None:
        """When a timer ends its wait or its hold."""
        return None if self._timer is None else self._timer[0]

    # Losing a hold.

    def start_max_hold(self) -> None:
        """Count the primitive's `max_hold` from now, unless it is counting already."""
        here = self.loop_state
        if here.max_hold is None or self._timer is not None or self.error is not None:
            return
        clock = here.clock
        expiry = clock() + here.max_hold
        self._timer = here.deadlines.add(expiry, Request._expire, self)
        self.expired = partial(has_lapsed, clock, expiry, self.expired)

    @contextmanager
    def counting_max_hold(self) -> Iterator[None]:
        """Count `max_hold` for one stretch of a hold whose terms are `untimed`."""
        expired = self.expired
        self.start_max_hold()
        try:
            yield
        finally:
            if self.state is HELD and self._timer is not None and not self.lost:
                self.loop_state.deadlines.cancel(self._timer)
                self._timer, self.expired = None, expired

    def _expire(self) -> None:
        self.lose(MAX_HOLD_PASSED)
        if self.state is DONE:
            return
        here = self.loop_state
        if self._is_rolling_back():
            self._timer = here.deadlines.add(here.clock() + GRACE, Request._pass_on, self)
        else:
            self._pass_on()

    def watch_rollback(self, on_end: Callable[[], None]) -> asyncio.Task[Any] | None:
        """See `capabilities.watch_rollback`."""
        here, task = self.loop_state, self.owner
        if not isinstance(task, asyncio.Task) or here.is_gone:
            return None

        def watch() -> None:
            if self._is_rolling_back():
                here.watch([self], lambda work, error: on_end())
            else:
                on_end()

        here.loop.call_soon(watch)  # An `Interruption` may cancel the task only in the next turn.
        return task

    def _is_rolling_back(self) -> bool:
        block = self.block
        if block is None or not isinstance(task := block.owner, asyncio.Task):
            return False
        return task.cancelling() > block.cancelling and not task.done()

    def _pass_on(self) -> None:
        """Give up the key, while the work goes on."""
        self._timer = None
        if self.receipt is not _NOT_SENT:
            self.loop_state.keyspace.leave(self)
        elif self.observer is not None:
            self.observer.on_overdue(self)

    def loss(self, reason: str) -> HoldLost:
        error = self.loop_state.subject.error(HoldLost, self.key, f"the hold was lost, as {reason}")
        if isinstance(reason, MaxHoldPassed):
            error.max_hold = self.loop_state.max_hold
        return error

    def take_loss(self, error: Exception) -> None:
        if self.loop_state.is_gone or self.error is not None:
            return
        if self.state is GRANTED:
            self.refuse(error)
        elif self.started:
            self._record_loss(error)
            if self.observer is None:
                self.stop_work()
            else:
                self.observer.on_lost(self, error)

    def stop_work(self) -> None:
        """Do to the work of a lost hold what `on_lost` says. A hold with no block needs no release."""
        block = self.block
        if block is None:
            self.finish(self.error)
        elif self.terms.cancels_on_loss and isinstance(block.owner, asyncio.Task):
            self.loop_state.interruptions[self] = Interruption(block.owner, block.cancelling)

    def loss_behind(self, error: BaseException | None, interruption: Interruption | None) -> Exception | None:
        """End the interruption of a lost hold's block. Return the loss, if that is what caused `error`."""
        if interruption is None or not interruption.end(error) or self.error is None:
            return None
        # A copy, as tasks that the block spawned may keep this hold, and must not keep a traceback with it.
        return copy_of(self.error)

    def _record_loss(self, error: Exception) -> None:
        here, held = self.loop_state, None
        if self.state is HELD:
            held = here.clock() - self.granted_at
            self._leave_queue()
            here.other_work[self] = None
        self.error = error
        here.report.log.warn("lost holds", "%s", error)
        context = None if self._asked is None else self._asked[1]
        here.report.post(context, "lost", self.key, fencing_token=self.fencing_token, held=held, error=error)

    # Bookkeeping.

    def _new_queue(self) -> "LocalQueue[Request[Any]]":
        """Give a key that had only this request a queue, with this request in it."""
        queue: LocalQueue[Request[Any]] = LocalQueue()
        here = self.loop_state
        self._queue = here.queues[self.key] = queue
        if here.on_contention is not None:
            here.on_contention(here)
        if self.state is WAITING:
            queue.waiters[self] = None
            queue.queued += self.is_queued
        else:
            queue.holders[self] = None
            queue.waking += self.state is GRANTED
        return queue

    def _leave_queue(self) -> None:
        if (queue := self._queue) is not None:
            if self.state is WAITING:
                del queue.waiters[self]
                queue.queued -= self.is_queued
            else:
                del queue.holders[self]
                queue.waking -= self.state is GRANTED
            if queue.holders or queue.waiters:
                return
        del self.loop_state.queues[self.key]

    def _overflow(self, whole: Acquisition[K]) -> None:
        here, obstacle = self.loop_state, whole.obstacle()
        text, retry_after = f"max_waiters={here.max_waiters} is reached", obstacle and obstacle.retry_after()
        self.refuse(here.subject.error(QueueFull, self.key, text, retry_after=retry_after))

    def _note_giving_up(self, error: BaseException | None) -> None:
        here = self.loop_state
        if self._asked is None:
            return
        asked_at, context = self._asked
        if self.error is None or self.is_queued:
            waited = here.clock() - asked_at
            here.report.post(
                context, "abandoned", self.key, waited=waited, was_queued=self.is_queued, error=self.error
            )
        else:
            here.report.post(context, "rejected", self.key, error=error)


class _Unbound:
    """Stands for the `LoopState` of a request that has not entered, and so is on no loop yet."""

    __slots__ = ("states",)

    def __init__(self, states: "PerLoop[LoopState]") -> None:
        self.states = states


def request_maker(states: "PerLoop[LoopState]") -> Callable[[K, Terms], Request[K]]:
    """Return what makes a primitive's requests. An `__init__` would take twice as long."""
    unbound = cast(LoopState, _Unbound(states))

    def new_request(key: K, terms: Terms) -> Request[K]:
        request: Request[K] = Request()
        request.loop_state = unbound
        request.key = key
        request.terms = terms
        request.state = NEW
        request.fencing_token = request._history = 0
        request.error = request.receipt = request.observer = request.expired = None
        request._queue = request._holder = request._timer = request._asked = None
        return request

    return new_request


def enclosing_requests(*, own: bool) -> Iterator[Request[Any]]:
    """Yield the requests of the blocks around the running code: all, or those that only it can end."""
    owner = caller()
    blocks = (block for block in enclosing_blocks() if not own or block.owner is owner)
    return (block.hold for block in blocks if type(block.hold) is Request)


class Work(Protocol):
    """Anything that `wait_all` waits for."""

    def abort(self, error: Exception) -> bool:
        """Stop what may be stopped now that `aclose` is out of time. Return whether to wait for its end."""


class Settings(NamedTuple):
    """What a primitive was constructed with, beyond its limits."""

    subject: Subject
    max_waiters: int | None
    max_hold: float | None
    hooks: Hooks
    raises_on_deadlock: bool
    name_on_backend: str


class Table(dict[Hashable, T]):
    """A dict that a feature keeps for a primitive on a loop. Give a subclass to `LoopState.extension`."""

    def __init__(self, here: "LoopState") -> None:
        super().__init__()


class LoopState:
    """One primitive on one loop. It knows all unfinished work, so that it can be counted, awaited and ended.

    Attributes:
        states: The primitive's state on each loop.
        engine: The keyspace, if it is in memory and new requests are welcome.
        queues: The requests, by key. A key with only one maps straight to it.
        other_work: What has no place in a queue, such as jobs, and blocks that have lost their hold.
        watchers: For some of the work, who is told when it ends, and with what error.
        interruptions: The cancellations that lost holds have sent to their blocks.
        scope: Equal for primitives that share their keys.
        watch_wait: Has a wait searched for deadlock, and returns what to call when the wait is over.
        watch_rates: Has the log warned if a waiter's rates turn out to take very long.
        on_contention: Is told when a key gets a queue, or its only request has to wait.
    """

    def __init__(
        self,
        states: "PerLoop[LoopState]",
        settings: Settings,
        backend: Backend,
        loop: asyncio.AbstractEventLoop,
        watch_wait: Callable[[Acquisition[Any], Waiting], Callable[[], None]],
        watch_rates: Callable[[Request[Any]], None],
    ) -> None:
        self.states = states
        self.watch_wait = watch_wait
        self.watch_rates = watch_rates
        self.on_contention: Callable[[LoopState], None] | None = None
        self.subject = settings.subject
        self.max_waiters = settings.max_waiters
        self.max_hold = settings.max_hold
        self.raises_on_deadlock = settings.raises_on_deadlock
        self.loop = loop
        self.clock = clock_of(loop)
        self.deadlines = Deadlines(loop)
        self.report = Reporter(self.subject, settings.hooks, loop)
        self.events = self.report.events
        self.keyspace = backend.keyspace(settings.name_on_backend, self.report.reaped)
        self.engine = self.keyspace if type(self.keyspace) is Engine else None
        self.is_in_memory = self.engine is not None
        self.knows_limits = knows_limits(self.keyspace)
        self.scope = (id(backend), settings.name_on_backend)
        self.queues: dict[Hashable, LocalQueue[Request[Any]] | Request[Any]] = {}
        self.other_work: dict[Work, None] = {}
        self.watchers: dict[Work, dict[Watcher, None]] = {}
        self.interruptions: dict[Request[Any], Interruption] = {}
        self.closing = False
        self.aborted = False
        self._extensions: dict[object, object] = {}
        self._pid = os.getpid()

    @property
    def is_gone(self) -> bool:
        """Whether the loop can never run again in this process."""
        return self.loop.is_closed() or self._pid != os.getpid()

    @property
    def is_current(self) -> bool:
        """Whether this is the state of a loop that is running."""
        return self.loop.is_running() and not self.is_gone and not self.aborted

    def extension(self, kind: "Callable[[LoopState], T]") -> T:
        """Return the one `kind` of state that a feature keeps for this primitive and loop."""
        if kind not in self._extensions:
            self._extensions[kind] = kind(self)
        return cast(T, self._extensions[kind])

    def queue(self, key: Hashable) -> LocalQueue[Request[Any]]:
        """Return the holders and waiters of `key`."""
        found = self.queues.get(key)
        if found is None:
            return LocalQueue()
        return found if isinstance(found, LocalQueue) else found._new_queue()

    def holders(self, key: Hashable) -> list[tuple[Request[Any], OpenBlock | None]]:
        """Return the holders of `key` with their blocks. Unlike `queue`, it leaves a lone holder alone."""
        found = self.queues.get(key)
        if isinstance(found, LocalQueue):
            return [(holder, holder.block) for holder in found.holders]
        return [] if found is None or found.state is WAITING else [(found, found.block)]

    def all_work(self) -> list[Work]:
        work = list(self.other_work)
        for found in self.queues.values():
            work += [*found.waiters, *found.holders] if isinstance(found, LocalQueue) else [found]
        return work

    def watch(self, all_of: Iterable[Work], watcher: Watcher) -> None:
        for work in all_of:
            self.watchers.setdefault(work, {})[watcher] = None

    def unwatch(self, all_of: Iterable[Work], watcher: Watcher) -> None:
        for work in all_of:
            if (watchers := self.watchers.get(work)) is not None:
                watchers.pop(watcher, None)
                if not watchers:
                    del self.watchers[work]

    def announce(self, work: Work, error: BaseException | None) -> None:
        for watcher in self.watchers.pop(work, ()):
            watcher(work, error)

    def own_holds(self, key: Hashable) -> list[Request[Any]]:
        """Return the requests of the caller's own blocks on `key`, through any primitive of this scope."""
        if next(islice(enclosing_blocks(), NEAREST_BLOCKS, None), None) is None:
            return [
                r for r in enclosing_requests(own=True) if r.loop_state.scope == self.scope and r.key == key
            ]
        # This misses only the holds that are lost, or were taken through another primitive of the same name.
        owner = caller()
        return [r for r, block in self.holders(key) if block is not None and block.owner is owner]

    def needs_caller(self, key: Hashable, terms: Terms, waiter: Request[Any] | None = None) -> bool:
        """Say whether `terms` fit only after the caller leaves its blocks. A `waiter` also waits its turn."""
        if not terms.wait or terms.limits.slots is None:
            return False
        own = sum(request.terms.weight for request in self.own_holds(key) if not request.lost)
        if not own:
            return False
        room = terms.limits.slots - own
        ahead = () if waiter is None else self.queue(key).ahead_of(waiter)
        return terms.weight > room or any(w.terms.weight > room and w.terms.timeout is None for w in ahead)

    def check_open(self, key: Hashable) -> None:
        """Refuse a new request once `aclose` was called, unless it comes from work that is being drained."""
        if self.closing and (
            self.aborted or not any(r.loop_state is self for r in enclosing_requests(own=False))
        ):
            raise self.report.reject(Closed, key, "it is closed to new requests")

    def outlast(self, ticket: Ticket, observer: Observer | None, outage: Exception) -> bool:
        """Say whether a waiting ticket keeps its place, where an outage would have it refused."""
        if observer is None or not observer.is_patient:
            return False
        self.report.outlasting(outage)
        observer.on_outage(ticket, self.subject.relabel(outage, ticket.key))
        return True

    def check_rates(self, key: Hashable, limits: Limits) -> None:
        if any(type(rate) is Quota for rate in limits.rates.values()):
            self.knowing_limits(key, "a Quota")

    def knowing_limits(self, key: Hashable, feature: str) -> KnowsLimits:
        """Return the keyspace, or raise `TypeError` as it cannot serve `feature`."""
        with self.subject.labelling(key, TypeError):
            return knowing_limits(self.keyspace, feature)

    async def ask(self, key: Hashable, question: Awaitable[T]) -> T:
        """Await something of the backend's, with its errors labelled."""
        with self.subject.labelling(key, TypeError, ValueError):
            return await question

    async def refresh(self, key: Hashable, limits: Limits) -> None:
        """Have the key's waiters judged by `limits`, which are live."""
        await self.ask(key, self.knowing_limits(key, "refresh").refresh(key, limits))

    def close(self) -> None:
        self.engine = None
        self.closing = True

    def end(self) -> None:
        """End every request, now that another loop or backend takes over."""
        self.close()
        self.aborted = True
        if self.is_gone:
            return
        # The loop may yet run again, and its holders must not go on as though they had their keys.
        for work in self.all_work()[::-1]:
            work.abort(Closed(LOOP_ENDED))
        for request in [holder for key in list(self.queues) for holder in self.queue(key).holders]:
            request.lose(LOOP_ENDED)
            if request.receipt is not _NOT_SENT:
                self.keyspace.leave(request)
