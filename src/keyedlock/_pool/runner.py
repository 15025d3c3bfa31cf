"""Running a job's function: its retries, the limiter around each attempt, and the lock around them all."""

import asyncio
import contextlib
import functools
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Container, Coroutine, Hashable
from dataclasses import dataclass, field
from types import CoroutineType
from typing import Any

from keyedlock._api.checks import name_of_function
from keyedlock._api.errors import (
    AcquireTimeout,
    BackendUnavailable,
    Deadlock,
    ExecutionCancelled,
    HoldLost,
    NeverFits,
)
from keyedlock._api.events import logger
from keyedlock._api.hold import Hold
from keyedlock._api.retry import Attempts, Retries
from keyedlock._jobs.calls import retrying, warn_of_endless_retry
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.request import Acquisition, enclosing_requests
from keyedlock._layers.factory import fallback_of, levels_of
from keyedlock._layers.parts import untimed_levels
from keyedlock._pool.job import PoolJob
from keyedlock._pool.scheduler import Scheduler
from keyedlock._pool.throttle import Throttle, exceeded_max_hold
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import factory_of

_LOCK_RETRY_SECONDS = 1.0

Function = Callable[..., Awaitable[Any]]
_Work = Callable[[PoolJob, Function], Coroutine[Any, Any, Any]]


@dataclass(slots=True)
class _Progress:
    """How far a job's attempts have come. It outlives a hold that is lost between two of them."""

    attempts: Attempts
    retry_at: float = -math.inf


