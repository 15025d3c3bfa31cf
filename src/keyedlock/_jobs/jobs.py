"""One call of `run` or `submit`, across its attempts and with its `job_id`."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Hashable
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, ClassVar

from keyedlock._api.errors import (
    BackendUnavailable,
    Closed,
    Deadlock,
    Duplicate,
    ExecutionCancelled,
    QueueFull,
)
from keyedlock._api.events import logger
from keyedlock._api.keys import check_key
from keyedlock._api.retry import Retry, check_retry
from keyedlock._api.terms import Limits, Terms
from keyedlock._jobs.calls import call_holding, retrying
from keyedlock._jobs.futures import WorkFuture, log_dropped
from keyedlock._kernel.awaits import Awaited
from keyedlock._kernel.blocks import is_in_block, still_deadlocked
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.request import HELD, WAITING, Acquisition, Confirmation, LoopState, Observer
from keyedlock._layers.parts import ChainTerms, outer_steps
from keyedlock._loop.cancellation import Interruption, ShutdownSentinel, is_being_cancelled, is_cancelling


@dataclass(slots=True)
class JobSpec:
    """What to run, and how."""

    key: Hashable
    terms: Terms
    fn: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    job_id: Hashable | None = None
    retry: Retry | None = None


def check_job(label: str, job_id: Hashable | None, retry: Retry | None) -> None:
    if job_id is not None:
        check_key(label, job_id, what="job_id")
    if retry is not None:
        check_retry(f"{label}: retry", retry)


class Jobs:
    """One primitive's jobs on one loop. Finds them by id, and cancels and reports those left at its end."""

    def __init__(self, here: LoopState) -> None:
        self.by_id: dict[tuple[Hashable, Hashable], Job] = {}
        self._queued: dict[Submission, None] = {}
        self._sentinel = ShutdownSentinel(here.loop, "keyedlock backlog", self._cancel_queued)
        self._label = here.subject.label
        self._all_work = here.other_work

    def add_queued(self, job: "Submission") -> None:
        self._queued[job] = None
        self._sentinel.start()

    def remove_queued(self, job: "Submission") -> bool:
        """Forget that the work was queued. Return whether it may start."""
        may_start = not self._sentinel.loop_is_ending
        if not may_start and job.is_owed:
            self.report_losses()
        del self._queued[job]
        if not self._queued:
            self._sentinel.stop()
        return may_start

    def report_losses(self) -> None:
        """Log one line for all the jobs that the loop's end has cancelled, though they end one by one."""
        dropped = self._queued if self._sentinel.loop_is_ending else ()
        lost = [
            job
            for job in self._all_work
            if isinstance(job, Submission) and job.loop_state.other_work is self._all_work
            if job.is_owed and (job.is_cancelling or job in dropped)
        ]
        for job in lost:
            job.is_reported = True
        started = [job.failure_to_retry for job in lost if job.has_started]
        log_dropped(self._label, len(lost) - len(started), started)

    def _cancel_queued(self) -> None:
        self.report_losses()
        # Last first, so that withdrawing one does not admit the one behind it.
        for job in list(self._queued)[::-1]:
            job.future.cancel()


