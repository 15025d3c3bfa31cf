"""One call of `run` or `submit`, across its attempts and with its `job_id`."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, ClassVar, TypeAlias

from keyedlock._api.errors import (
    BackendUnavailable,
    Duplicate,
    ExecutionCancelled,
)
from keyedlock._api.keys import check_key
from keyedlock._api.retry import Attempts, Retries, check_retry
from keyedlock._api.terms import JOB_ID_TERMS, Terms
from keyedlock._jobs.calls import call_holding, retrying, warn_of_endless_retry
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.request import Acquisition, Confirmation, LoopState, Observer, Table
from keyedlock._layers.parts import ChainTerms, follow_answers, outer_steps
from keyedlock._loop.cancellation import Interruption, is_being_cancelled

Function: TypeAlias = Callable[..., Awaitable[Any]]


def check_job(label: str, job_id: Hashable | None, retry: Retries | None) -> Retries | None:
    """Return `retry`, in the form to keep."""
    if job_id is not None:
        check_key(label, job_id, what="job_id")
    return None if retry is None else check_retry(f"{label}: retry", retry)


class JobIds(Table["Job"]):
    """One primitive's jobs on one loop, by key and `job_id`."""


class Job(Observer):
    """Counts as unfinished work, and keeps its id, even between attempts when it has no hold.

    Attributes:
        hold: That of the present attempt, or the last.
        refusal: Why no further attempt may start.
        is_patient: Whether it waits out an outage in its place. One with a `timeout` does not.
    """

    __slots__ = (
        "_backoff",
        "_factory",
        "_followed",
        "_has_result",
        "_is_calling",
        "_outer_states",
        "_own_error",
        "_reservation",
        "_task",
        "args",
        "fn",
        "hold",
        "is_patient",
        "job_id",
        "key",
        "loop_state",
        "refusal",
        "retry",
        "terms",
    )

    awaits_release: ClassVar[bool]
    may_be_patient: ClassVar[bool]
    is_patient: bool

    def __init__(
        self,
        factory: RequestFactory[Any],
        key: Hashable,
        terms: Terms,
        fn: Function,
        args: tuple[Any, ...],
        job_id: Hashable | None = None,
        retry: Retries | None = None,
    ) -> None:
        """Accept the job, or raise and leave nothing behind."""
        self._factory = factory
        self.loop_state = here = factory.states.get()
        self.key, self.terms, self.fn = key, terms, fn
        self.args, self.job_id, self.retry = args, job_id, retry
        self.is_patient = terms.timeout is None and self.may_be_patient
        self.hold: Acquisition[Any] | None = None
        self.refusal: Exception | None = None
        self._task: asyncio.Task[Any] | None = None
        self._has_result = self._is_calling = False
        self._own_error: BaseException | None = None  # The last error that the function raised by itself.
        self._backoff: asyncio.Event | None = None
        self._reservation: Reservation | None = None
        if here.closing:
            here.check_open(key)
        self._outer_states = outer_states = self._open_outer_states() if type(terms) is ChainTerms else ()
        if job_id is not None:
            self._take_id()
        self._followed = None if retry is None else follow_answers(factory.answers, key, terms)
        here.other_work[self] = None
        for there in outer_states:
            there.other_work[self] = None

    @property
    def has_fallback(self) -> bool:
        return isinstance(self.terms, ChainTerms) and self.terms.fallback is not None

    def reserve(self) -> None:
        self._reservation = Reservation(self)

    def close(self, error: BaseException | None = None) -> Confirmation:
        """End the job. Return the backend's confirmation that its id is free, if any."""
        here, confirmation = self.loop_state, None
        if here.other_work.pop(self, True):
            return None
        self.hold = self._own_error = self._followed = None
        if not (self._reservation or self._outer_states or here.watchers):
            return None
        if not here.loop.is_running() and here.is_gone:
            return None
        if self._reservation is not None:
            del here.extension(JobIds)[self.key, self.job_id]
            confirmation = self._reservation.cancel()
            self._reservation = None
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
        self.refuse(self.loop_state.subject.relabel(error, self.key))
        return False

    def cancel(self) -> None:
        """Do what `Limiter.cancel` promises."""
        raise NotImplementedError

    def _attempts(self) -> Awaitable[Any]:
        """Return what runs the function, in `_task`, until it succeeds or may not be tried again."""
        if self.retry is None:
            return self._attempt()
        attempts = Attempts(self.retry)
        return retrying(attempts, self._attempt, self._may_retry, partial(self._pause, attempts))

    async def _attempt(self) -> Any:
        task, hold = self._task, self.hold
        assert task is not None
        cancelling = task.cancelling()
        try:
            if hold is not None and not hold.request.started:
                hold.observer = None  # It was admitted before it had a task.
                hold.start(task)
            elif self.refusal is not None:
                raise self.refusal
            else:
                terms = self._factory.answers.updated(self.key, self.terms)
                self.hold = hold = self._factory.request(self.key, terms)
                await hold.acquire(is_accepted=True, is_patient=self.is_patient)
        except Exception as error:
            # An error that turns a retry away shows the failure that called for the retry.
            error.__context__ = error.__context__ or self._own_error
            raise
        self._is_calling = True
        try:
            result = await call_holding(hold, self.fn, self.args)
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

    async def _pause(self, attempts: Attempts, error: Exception, delay: float) -> None:
        here = self.loop_state
        self._backoff = backoff = asyncio.Event()
        if attempts.is_endless:
            warn_of_endless_retry(here.report.log, here.subject.about(self.key), attempts, error, delay)
        here.report.tell("retry", self.key, error)
        timer = here.loop.call_later(delay, backoff.set)
        try:
            await backoff.wait()
        finally:
            timer.cancel()

    def _open_outer_states(self) -> tuple[LoopState, ...]:
        """Return the states of the outer primitives, whose `aclose` waits for this job too."""
        steps = outer_steps(self.terms)
        for step in steps:
            step.factory.states.get().check_open(step.key)
        return tuple(step.factory.states.get() for step in steps)

    def _take_id(self) -> None:
        key, job_id, jobs = self.key, self.job_id, self.loop_state.extension(JobIds)
        if (key, job_id) not in jobs:
            self.reserve()
        if self._reservation is None or isinstance(self.refusal, Duplicate):
            raise self.loop_state.report.reject(Duplicate, key, _taken(job_id), job_id=job_id)
        jobs[key, job_id] = self


