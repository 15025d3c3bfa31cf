"""Passing each call through a limiter, the oldest job first.

A limiter serves its queue in order of arrival, and each of the pool's keys has one job at a time to put
there. With a thousand keys, each would get one grant in a thousand, even a key with a third of all the jobs.
So jobs wait here, ordered by age, and only a few requests at a time are in flight to the limiter.
"""

import asyncio
import heapq
import math
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from keyedlock._api import checks
from keyedlock._api.capabilities import round_trip_of
from keyedlock._api.errors import BackendUnavailable, HoldLost, QueueFull, describe
from keyedlock._api.keys import check_key
from keyedlock._kernel.request import Acquisition
from keyedlock._layers.parts import outer_steps, untimed_levels
from keyedlock._loop.cancellation import is_being_cancelled
from keyedlock._pool.job import PoolJob
from keyedlock._pool.scheduler import Scheduler
from keyedlock._primitives.limiter import Limiter
from keyedlock._primitives.primitive import factory_of
from keyedlock._primitives.semaphore import Semaphore

AnyLimiter: TypeAlias = Semaphore[Any] | Limiter[Any]

_TIMER_SLACK_SECONDS = 0.002
_BACKOFF_SECONDS = 1.0


def check_limiter(label: str, limiter: object, limiter_key: object) -> None:
    if limiter is not None and not isinstance(limiter, Semaphore | Limiter):
        raise TypeError(f"{label}: limiter must be a Semaphore or a Limiter, not {type(limiter).__name__}.")
    if limiter_key is not None:
        checks.plain_function(f"{label}: limiter_key", limiter_key)
        if limiter is None:
            raise ValueError(f"{label}: limiter_key has no use without a limiter.")


@dataclass(eq=False, slots=True)
class _InFlightLimit:
    """An adaptive limit on the requests that are in flight for one key of the limiter.

    The limit grows while more requests add no latency, which keeps a distant backend busy. It shrinks when
    latency rises, since the requests are then only queueing behind each other.

    Attributes:
        waiting: A heap of the jobs that wait for a permit to make a request, the oldest first.
        count: How many jobs have a permit.
        limit: How many may have one.
        base_latency: The latency of a request that has no others ahead of it.
    """

    waiting: list[tuple[int, int, asyncio.Future[None]]] = field(default_factory=list)
    count: int = 0
    limit: int = 1
    base_latency: float = 0.0

    def adapt(self, latency: float, concurrent: int, round_trip: float, maximum: int) -> None:
        """Adjust the limit after a grant. `concurrent` is what `count` was when its request was made."""
        self.base_latency = latency if concurrent == 1 else min(self.base_latency, latency)
        # A backend sends one batch at a time, so a request waits for the previous round trip and its own.
        network_latency = 2 * round_trip
        expected_latency = 1.5 * self.base_latency + network_latency + _TIMER_SLACK_SECONDS
        # The samples are stale, so never move the limit past this estimate of the best one, or it oscillates.
        estimate = concurrent * expected_latency / latency if latency else math.inf
        if latency > expected_latency:
            if self.limit > max(1, estimate):
                self.limit -= 1
        elif self.waiting and self.limit < estimate:
            self.limit = min(maximum, self.limit + (3 if latency < network_latency else 1))