class Job(Observer):
    """Counts as unfinished work, and keeps its id, even between attempts when it has no hold.

    Attributes:
        hold: That of the present attempt, or the last.
        refusal: Why no further attempt may start.
        is_patient: Whether it waits out an outage in its place.
    """

    __slots__ = (
        "_backoff",
        "_factory",
        "_has_result",
        "_is_calling",
        "_outer_states",
        "_own_error",
        "_reservation",
        "_task",
        "hold",
        "is_patient",
        "loop_state",
        "refusal",
        "spec",
    )

    awaits_release: ClassVar[bool]
    is_patient: bool

    def __init__(self, factory: RequestFactory[Any], spec: JobSpec, is_patient: bool) -> None:
        """Accept the job, or raise and leave nothing behind."""
        self._factory = factory
        self.loop_state = here = factory.states.get()
        self.spec = spec
        self.is_patient = is_patient
        self.hold: Acquisition[Any] | None = None
        self.refusal: Exception | None = None
        self._task: asyncio.Task[Any] | None = None
        self._has_result = self._is_calling = False
        self._own_error: BaseException | None = None  # The last error that the function raised by itself.
        self._backoff: asyncio.Event | None = None
        self._reservation: Reservation | None = None
        if here.closing:
            here.check_open(spec.key)
        self._outer_states = self._open_outer_states() if type(spec.terms) is ChainTerms else ()
        if spec.job_id is not None:
            self._take_id()
        here.other_work[self] = None
        for there in self._outer_states:
            there.other_work[self] = None

    @property
    def has_fallback(self) -> bool:
        return isinstance(self.spec.terms, ChainTerms) and self.spec.terms.fallback is not None

    def reserve(self) -> None:
        self._reservation = Reservation(self)

    def close(self, error: BaseException | None = None) -> Confirmation:
        """End the job. Return the backend's confirmation that its id is free, if any."""
        here, confirmation = self.loop_state, None
        if here.other_work.pop(self, True) or (not here.loop.is_running() and here.is_gone):
            return None
        if self._reservation is not None:
            del here.extension(Jobs).by_id[self.spec.key, self.spec.job_id]
            confirmation = self._reservation.cancel()
        self.hold = self._reservation = self._own_error = None
        for there in self._outer_states:
            del there.other_work[self]
            there.announce(self, error)
        if here.watchers:
            here.announce(self, error)
        return confirmation

    def refuse(self, error: Exception) -> None:
        """Let no further attempt start. One that is running goes on."""
        self.refusal = error
        if self.hold is not None:
            self.hold.request.refuse(error)
        if self._backoff is not None:
            self._backoff.set()

    def abort(self, error: Exception) -> bool:
        self.refuse(self.loop_state.subject.relabel(error, self.spec.key))
        return False

    def cancel(self) -> None:
        """Do what `Limiter.cancel` promises."""
        raise NotImplementedError

    def _attempts(self) -> Awaitable[Any]:
        """Return what runs the function, in `_task`, until it succeeds or may not be tried again."""
        if self.spec.retry is None:
            return self._attempt()
        return retrying(self.spec.retry, self._attempt, self._may_retry, self._pause)

    async def _attempt(self) -> Any:
        spec, task, hold = self.spec, self._task, self.hold
        assert task is not None
        cancelling = task.cancelling()
        try:
            if hold is not None and not hold.request.started:
                hold.observer = None  # It was admitted before it had a task.
                hold.start(task)
            elif self.refusal is not None:
                raise self.refusal
            else:
                self.hold = hold = self._factory.request(spec.key, spec.terms)
                await hold.acquire(is_accepted=True, is_patient=self.is_patient)
        except Exception as error:
            # An error that turns a retry away shows the failure that called for the retry.
            error.__context__ = error.__context__ or self._own_error
            raise
        self._is_calling = True
        try:
            result = await call_holding(hold, spec.fn, spec.args)
        except BaseException as error:
            self._is_calling = False
            self._own_error = None if is_being_cancelled(task, cancelling, error) else error
            loss, confirmation = hold.exit(error)
            if confirmation is not None and self.awaits_release and isinstance(error, Exception):
                await confirmation
            if loss is not None:
                raise loss from error
            raise
        self._note_result()
        _, confirmation = hold.exit(None)
        if confirmation is not None and self.awaits_release:
            await confirmation
        return result

    def _note_result(self) -> None:
        self._has_result = True

    def _may_retry(self, error: Exception) -> bool:
        return error is self._own_error and self.refusal is None

    async def _pause(self, attempt: int, error: Exception, delay: float) -> bool:
        self._backoff = backoff = asyncio.Event()
        self.loop_state.report.tell("retry", self.spec.key, error)
        timer = self.loop_state.loop.call_later(delay, backoff.set)
        try:
            await backoff.wait()
        finally:
            timer.cancel()
        return True

    def _open_outer_states(self) -> tuple[LoopState, ...]:
        """Return the states of the outer primitives, whose `aclose` waits for this job too."""
        steps = outer_steps(self.spec.terms)
        for step in steps:
            step.factory.states.get().check_open(step.key)
        return tuple(step.factory.states.get() for step in steps)

    def _take_id(self) -> None:
        key, job_id, jobs = self.spec.key, self.spec.job_id, self.loop_state.extension(Jobs).by_id
        if (key, job_id) not in jobs:
            self.reserve()
        if self._reservation is None or isinstance(self.refusal, Duplicate):
            raise self.loop_state.report.reject(Duplicate, key, _taken(job_id), job_id=job_id)
        jobs[key, job_id] = self