class InlineJob(Job):
    """A job that `run` carries out in its caller's task. Await `run` as soon as the job is made.

    `cancel` interrupts the task, and `run` turns that into `ExecutionCancelled`.
    """

    __slots__ = ("_cancelling", "_interruption")

    awaits_release = True
    may_be_patient = False

    async def run(self) -> Any:
        self._task = asyncio.current_task()
        self._cancelling = 0 if self._task is None else self._task.cancelling()
        self._interruption: Interruption | None = None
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
        text = f"job {self.job_id!r} was cancelled"
        return self.loop_state.subject.error(ExecutionCancelled, self.key, text)


def _taken(job_id: Hashable) -> str:
    return f"job {job_id!r} is already queued or running"


class Reservation:
    """A job's id, held as a one-slot ticket in the backend's keyspace for ids."""

    terms = JOB_ID_TERMS

    def __init__(self, job: Job) -> None:
        self.key: Any = (job.key, job.job_id)
        self.started = True
        self.fencing_token = 0
        self.granted_at = 0.0
        self.receipt: Any = None
        self._job: Job | None = job
        self._keyspace = job.loop_state.keyspace.job_ids()
        try:
            self._keyspace.enter(self)
        except Exception as error:
            raise job.loop_state.subject.relabel(error, job.key) from None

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
            job.refuse(job.loop_state.subject.relabel(error, job.key))