class Throttle:
    """One pool's use of a limiter. A job that waits, here or in the limiter, releases its worker.

    Args:
        key_of: Gives a job's key of the limiter.
        retries_limiter_errors: Whether to make a new request, rather than fail the job, if the limiter's
            queue is full or a lost hold interrupts the call. A call that runs for longer than `max_hold` is
            not repeated that way: it counts as a failed attempt. An outage is waited out in either case.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        limiter: AnyLimiter,
        key_of: Callable[[Any], Hashable],
        *,
        retries_limiter_errors: bool,
    ) -> None:
        self._scheduler = scheduler
        self.factory = factory_of(limiter)
        self._key_of = key_of
        self._retries_limiter_errors = retries_limiter_errors
        self._log = scheduler.log
        self._in_flight: dict[Hashable, _InFlightLimit] = {}

    async def run(self, job: PoolJob, call: Callable[[], Awaitable[Any]]) -> Any:
        """Return `await call()`, run under the limiter and with a worker."""
        scheduler, loop = self._scheduler, self._scheduler.loop
        key = self._key_of(job)
        check_key(f"{scheduler.subject.label}: limiter_key", key)
        has_permit, is_interrupted = True, False

        async def admitted(hold: Acquisition[Any]) -> Any:
            nonlocal has_permit, is_interrupted
            worker_release.cancel()
            await scheduler.reacquire_worker(job)
            if hold.lost or job.blocker() is not None:
                raise HoldLost  # The loop below makes a new request.
            has_permit = False
            in_flight.adapt(loop.time() - requested_at, concurrent, _round_trip(hold), scheduler.concurrency)
            self._release_permit(key, in_flight)
            try:
                return await call()
            except BaseException as error:
                # The error's type does not show whether the limiter interrupted the call: the call may raise
                # something else as it is cancelled, or raise `HoldLost` for another hold of its own.
                if hold.lost and is_being_cancelled(job.task, 0, error):
                    job.is_to_blame = exceeded_max_hold(hold)
                    is_interrupted = not (self._retries_limiter_errors and job.is_to_blame)
                raise

        in_flight = await self._acquire_permit(job, key)
        try:
            while True:
                # Get a worker before the request. Otherwise the grant could sit unused while none is free.
                await scheduler.reacquire_worker(job)
                await job.wait_until_unblocked()
                requested_at, concurrent = loop.time(), in_flight.count
                # Release that worker on the next loop turn, unless the request is granted before then.
                worker_release = loop.call_soon(scheduler.release_worker, job)
                try:
                    hold = self.factory.request(key, untimed_levels(self.factory.terms(key, {})))
                    await hold.__aenter__()
                    return await job.call_and_release(hold, admitted)
                except Exception as error:
                    if is_interrupted:
                        job.was_called = False  # The error is the limiter's, so it is not for `retry`.
                        if not self._retries_limiter_errors or job.cancelled or scheduler.loop_is_ending:
                            raise
                        await self._requeue(job, key, error)
                        in_flight = await self._acquire_permit(job, key)
                        has_permit, is_interrupted = True, False
                    elif not has_permit or not isinstance(error, HoldLost | BackendUnavailable | QueueFull):
                        raise
                    elif not isinstance(error, HoldLost):
                        await self._back_off(job, key, error)
                finally:
                    worker_release.cancel()
        finally:
            if has_permit:
                self._release_permit(key, in_flight)

    async def _acquire_permit(self, job: PoolJob, key: Hashable) -> _InFlightLimit:
        in_flight = self._in_flight.get(key)
        if in_flight is None:
            in_flight = self._in_flight[key] = _InFlightLimit()
        if in_flight.count < in_flight.limit:
            in_flight.count += 1
            return in_flight
        waiter = self._scheduler.loop.create_future()
        heapq.heappush(in_flight.waiting, (job.rank, job.number, waiter))
        self._scheduler.release_worker(job)
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled():
                self._release_permit(key, in_flight)
            raise
        return in_flight

    def _release_permit(self, key: Hashable, in_flight: _InFlightLimit) -> None:
        in_flight.count -= 1
        while in_flight.waiting and in_flight.count < in_flight.limit:
            waiter = heapq.heappop(in_flight.waiting)[2]
            if not waiter.cancelled():
                in_flight.count += 1
                waiter.set_result(None)
        if not in_flight.count:
            del self._in_flight[key]

    async def _requeue(self, job: PoolJob, key: Hashable, error: Exception) -> None:
        """Put a job back to waiting, after a lost hold interrupted its call. It keeps its key."""
        scheduler = self._scheduler
        where = describe(f"{scheduler.subject.label}: limiter", key)
        message = "%s: a lost hold interrupted a call with %.500r. It will be made again."
        self._log.warn("calls that the limiter interrupted", message, where, error)
        job.is_waiting = True
        if not job.may_retry:
            scheduler.cancel([job])
        elif scheduler.events is not None:
            scheduler.events.queued(job)
        scheduler.release_worker(job)
        await asyncio.sleep(0)  # If the job was cancelled above, this raises.

    async def _back_off(self, job: PoolJob, key: Hashable, error: Exception) -> None:
        if not self._retries_limiter_errors and not isinstance(error, BackendUnavailable):
            raise error
        where = describe(f"{self._scheduler.subject.label}: limiter", key)
        message = "%s: refused with %.500r. Asking again in %.3g s."
        self._log.warn("refusals by the limiter", message, where, error, _BACKOFF_SECONDS)
        self._scheduler.release_worker(job)
        await asyncio.sleep(_BACKOFF_SECONDS)


def exceeded_max_hold(hold: Acquisition[Any]) -> bool:
    loss = hold.request.error
    return isinstance(loss, HoldLost) and loss.max_hold is not None


def _round_trip(hold: Acquisition[Any]) -> float:
    """Return the sum of the round trips to the backends of the limiter and of the levels it is `within`."""
    request = hold.request
    outer = ((step.factory.states.get(), step.key) for step in outer_steps(request.terms))
    return sum(round_trip_of(state.keyspace, key) for state, key in ((request.loop_state, hold.key), *outer))