class InlineJob(Job):
    """A job that `run` carries out in its caller's task. Make it in that task, and await `run` at once.

    `cancel` interrupts the task, and `run` turns that into `ExecutionCancelled`.
    """

    __slots__ = ("_cancelling", "_interruption")

    awaits_release = True

    def __init__(self, factory: RequestFactory[Any], spec: JobSpec) -> None:
        super().__init__(factory, spec, False)
        self._task = asyncio.current_task()
        self._cancelling = 0 if self._task is None else self._task.cancelling()
        self._interruption: Interruption | None = None

    async def run(self) -> Any:
        try:
            result = await self._attempts()
        except BaseException as error:
            was_cancelled = self._interruption is not None and self._interruption.end(error)
            # A request that was turned away must not outstay its timeout.
            has_run = self.hold is not None and self.hold.fencing_token > 0
            confirmation = self.close()
            if confirmation is not None and has_run and isinstance(error, Exception):
                await confirmation
            if was_cancelled:
                raise self._cancelled() from error
            raise
        if (confirmation := self.close()) is not None:
            await confirmation
        return result

    def cancel(self) -> None:
        # Finished work keeps its result, even while its release is being confirmed.
        if self._task is not None and self._interruption is None and not self._has_result:
            self._interruption = Interruption(self._task, self._cancelling)
            self.refuse(self._cancelled())

    def _note_result(self) -> None:
        super()._note_result()
        if self._interruption is not None:
            self._interruption.end(None)

    def _cancelled(self) -> ExecutionCancelled:
        text = f"job {self.spec.job_id!r} was cancelled"
        return self.loop_state.subject.error(ExecutionCancelled, self.spec.key, text)


class Submission(Job):
    """A job with a task of its own, which it starts only once its first hold is granted."""

    __slots__ = ("_context", "_forget_wait", "_is_in_backlog", "_is_spawning", "future", "is_reported")

    awaits_release = False

    def __init__(self, factory: RequestFactory[Any], spec: JobSpec, is_patient: bool) -> None:
        """Take a place in the queue, or raise and leave nothing behind."""
        Job.__init__(self, factory, spec, is_patient)
        here = self.loop_state
        self._context = copy_context()
        self._is_spawning = self._is_in_backlog = self.is_reported = False
        self.future: WorkFuture[Any] = WorkFuture(loop=here.loop)
        self.future.work = self
        try:
            if self.refusal is not None:
                raise self.refusal
            self.hold = hold = factory.request(spec.key, spec.terms)
            hold.enter(here, self, True)
            if self._task is not None:
                return
            if hold.request.state is WAITING:
                self._is_in_backlog = True
                here.extension(Jobs).add_queued(self)
                self._forget_wait = here.watch_wait(hold, self.future) if is_in_block() else None
            elif isinstance(hold.request.error, QueueFull):
                self.future.result()  # Raises it at the call, where a producer can slow down.
        except BaseException:
            self.close()
            raise
        finally:
            if here.events is not None:
                here.events.deliver()

    @property
    def is_waiting(self) -> bool:
        return self.hold is not None and self.hold.request.state is WAITING

    @property
    def is_owed(self) -> bool:
        """Whether its loss would be news: neither its owner nor `aclose` ended it, and no log has told."""
        return not (self.future.done() or self.is_reported or isinstance(self.refusal, Closed))

    @property
    def is_cancelling(self) -> bool:
        return is_cancelling(self._task)

    @property
    def has_started(self) -> bool:
        return self._own_error is not None or (self.hold is not None and self.hold.request.started)

    @property
    def failure_to_retry(self) -> BaseException | None:
        return None if self._is_calling else self._own_error

    def check_awaitable(self) -> None:
        if self._needs_caller():
            text = "this task awaits work that cannot end until the task releases the key"
            raise self.loop_state.subject.error(Deadlock, self.spec.key, text)

    def cancel(self) -> None:
        if not self._has_result:
            self.future.cancel()

    def abort(self, error: Exception) -> bool:
        super().abort(error)
        if self._task is not None and self._is_running():
            self._task.cancel()
        return self._task is not None

    # The future's side: see `FutureWork`.

    def withdraw(self) -> None:
        hold = self.hold
        if self._task is not None:
            self._task.cancel()
        # A function that is running keeps its key, and its id, until it has ended.
        if hold is not None and not self._is_running():
            hold.finish(asyncio.CancelledError())
            self._end(error=asyncio.CancelledError())

    def before_wait(self) -> Awaitable[None] | None:
        return self._raise_if_deadlocked() if self._needs_caller() else None

    def depends_on(self) -> Collection[Awaited]:
        return () if self._task is None else (self._task,)

    # The first hold's side: see `Observer`.

    @property
    def caller(self) -> asyncio.Future[Any]:
        return self.future

    def on_granted(self, source: object) -> None:
        self._is_spawning = True
        self._task = self._context.run(self.loop_state.loop.create_task, self._work())
        self._is_spawning = False
        # A task that is cancelled before its first step runs no `except`.
        self._task.add_done_callback(self._on_task_done, context=self._context)

    def on_end(self, source: object, error: BaseException | None) -> None:
        if self._task is None:
            self._end(error=error)

    async def _work(self) -> None:
        if self._is_spawning:
            # An eager task factory would run the user's code inside someone's release.
            await asyncio.sleep(0)
        if self._is_in_backlog and not self._leave_backlog():
            raise asyncio.CancelledError
        task = self._task
        assert task is not None
        try:
            result = await self._attempts()
        except Exception as error:
            self._end(error=error)
        else:
            self._end(result)
        task.remove_done_callback(self._on_task_done)  # It would cost a fifth of the whole job.

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        here = self.loop_state
        try:
            error = task.exception()
        except asyncio.CancelledError as cancellation:
            error = asyncio.CancelledError()  # The caught one refers to this frame, which would be a cycle.
            if self.is_owed and self.is_cancelling:
                here.extension(Jobs).report_losses()
            elif self.is_owed:  # The function awaited something that was cancelled.
                error = here.subject.error(
                    ExecutionCancelled, self.spec.key, "the job was cancelled from within"
                )
                error.__cause__ = cancellation
        if self.hold is not None:
            self.hold.exit(error)
        self._end(error=error)

    def _may_retry(self, error: Exception) -> bool:
        return super()._may_retry(error) and not self.future.done()

    def _is_running(self) -> bool:
        """Say whether the function is starting or running. It may have released its hold early."""
        return self._is_calling or (self.hold is not None and self.hold.request.state is HELD)

    def _needs_caller(self) -> bool:
        """Say whether the running task would wait for this work for ever."""
        if self._task is not None and self._task is asyncio.current_task():
            return True
        return (
            self.hold is not None and self.is_waiting and bool(self.hold.caller_in_the_way(self.loop_state))
        )

    async def _raise_if_deadlocked(self) -> None:
        if await still_deadlocked(self._needs_caller):
            self.check_awaitable()

    def _leave_backlog(self) -> bool:
        self._is_in_backlog = False
        if self._forget_wait is not None:
            self._forget_wait()
            self._forget_wait = None
        return self.loop_state.extension(Jobs).remove_queued(self)

    def _end(self, result: Any = None, error: BaseException | None = None) -> None:
        future = self.future
        future.work = None
        if self._is_in_backlog:
            self._leave_backlog()
        if error is None:
            if not future.done():
                future.set_result(result)
        elif isinstance(error, asyncio.CancelledError):
            future.cancel()
        elif not future.done():
            here = self.loop_state
            future.fail(error, here.subject.about(self.spec.key), here.report.log)
        elif error is not self.refusal:
            about = self.loop_state.subject.about(self.spec.key)
            logger.error("%s: work failed after it was cancelled.", about, exc_info=error)
        self.close(error)