@dataclass(eq=False, slots=True)
class Runner:
    """How one pool runs its functions. A job that waits to retry, or for the lock, releases its worker.

    Attributes:
        awaits_release: Whether a job ends only when the backends have confirmed its releases.
    """

    scheduler: Scheduler
    retry: Retries | None
    throttle: Throttle | None
    lock: KeyedLock[Any] | None = None
    retry_log_level: int = logging.INFO
    awaits_release: bool = True
    _counts_max_hold: bool = field(init=False)
    _is_plain: bool = field(init=False)

    def __post_init__(self) -> None:
        of_lock = self.lock is not None and _may_have_max_hold(factory_of(self.lock))
        of_limiter = self.throttle is not None and _may_have_max_hold(self.throttle.factory)
        self._counts_max_hold = of_lock or of_limiter
        self._is_plain = self.retry is None and self.throttle is None and self.lock is None

    def run(self, job: PoolJob, fn: Function) -> Coroutine[Any, Any, Any]:
        """Return the coroutine that does the job."""
        if self._is_plain:
            return self._call(job, fn, None)
        return self._run(job, self._work, fn)

    def run_or_park(
        self, job: PoolJob, fn: Function, park: Callable[[Exception], Awaitable[object]]
    ) -> Coroutine[Any, Any, Any]:
        """As `run`, but if `may_park` allows, a failure goes to `park`, whose result is then the job's."""

        async def work(job: PoolJob, fn: Function) -> Any:
            try:
                return await self._work(job, fn)
            except Exception as error:
                if not self.may_park(job):
                    raise
                return await park(error)

        return self._run(job, work, fn)

    def may_park(self, job: PoolJob) -> bool:
        """Say whether the failure that `run` raised is one for a dead letter.

        Only the item's own is. A limiter that is closed, or a handler that is not async, would otherwise
        send every item there.
        """
        return job.is_to_blame and not (job.cancelled or self.scheduler.loop_is_ending)

    async def park(self, job: PoolJob, dead_letter: Function, item: Any, error: Exception, what: str) -> None:
        """Await `dead_letter(item, error)`, with the worker and the key of `job`. The log calls it `what`."""
        scheduler = self.scheduler
        await scheduler.reacquire_worker(job)
        job.is_waiting = False
        logger.warning(
            "%s: %s failed with %.500r, and goes to dead_letter.", scheduler.subject.label, what, error
        )
        if scheduler.events is not None:
            scheduler.events.failed("error", job.user_key, error)
        if not inspect.isawaitable(parking := dead_letter(item, error)):
            raise self._not_async(dead_letter, parking)
        await parking
        if job.cancelled:  # It may have swallowed the cancellation before it had parked the item.
            raise asyncio.CancelledError from None

    def keys_of_caller(self) -> list[Hashable]:
        """Return the keys that the current task has, as a job of this pool or as a holder of `lock`."""
        job = self.scheduler.current_job()
        keys = [] if job is None or job.key is None else [job.key]
        return keys if self.lock is None else [*keys, *factory_of(self.lock).keys_held_by_caller()]

    def check_can_wait_for(self, keys: Container[Hashable]) -> None:
        """Raise `Deadlock` if the current task has one of `keys`, so that jobs on it could never start."""
        for key in self.keys_of_caller():
            if key in keys:
                raise self.deadlock_error(key)

    def deadlock_error(self, key: Hashable) -> Deadlock:
        return self.scheduler.subject.error(
            Deadlock,
            key,
            "this task has the key, so it cannot wait for a job that needs it. "
            "Queue the job, and wait for it elsewhere",
        )

    def cancellation_error(self, job: PoolJob) -> ExecutionCancelled:
        """Return the error for a job that ended in a cancellation which its owner did not ask for."""
        return self.scheduler.subject.error(ExecutionCancelled, job.key, "the job was cancelled from within")

    def as_exception(self, job: PoolJob, error: BaseException) -> Exception:
        """Return `error` as an `Exception`, which `Failed` needs. A cancellation is wrapped in one."""
        if isinstance(error, Exception):
            return error
        failure = self.cancellation_error(job)
        failure.__cause__ = error
        return failure

    def log_error_after_cancel(self, job: PoolJob, error: BaseException | None) -> None:
        """Log the error of a cancelled job, since nobody is waiting for its result.

        One that was only waiting has done no work, so its error is a lock's or a limiter's and no news.
        """
        if isinstance(error, Exception) and not job.is_waiting:
            where = self.scheduler.subject.about(job.key)
            logger.error("%s: a job failed after it was cancelled.", where, exc_info=error)

    def _run(self, job: PoolJob, work: _Work, fn: Function) -> Coroutine[Any, Any, Any]:
        if self.awaits_release and (self.lock is not None or self.throttle is not None):
            return self._work_and_confirm(job, work, fn)
        return work(job, fn)

    def _work(self, job: PoolJob, fn: Function) -> Coroutine[Any, Any, Any]:
        if self.lock is not None and job.key is not None:
            return self._attempts_under_lock(self.lock, job, fn)
        return self._attempts(job, fn, None, _Progress(Attempts(self.retry)))

    async def _work_and_confirm(self, job: PoolJob, work: _Work, fn: Function) -> None:
        try:
            job.work_result = await work(job, fn), None
        except Exception as error:
            job.work_result = None, error
        for confirmation in job.confirmations:
            await confirmation

    async def _attempts_under_lock(self, lock: KeyedLock[Any], job: PoolJob, fn: Function) -> Any:
        """Try the lock without waiting. If it is taken, release the worker and wait for the lock.

        A hold that is lost while the job only waits has cut no work short, so it is taken again.
        """
        began, progress = False, _Progress(Attempts(self.retry))

        async def holding(hold: Acquisition[Any]) -> Any:
            nonlocal began
            await self.scheduler.reacquire_worker(job)
            if hold.lost:
                raise self._lost_before_start(job)
            began = True
            try:
                return await self._attempts(job, fn, hold, progress)
            finally:
                if hold.lost:  # That cut the attempts short.
                    job.is_to_blame = exceeded_max_hold(hold)

        factory, key = factory_of(lock), _lock_key(job.key)
        while True:
            may_wait = not job.has_worker
            hold = factory.request(
                key, untimed_levels(factory.terms(key, {} if may_wait else {"timeout": 0}))
            )
            try:
                await hold.acquire(is_patient=may_wait)
                return await job.call_and_release(hold, holding)
            except (AcquireTimeout, BackendUnavailable) as error:
                if began:
                    raise
                self.scheduler.release_worker(job)
                if may_wait:  # This backend cannot keep a request queued through an outage, so poll.
                    factory.states.get().report.outlasting(error)
                    await asyncio.sleep(_LOCK_RETRY_SECONDS)
            except HoldLost:
                if not job.is_waiting or not isinstance(hold.request.error, HoldLost):
                    raise
                began = False
                if (delay := progress.retry_at - self.scheduler.loop.time()) > 0:
                    self.scheduler.release_worker(job)
                    await asyncio.sleep(delay)
                await self.scheduler.reacquire_worker(job)

    async def _attempts(self, job: PoolJob, fn: Function, hold: Hold[Any] | None, progress: _Progress) -> Any:
        scheduler = self.scheduler
        call = functools.partial(self._call, job, fn, hold)
        failure: Exception | None = None

        def attempt() -> Awaitable[Any]:
            job.was_called = job.is_to_blame = False
            return call() if self.throttle is None else self.throttle.run(job, call)

        def may_retry(error: Exception) -> bool:
            nonlocal failure
            failure = error
            # The function may have turned our cancellation into an error of its own.
            return job.was_called and not (job.cancelled or scheduler.loop_is_ending or (hold and hold.lost))

        async def pause(error: Exception, delay: float) -> None:
            progress.retry_at, job.is_to_blame = scheduler.loop.time() + delay, False
            await self._wait_to_retry(job, progress.attempts, error, delay)
            if hold is not None and hold.lost:
                raise self._lost_before_start(job)

        try:
            return await retrying(progress.attempts, attempt, may_retry, pause)
        except Exception as error:
            if error is not failure:  # No attempt raised it, so a `Retry`'s own function did.
                job.is_to_blame = False
            elif isinstance(error, NeverFits):  # The limiter works, but not for this item.
                job.is_to_blame = True
            raise
        finally:
            failure = None  # Its traceback refers to this frame.

    async def _call(self, job: PoolJob, fn: Function, hold: Hold[Any] | None) -> Any:
        if job.blocker() is not None:
            await job.wait_until_unblocked()
        if hold is not None and hold.lost:
            raise self._lost_before_start(job)
        args, events = job.arguments(), self.scheduler.events
        job.is_waiting, job.failure_to_retry = False, None
        job.was_called = job.is_to_blame = True
        acquired_at = 0.0 if events is None else events.acquired(job)
        try:
            work = fn(*args)
            if type(work) is not CoroutineType and not inspect.isawaitable(work):
                job.was_called = job.is_to_blame = False  # Another attempt would do no better.
                raise self._not_async(fn, work)
            value = await (_within_max_hold(work) if self._counts_max_hold else work)
        except BaseException as error:
            if events is not None:
                events.released(job, acquired_at, error if isinstance(error, Exception) else None)
            if isinstance(error, asyncio.CancelledError) and job.task and not job.task.cancelling():
                raise self.cancellation_error(job) from error  # `fn` awaited something cancelled.
            raise
        if events is not None:
            events.released(job, acquired_at, None)
        return value

    async def _wait_to_retry(self, job: PoolJob, attempts: Attempts, error: Exception, delay: float) -> None:
        scheduler = self.scheduler
        where, attempt = scheduler.subject.about(job.key), sum(attempts.counts)
        job.is_waiting, job.failure_to_retry = True, error
        # Releases are confirmed in order, and a job that retries for ever must not gather them.
        job.confirmations = job.confirmations[-1:]
        if job.may_retry:
            if attempts.is_endless:
                warn_of_endless_retry(scheduler.log, where, attempts, error, delay)
            else:
                message = "%s: attempt %d failed with %.500r. Trying again in %.3g s."
                logger.log(self.retry_log_level, message, where, attempt, error, delay)
            if scheduler.events is not None:
                scheduler.events.failed("retry", job.user_key, error)
                scheduler.events.queued(job)
        else:
            message = "%s: attempt %d failed with %.500r. It is left for whoever takes over."
            logger.log(self.retry_log_level, message, where, attempt, error)
            scheduler.cancel([job])
        scheduler.release_worker(job)
        await asyncio.sleep(delay)
        await scheduler.reacquire_worker(job)

    def _not_async(self, fn: Function, returned: object) -> TypeError:
        label = self.scheduler.subject.label
        return TypeError(
            f"{label}: {name_of_function(fn)} must be async, but returned {type(returned).__name__}."
        )

    def _lost_before_start(self, job: PoolJob) -> HoldLost:
        return self.scheduler.subject.error(HoldLost, job.key, "the hold was lost before the job ran")


def _may_have_max_hold(factory: RequestFactory[Any] | None) -> bool:
    """Say whether any level has one, or the fallback of any."""
    return factory is not None and any(
        level.settings.max_hold is not None or _may_have_max_hold(fallback_of(level))
        for level in levels_of(factory)
    )


async def _within_max_hold(work: Awaitable[Any]) -> Any:
    """Count the `max_hold` of the job's holds for `work` alone, as the waits around it are not its fault."""
    with contextlib.ExitStack() as stack:
        for request in enclosing_requests(own=True):
            if request.loop_state.max_hold is not None:
                stack.enter_context(request.counting_max_hold())
        return await work


def _lock_key(key: Hashable) -> Hashable:
    # A lock refuses an empty key, which is an ordinary one in a pool.
    return (key,) if isinstance(key, str | bytes) and not key else key
