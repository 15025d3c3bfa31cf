"""Having a limiter admit each call, the oldest job first.

A limiter serves its queue in order of arrival. If every key's next job were in that queue, a key with a third
of the jobs would get one turn in a thousand. So the jobs wait here by age, and only a few at a time ask.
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
from keyedlock._layers.parts import outer_steps
from keyedlock._loop.burst_log import BurstLog
from keyedlock._loop.cancellation import is_being_cancelled
from keyedlock._pool.job import PoolJob
from keyedlock._pool.scheduler import Scheduler
from keyedlock._primitives.limiter import Limiter
from keyedlock._primitives.primitive import factory_of
from keyedlock._primitives.semaphore import Semaphore

AnyLimiter: TypeAlias = Semaphore[Any] | Limiter[Any]

_TIMER_SLACK_SECONDS = 0.002
_ASK_AGAIN_SECONDS = 1.0
_NEARLY_ALL = 0.9  # A grant always takes some of `max_hold` to reach its call.


def check_limiter(label: str, limiter: object, limiter_key: object) -> None:
    if limiter is not None and not isinstance(limiter, Semaphore | Limiter):
        raise TypeError(f"{label}: limiter must be a Semaphore or a Limiter, not {type(limiter).__name__}.")
    if limiter_key is not None:
        checks.plain_function(f"{label}: limiter_key", limiter_key)
        if limiter is None:
            raise ValueError(f"{label}: limiter_key has no use without a limiter.")


@dataclass(eq=False, slots=True)
class _Askers:
    """The jobs that want one key of the limiter.

    Attributes:
        allowed: How many may ask at once. It grows while requests are no slower than a lone one, but for
            what the distance explains, so a distant backend is kept busy. It shrinks when requests only
            queue behind each other.
    """

    waiting: list[tuple[int, int, asyncio.Future[None]]] = field(default_factory=list)
    asking: int = 0
    allowed: int = 1
    lone_wait: float = 0.0

    def adapt(self, waited: float, among: int, round_trip: float, most: int) -> None:
        """Learn from a request that was one `among` so many when it was made."""
        self.lone_wait = waited if among == 1 else min(self.lone_wait, waited)
        # A backend sends one batch at a time, so a request waits out the trip before its own.
        on_the_way = 2 * round_trip
        fair_wait = 1.5 * self.lone_wait + on_the_way + _TIMER_SLACK_SECONDS
        # Answers speak of the past. Going beyond the number that would have been right makes it swing.
        right = among * fair_wait / waited if waited else math.inf
        if waited > fair_wait:
            if self.allowed > max(1, right):
                self.allowed -= 1
        elif self.waiting and self.allowed < right:
            self.allowed = min(most, self.allowed + (3 if waited < on_the_way else 1))


class Throttle:
    """One pool's use of a limiter. A job that waits, here or in the limiter, lends out its worker.

    Args:
        key_of: Gives a job's key of the limiter.
        is_patient: Whether to ask again, and not fail the job, when the limiter is full
            or interrupts the call as its hold is lost. Outlasting `max_hold` is then the call's own failure.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        limiter: AnyLimiter,
        key_of: Callable[[Any], Hashable],
        *,
        is_patient: bool,
    ) -> None:
        self._scheduler = scheduler
        self._factory = factory_of(limiter)
        self._key_of = key_of
        self._is_patient = is_patient
        self._log = BurstLog(scheduler.subject.label, scheduler.loop)
        self._askers: dict[Hashable, _Askers] = {}

    async def run(self, job: PoolJob, call: Callable[[], Awaitable[Any]]) -> Any:
        """Return `await call()`, run under the limiter and with a worker."""
        scheduler, loop = self._scheduler, self._scheduler.loop
        key = self._key_of(job)
        check_key(f"{scheduler.subject.label}: limiter_key", key)
        is_asking, is_interrupted = True, False

        async def admitted(hold: Acquisition[Any]) -> Any:
            nonlocal is_asking, is_interrupted
            lending.cancel()
            await scheduler.step_back(job)
            if hold.lost or job.held_up() is not None:
                raise HoldLost  # It asks again.
            is_asking, called_at = False, loop.time()
            askers.adapt(called_at - asked_at, among, _round_trip(hold), scheduler.concurrency)
            self._pass_turn_on(key, askers)
            try:
                return await call()
            except BaseException as error:
                # Not told by the error: the call may disguise it, or lose a hold of its own.
                if hold.lost and is_being_cancelled(job.task, 0, error):
                    is_interrupted = not (self._is_patient and _overstayed(hold, loop.time() - called_at))
                raise

        askers = await self._wait_for_turn(job, key)
        try:
            while True:
                # A job asks only when it has a worker, or what it is granted could lie unused for long.
                await scheduler.step_back(job)
                await job.until_it_may_begin()
                asked_at, among = loop.time(), askers.asking
                # It keeps that worker if the answer comes at once.
                lending = loop.call_soon(scheduler.step_aside, job)
                try:
                    hold = self._factory.request(key, self._factory.terms(key, {}))
                    await hold.__aenter__()
                    return await job.call_and_release(hold, admitted)
                except Exception as error:
                    if is_interrupted:
                        job.was_called = False  # The error is the limiter's, so it is not for `retry`.
                        if not self._is_patient or job.cancelled or scheduler.loop_is_ending:
                            raise
                        await self._requeue(job, key, error)
                        askers = await self._wait_for_turn(job, key)
                        is_asking, is_interrupted = True, False
                    elif not is_asking or not isinstance(error, HoldLost | BackendUnavailable | QueueFull):
                        raise
                    elif not isinstance(error, HoldLost):
                        await self._outlast(job, key, error)
                finally:
                    lending.cancel()
        finally:
            if is_asking:
                self._pass_turn_on(key, askers)

    async def _wait_for_turn(self, job: PoolJob, key: Hashable) -> _Askers:
        askers = self._askers.get(key)
        if askers is None:
            askers = self._askers[key] = _Askers()
        if askers.asking < askers.allowed:
            askers.asking += 1
            return askers
        turn = self._scheduler.loop.create_future()
        heapq.heappush(askers.waiting, (job.rank, job.number, turn))
        self._scheduler.step_aside(job)
        try:
            await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                self._pass_turn_on(key, askers)
            raise
        return askers

    def _pass_turn_on(self, key: Hashable, askers: _Askers) -> None:
        askers.asking -= 1
        while askers.waiting and askers.asking < askers.allowed:
            turn = heapq.heappop(askers.waiting)[2]
            if not turn.cancelled():
                askers.asking += 1
                turn.set_result(None)
        if not askers.asking:
            del self._askers[key]

    async def _requeue(self, job: PoolJob, key: Hashable, error: Exception) -> None:
        """Make a job that a lost hold interrupted a waiting one again. It keeps its key."""
        scheduler = self._scheduler
        where = describe(f"{scheduler.subject.label}: limiter", key)
        message = "%s: a lost hold interrupted a call with %r. It will be made again."
        self._log.warn("calls that the limiter interrupted", message, where, error)
        job.is_waiting = True
        if not job.may_retry:
            scheduler.cancel([job])
        elif scheduler.events is not None:
            scheduler.events.queued(job)
        scheduler.step_aside(job)
        await asyncio.sleep(0)  # Where that cancellation lands.

    async def _outlast(self, job: PoolJob, key: Hashable, error: Exception) -> None:
        if not self._is_patient and not isinstance(error, BackendUnavailable):
            raise error
        where = describe(f"{self._scheduler.subject.label}: limiter", key)
        message = "%s: refused with %r. Asking again in %.3g s."
        self._log.warn("refusals by the limiter", message, where, error, _ASK_AGAIN_SECONDS)
        self._scheduler.step_aside(job)
        await asyncio.sleep(_ASK_AGAIN_SECONDS)


def _overstayed(hold: Acquisition[Any], ran_for: float) -> bool:
    """Say whether a call was too slow for `max_hold`. It was not if a wait, as for a worker, used that up."""
    loss = hold.request.error
    return isinstance(loss, HoldLost) and loss.max_hold is not None and ran_for >= _NEARLY_ALL * loss.max_hold


def _round_trip(hold: Acquisition[Any]) -> float:
    """Return how much of a request's wait the distance to its backends explains."""
    request = hold.request
    outer = ((step.factory.states.get(), step.key) for step in outer_steps(request.terms))
    return sum(round_trip_of(state.keyspace, key) for state, key in ((request.loop_state, hold.key), *outer))