def submit(factory: RequestFactory[Any], spec: JobSpec) -> asyncio.Future[Any]:
    """Queue a job. With no `timeout` it is patient, as nobody is there to ask again after an outage."""
    return Submission(factory, spec, spec.terms.timeout is None).future


def _taken(job_id: Hashable) -> str:
    return f"job {job_id!r} is already queued or running"


class Reservation:
    """A job's id, held as a one-slot ticket in the backend's keyspace for ids."""

    terms = Terms(Limits(1, {}, None), wait=False)

    def __init__(self, job: Job) -> None:
        self.key: Any = (job.spec.key, job.spec.job_id)
        self.started = True
        self.fencing_token = 0
        self.granted_at = 0.0
        self.receipt: Any = None
        self._job: Job | None = job
        self._keyspace = job.loop_state.keyspace.job_ids()
        try:
            self._keyspace.enter(self)
        except Exception as error:
            raise job.loop_state.subject.relabel(error, job.spec.key) from None

    def cancel(self) -> Awaitable[None] | None:
        self._job = None
        return self._keyspace.leave(self)

    def grant(self, fencing_token: int, expired: Callable[[], bool] | None = None) -> None:
        """Do nothing: the job's own request is answered next."""

    def blocked(self) -> None:
        if job := self._job:
            self.cancel()
            key, job_id = self.key
            job.refuse(job.loop_state.subject.error(Duplicate, key, _taken(job_id), job_id=job_id))

    def outlast(self, error: Exception) -> bool:
        # A job at a fallback needs its id on the backend when it goes back there.
        return self._job is not None and (self._job.is_patient or self._job.has_fallback)

    def lose(self, reason: str) -> None:
        # A job that rejoins the queue after an outage needs its id again.
        job, self._job = self._job, None
        if job is not None and job.loop_state.is_current:
            job.reserve()

    def fail(self, error: Exception) -> None:
        job = self._job
        if job is None or job.loop_state.is_gone:
            return
        # Under a fallback, the id is unique in this process only.
        if not (job.has_fallback and isinstance(error, BackendUnavailable)):
            job.refuse(job.loop_state.subject.relabel(error, job.spec.key))
