"""One call of `run` or `submit`, across its attempts and with its `job_id`."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

from keyedlock._api.errors import BackendUnavailable, Duplicate
from keyedlock._api.keys import check_key
from keyedlock._api.retry import Retry, check_retry
from keyedlock._api.terms import Limits, Terms
from keyedlock._holds.compound.terms import outer_steps
from keyedlock._holds.gate import Gate
from keyedlock._holds.loop_state import LoopState
from keyedlock._holds.request import Request, new_request
from keyedlock._holds.work import Work
from keyedlock._jobs.calls import call_holding
from keyedlock._jobs.retrying import retrying
from keyedlock._jobs.workload import workload_of
from keyedlock._loop.cancellation import is_being_cancelled


@dataclass(slots=True)
class JobSpec:
    """What to run, and how."""

    key: Hashable
    terms: Terms
    fn: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    job_id: Hashable | None = None
    retry: Retry | None = None
    is_patient: bool = False  # It waits out an outage in its place.


def check_job(label: str, job_id: Hashable | None, retry: Retry | None) -> None:
    if job_id is not None:
        check_key(label, job_id, what="job_id")
    if retry is not None:
        check_retry(f"{label}: retry", retry)


class HoldingJob(Work):
    """Counts as unfinished work, and keeps its id, even between attempts when it has no request."""

    __slots__ = (
        "_backoff",
        "_gate",
        "_has_result",
        "_is_calling",
        "_outer_states",
        "_own_error",
        "_reservation",
        "_task",
        "loop_state",
        "refusal",
        "request",
        "spec",
    )

    awaits_release: ClassVar[bool]

    def __init__(self, gate: Gate[Any], spec: JobSpec) -> None:
        """Accept the job, or raise and leave nothing behind."""
        self._gate = gate
        self.loop_state = here = gate.states.get()
        self.spec = spec
        self.watchers = None
        self.request: Request[Any] | None = None
        self.refusal: Exception | None = None
        self._task: asyncio.Task[Any] | None = None
        self._has_result = self._is_calling = False
        self._own_error: BaseException | None = None  # The last error that the function raised by itself.
        self._backoff: asyncio.Event | None = None
        self._reservation: Reservation | None = None
        if here.closing:
            here.check_open(spec.key)
        self._outer_states = self._open_outer_states() if gate.outer_gates else ()
        if spec.job_id is not None:
            self._take_id()
        here.other_work[self] = None
        for there in self._outer_states:
            there.other_work[self] = None

    @property
    def has_fallback(self) -> bool:
        return self._gate.fallback is not None

    def reserve(self) -> None:
        self._reservation = Reservation(self)

    def close(self, result: Any = None, error: BaseException | None = None) -> Awaitable[None] | None:
        """End the job. Return the backend's confirmation that its id is free, if any."""
        here, confirmation = self.loop_state, None
        if here.other_work.pop(self, True) or (not here.loop.is_running() and here.is_gone):
            return None
        for there in self._outer_states:
            there.other_work.pop(self, None)
        if self._reservation is not None:
            del workload_of(here).jobs_by_id[self.spec.key, self.spec.job_id]
            confirmation = self._reservation.cancel()
        self.request = self._reservation = self._own_error = None
        if self.watchers is not None:
            self.announce(result, error)
        return confirmation

    def refuse(self, error: Exception) -> None:
        """Let no further attempt start. One that is running goes on."""
        self.refusal = error
        if self.request is not None:
            self.request.refuse(error)
        if self._backoff is not None:
            self._backoff.set()

    def cancel(self) -> None:
        """Do what `Limiter.cancel` promises."""
        raise NotImplementedError

    def _attempts(self) -> Awaitable[Any]:
        """Return what runs the function, in `_task`, until it succeeds or may not be tried again."""
        if self.spec.retry is None:
            return self._attempt()
        return retrying(self.spec.retry, self._attempt, self._may_retry, self._pause)

    async def _attempt(self) -> Any:
        spec, task, request = self.spec, self._task, self.request
        assert task is not None
        cancelling = task.cancelling()
        try:
            if request is not None and not request.started:
                request.start(task)  # It was admitted before it had a task.
            elif self.refusal is not None:
                raise self.refusal
            else:
                request = self._new_request()
                await request.__aenter__()
        except Exception as error:
            # An error that turns a retry away shows the failure that called for the retry.
            error.__context__ = error.__context__ or self._own_error
            raise
        self._is_calling = True
        try:
            result = await call_holding(request, spec.fn, spec.args)
        except BaseException as error:
            self._is_calling = False
            self._own_error = None if is_being_cancelled(task, cancelling, error) else error
            loss, confirmation = request.exit(error)
            if confirmation is not None and self.awaits_release and isinstance(error, Exception):
                await confirmation
            if loss is not None:
                raise loss from error
            raise
        self._note_result()
        _, confirmation = request.exit(None)
        if confirmation is not None and self.awaits_release:
            await confirmation
        return result

    def _new_request(self) -> Request[Any]:
        gate, spec = self._gate, self.spec
        self.request = request = new_request(gate.job_request_type, gate.states, spec.key, spec.terms)
        request.is_accepted, request.is_patient = True, spec.is_patient
        return request

    def _note_result(self) -> None:
        self._has_result = True

    def _may_retry(self, error: Exception) -> bool:
        return error is self._own_error and self.refusal is None

    async def _pause(self, attempt: int, error: Exception, delay: float) -> bool:
        self._backoff = backoff = asyncio.Event()
        self.loop_state.tell("retry", self.spec.key, error)
        timer = self.loop_state.loop.call_later(delay, backoff.set)
        try:
            await backoff.wait()
        finally:
            timer.cancel()
        return True

    def _open_outer_states(self) -> tuple[LoopState, ...]:
        """Return the states of the outer primitives, whose `aclose` waits for this job too."""
        steps = list(outer_steps(self.spec.terms))
        for step in steps:
            step.states.get().check_open(step.key)
        return tuple(step.states.get() for step in steps)

    def _take_id(self) -> None:
        key, job_id, jobs = self.spec.key, self.spec.job_id, workload_of(self.loop_state).jobs_by_id
        if (key, job_id) not in jobs:
            self.reserve()
        if self._reservation is None or isinstance(self.refusal, Duplicate):
            raise self.loop_state.reject(Duplicate, key, _taken(job_id), job_id=job_id)
        jobs[key, job_id] = self


def _taken(job_id: Hashable) -> str:
    return f"job {job_id!r} is already queued or running"


class Reservation:
    """A job's id, held as a one-slot ticket in the backend's keyspace for ids."""

    terms = Terms(Limits(1, {}, None), wait=False)

    def __init__(self, job: HoldingJob) -> None:
        self.key: Any = (job.spec.key, job.spec.job_id)
        self.started = True
        self.fencing_token = 0
        self.granted_at = 0.0
        self.receipt: Any = None
        self._job: HoldingJob | None = job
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
        return self._job is not None and self._job.spec.is_patient and not self._job.has_fallback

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
