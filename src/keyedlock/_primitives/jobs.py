"""One call of `run` or `submit`, across its attempts and with its `job_id`."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

from keyedlock._core.errors import Duplicate
from keyedlock._core.loops import PerLoop
from keyedlock._core.retry import Retry, delay_after
from keyedlock._core.terms import Limits, Terms
from keyedlock._primitives.actors import actor_of
from keyedlock._primitives.request import Request, new_request
from keyedlock._primitives.session import Session
from keyedlock._primitives.work import Work


class Call(NamedTuple):
    """What to run, and how."""

    key: Hashable
    terms: Terms
    fn: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    job_id: Hashable | None = None
    retry: Retry | None = None


class _Attempt(Request[Any]):
    """A job was let in when it opened, so `aclose` does not turn away its later attempts."""

    __slots__ = ()

    minds_closing = False


class Job(Work):
    """Counts as unfinished work, and keeps its id, even between attempts when it has no ticket."""

    __slots__ = (
        "_attempts",
        "_last_error",
        "_reservation",
        "_sessions",
        "call",
        "refusal",
        "session",
        "ticket",
    )

    def __init__(self, sessions: PerLoop[Session], call: Call) -> None:
        self._sessions = sessions
        self.session = sessions.get()
        self.call = call
        self.watchers = None
        self.ticket: Request[Any] | None = None
        self.refusal: Exception | None = None
        self._attempts = 0
        self._last_error: BaseException | None = None
        self._reservation: Reservation | None = None

    def open(self) -> None:
        session, key, job_id = self.session, self.call.key, self.call.job_id
        if session.closing:
            session.check_open(key, actor_of(asyncio.current_task()))
        if job_id is not None:
            if (key, job_id) not in session.jobs_by_id:
                self.reserve()
            if self._reservation is None or isinstance(self.refusal, Duplicate):
                raise session.reject(Duplicate, key, _taken(job_id), job_id=job_id)
            session.jobs_by_id[key, job_id] = self
        session.other_work[self] = None

    def reserve(self) -> None:
        self._reservation = Reservation(self)

    def close(self, result: Any = None, error: BaseException | None = None) -> Awaitable[None] | None:
        """End the job. Return the backend's confirmation that its id is free, if any."""
        session, confirmation = self.session, None
        if session.other_work.pop(self, True) or session.is_gone:
            return None
        if self._reservation is not None:
            del session.jobs_by_id[self.call.key, self.call.job_id]
            confirmation = self._reservation.cancel()
        self.ticket = self._reservation = None
        if self.watchers is not None:
            self.announce(result, error)
        return confirmation

    def next_ticket(self) -> Request[Any]:
        if self.refusal is not None:
            raise self.refusal
        self._attempts += 1
        self.ticket = new_request(self._sessions, self.call.key, self.call.terms, _Attempt)
        return self.ticket

    def retry_delay(self, error: BaseException) -> float | None:
        """Return the pause before the next attempt, now that the function has raised `error`."""
        delay = None if self.refusal is not None else delay_after(self.call.retry, self._attempts, error)
        self._last_error = None if delay is None else error
        if delay is not None:
            self.session.note("retry", self.call.key, error=error)
            self.session.deliver_events()
        return delay

    def explain(self, error: BaseException) -> None:
        """Have the error that turned a retry away show the failure that called for it."""
        if error.__context__ is None and error is not self._last_error:
            error.__context__ = self._last_error

    def refuse(self, error: Exception) -> None:
        """Let no further attempt start. One that is running goes on."""
        self.refusal = error
        if self.ticket is not None:
            self.ticket.refuse(error)

    def cancel(self) -> None:
        raise NotImplementedError


def _taken(job_id: Hashable) -> str:
    return f"job {job_id!r} is already queued or running"


class Reservation:
    """A job's id, held as a one-slot ticket in the backend's keyspace for ids."""

    terms = Terms(Limits(1, {}, None), wait=False)

    def __init__(self, job: Job) -> None:
        self.key: Any = (job.call.key, job.call.job_id)
        self.started = True
        self.fencing_token = 0
        self.granted_at = 0.0
        self.receipt: Any = None
        self._job: Job | None = job
        self._keyspace = job.session.keyspace.job_ids()
        try:
            self._keyspace.enter(self)
        except Exception as error:
            raise job.session.relabel(error, job.call.key) from None

    def cancel(self) -> Awaitable[None] | None:
        self._job = None
        return self._keyspace.leave(self)

    def grant(self, fencing_token: int, expired: Callable[[], bool] | None = None) -> None:
        """Do nothing: the job's own ticket is answered next."""

    def blocked(self) -> None:
        if job := self._job:
            self.cancel()
            job_id = job.call.job_id
            job.refuse(job.session.error(Duplicate, job.call.key, _taken(job_id), job_id=job_id))

    def lose(self, reason: str) -> None:
        # A job that rejoins the queue after an outage needs its id again.
        job, self._job = self._job, None
        if job is not None and job.session.is_current:
            job.reserve()

    def fail(self, error: Exception) -> None:
        if self._job is not None and not self._job.session.is_gone:
            self._job.refuse(self._job.session.relabel(error, self._job.call.key))
