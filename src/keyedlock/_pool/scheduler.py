"""Deciding which job runs next.

A key's jobs start one at a time, in the order they were added. The first job of each key is *ready*: it needs
only a worker. The ready queue sets the order among keys, which is `RoundRobin` in a pool and `OldestFirst`
in a Kafka consumer.
"""

import asyncio
import contextvars
import heapq
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from keyedlock._api.errors import NO_KEY, Closed, Deadlock, Subject, show_key
from keyedlock._api.events import EventQueue, Hooks
from keyedlock._jobs.futures import log_dropped
from keyedlock._kernel.awaits import Awaited, Dependent
from keyedlock._kernel.deadlock import detector_of
from keyedlock._kernel.long_waits import LONG_WAIT, Stalls
from keyedlock._kernel.waits import whereabouts
from keyedlock._loop.burst_log import BurstLog
from keyedlock._loop.cancellation import ShutdownSentinel, is_cancelling
from keyedlock._pool.job import JobEvents, PoolJob

# Tasks that a job spawns inherit this, so they too may add work while the pool drains.
_enclosing_job: contextvars.ContextVar[PoolJob | None] = contextvars.ContextVar(
    "keyedlock_pool_job", default=None
)


class RoundRobin(OrderedDict[PoolJob, None]):
    """Keys take turns, except that a bottleneck key goes first. See `Scheduler._hand_over_key`."""

    def add(self, job: PoolJob, is_bottleneck: bool = False) -> None:
        self[job] = None
        if is_bottleneck:
            self.move_to_end(job, last=False)

    def take(self) -> PoolJob:
        return self.popitem(last=False)[0]

    def remove(self, job: PoolJob) -> None:
        del self[job]


class OldestFirst(dict[PoolJob, int]):
    """The job with the lowest rank goes first.

    It maps each job to its sort key. That packs the rank and the job's number into one int, because tuples
    are slow to compare.

    Attributes:
        highest_taken_rank: The highest rank of any job that `take` has returned.
    """

    def __init__(self) -> None:
        super().__init__()
        self.highest_taken_rank = 0
        self._heap: list[int] = []  # A removed job's sort key stays here until `take` skips it.
        self._by_sort_key: dict[int, PoolJob] = {}

    def add(self, job: PoolJob, is_bottleneck: bool = False) -> None:
        sort_key = self[job] = job.rank << 64 | job.number
        self._by_sort_key[sort_key] = job
        heapq.heappush(self._heap, sort_key)

    def take(self) -> PoolJob:
        while (job := self._by_sort_key.pop(heapq.heappop(self._heap), None)) is None:
            pass
        del self[job]
        if job.rank > self.highest_taken_rank:
            self.highest_taken_rank = job.rank
        return job

    def remove(self, job: PoolJob) -> None:
        del self._by_sort_key[self.pop(job)]


@dataclass(eq=False, slots=True)
class _Drain:
    """A wait for the jobs up to `last_number`, of which `remaining` are unfinished."""

    last_number: int
    remaining: int
    done: asyncio.Future[None]


class Scheduler(Dependent):
    """The jobs of one pool on one loop.

    A worker is not a task, but one unit of `concurrency`. A job gets a task when it first has a worker.

    Attributes:
        warns_of_stalls: Whether to warn of jobs that stand still in its queues. Kafka has its own warnings.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        subject: Subject,
        ready: RoundRobin | OldestFirst,
        hooks: Hooks,
        *,
        concurrency: int,
        max_pending: int,
    ) -> None:
        self.loop = loop
        self.subject = subject
        self.events = JobEvents(subject.name, EventQueue(hooks, loop), loop) if hooks else None
        self.pending = 0
        self.concurrency = concurrency
        self.max_pending = max_pending
        self._free_workers = concurrency
        self._last_number = 0
        self._unfinished = 0  # The pending jobs, and those that wait for room.

        self._awaiting_room: OrderedDict[asyncio.Future[None], Collection[PoolJob]] = OrderedDict()
        # For each key in use, the jobs that wait behind the one that has the key.
        self._key_queues: dict[Hashable, OrderedDict[PoolJob, None]] = {}
        self._ready = ready
        self._started: dict[asyncio.Task[Any] | None, PoolJob] = {}
        self._awaiting_worker: OrderedDict[PoolJob, asyncio.Future[None]] = OrderedDict()

        # The jobs that are in `wait_for`, each with its `future` and `cause`.
        self._blocked: dict[PoolJob, tuple[asyncio.Future[None], asyncio.Future[Any]]] = {}
        self._suspects: list[asyncio.Future[Any]] = []  # The tasks and waits that were last found stuck.
        self._detector = detector_of(loop)
        self.warns_of_stalls = False
        self._is_watched = False  # Set from the first wait until no job is left.
        self._drains: set[_Drain] = set()
        self._sentinel = ShutdownSentinel(loop, subject.label, self._abort_at_shutdown)
        self.log = BurstLog(subject.label, loop)

    @property
    def has_room(self) -> bool:
        return self.pending < self.max_pending

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def has_work_left(self) -> bool:
        """Whether `abort` would cancel any work that is not finished."""
        finished = [job for job in self._started.values() if job.is_finished and not job.cancelled]
        return self._unfinished > sum(1 + len(job.followers) for job in finished)

    @property
    def pending_keys(self) -> Collection[Hashable]:
        return self._key_queues.keys()

    @property
    def loop_is_ending(self) -> bool:
        """Whether all tasks have been cancelled, as `asyncio.run` does on its way out."""
        return self._sentinel.loop_is_ending

    def current_job(self) -> PoolJob | None:
        """Return the job whose task is the current one, if any."""
        return self._started.get(asyncio.current_task())

    def called_from_job(self) -> bool:
        """Return whether the current task is, or was spawned by, a job that still runs."""
        job = _enclosing_job.get()
        return job is not None and job.task in self._started

    def name_of_task(self, task: asyncio.Task[Any]) -> str:
        key = self._started[task].user_key
        return f"{'a job' if key is None else f'job {show_key(key)}'} of {self.subject.label}"

    def depends_on(self) -> Collection[Awaited]:
        """A job that has not started can do so only after one that has goes on."""
        return [task for task in self._started if task is not None]

    # Adding and cancelling

    def add(self, jobs: Collection[PoolJob]) -> None:
        """Queue `jobs` now, even if that exceeds `max_pending`."""
        self._register(jobs)
        self._queue(jobs)
        self._advance()

    def add_next(self, jobs: Sequence[PoolJob]) -> None:
        """From the `end` of a job that has run, queue `jobs` of its key ahead of those that wait for it."""
        self._register(jobs)
        self._queue(jobs)
        for job in reversed(jobs):
            if job.key is not None:
                self._key_queues[job.key].move_to_end(job, last=False)

    async def add_when_room(self, jobs: Collection[PoolJob]) -> None:
        """Wait for room, first come first served, and queue `jobs` together. If this raises, none runs."""
        if self.has_room:
            return self.add(jobs)
        self._register(jobs)
        admitted = self.loop.create_future()
        self._awaiting_room[admitted] = jobs
        try:
            await self.wait_for(admitted)
        except BaseException:
            if self._awaiting_room.pop(admitted, None) is not None:
                self._reject(jobs)
            else:
                self.cancel(jobs)
            raise

    def cancel(self, jobs: Iterable[PoolJob]) -> None:
        """Withdraw the jobs that wait and cancel those that run, which keep their keys until they end.

        A job that is finished keeps its outcome, and only stops waiting for its confirmations.
        """
        for job in list(jobs):
            if job.cancelled or job.context is None:
                continue
            # As the loop ends, a task that has returned may only have swallowed its cancellation.
            job.cancelled = self.loop_is_ending or not job.is_finished
            if job.task is None:
                self._withdraw(job)
            elif not (self.loop_is_ending and job.task.cancelling()):
                job.task.cancel()
        self._advance()

    def abort(self) -> None:
        """Cancel everything. Whoever waits for room gets `Closed`."""
        while self._awaiting_room:
            admitted, jobs = self._awaiting_room.popitem(last=False)
            if not admitted.done():
                admitted.set_exception(self.subject.error(Closed, NO_KEY, "it was closed before it had room"))
            self._reject(jobs)
        queued = [job for key_queue in self._key_queues.values() for job in key_queue]
        self.cancel([*queued, *self._ready, *self._started.values()])

    def _abort_at_shutdown(self) -> None:
        queued = self.pending - sum(1 + len(job.followers) for job in self._started.values())
        started = [
            job.failure_to_retry
            for job in self._started.values()
            if is_cancelling(job.task) and not job.cancelled and job.work_result is None
            for _ in (job, *job.followers)
        ]
        log_dropped(self.subject.label, queued, started)
        self.abort()

    def take_followers(self, job: PoolJob, limit: int, fits: Callable[[Any], bool]) -> None:
        """Batch up to `limit` of the key's next jobs with a running job, stopping at one that does not fit.

        They become its followers: they get no task, and end when it does, with its error if it has one.
        """
        key_queue = self._key_queues.get(job.key)
        followers: list[PoolJob] = []
        while key_queue and len(followers) < limit and fits(next(iter(key_queue))):
            follower = key_queue.popitem(last=False)[0]
            follower.context = None
            followers.append(follower)
        job.followers = followers

    # Waiting

    async def drain(self) -> None:
        """Wait for the jobs that are unfinished now."""
        if self.is_idle:
            return await asyncio.sleep(0)
        drain = _Drain(self._last_number, self._unfinished, self.loop.create_future())
        self._drains.add(drain)
        try:
            await self.wait_for_end(
                drain.done, lambda: [job.task for job in self._started.values()], lambda: drain.remaining
            )
        finally:
            self._drains.discard(drain)

    async def wait_for_end(
        self,
        work: Awaitable[object],
        tasks: Callable[[], Iterable[asyncio.Task[Any] | None]],
        remaining: Callable[[], int],
    ) -> None:
        """Await `work`, and warn of the `tasks` that hold it up if `remaining` stays the same for long."""

        def describe() -> str:
            running = [task for task in tasks() if task is not None and not task.done()]
            return f"the work of {self.subject.label} to end. It is held up by {whereabouts(running)}"

        await self._detector.stalls.wait(work, self.log, describe, remaining)

    async def wait_for(self, future: asyncio.Future[None], cause: asyncio.Future[Any] | None = None) -> None:
        """Await a future that only the progress of the pool's jobs can complete.

        If the caller is a job, and all running jobs end up waiting like this, one of them gets `Deadlock`,
        unless a timer is going to end one of the waits.

        Args:
            cause: The future whose done callback completes `future`, if there is one. It is done a loop turn
                earlier, and without it that turn would look like a deadlock.
        """
        job = self.current_job()
        if job is None:
            self._watch_waits()
            return await future
        self._blocked[job] = future, cause or future
        try:
            self._watch_waits()
            await future
        finally:
            del self._blocked[job]
            self._suspects = []

    def release_worker(self, job: PoolJob) -> None:
        """Let others use the worker of a job that has started, if it has one. The job keeps its key."""
        if job.has_worker:
            job.has_worker = False
            self._free_workers += 1
            self._advance()

    async def reacquire_worker(self, job: PoolJob) -> None:
        """Get a worker again if the job has none, ahead of the jobs that have not started."""
        if job.has_worker:
            return None
        if self._free_workers:
            return self._give_worker(job)
        waiter = self._awaiting_worker[job] = self.loop.create_future()
        try:
            self._advance()
            await waiter
        finally:
            self._awaiting_worker.pop(job, None)

    # Bookkeeping

    def _register(self, jobs: Collection[PoolJob]) -> None:
        self._unfinished += len(jobs)
        for job in jobs:
            job.number = self._last_number = self._last_number + 1
            if self.events is not None:
                self.events.queued(job)
        if jobs:
            self._sentinel.start()

    def _queue(self, jobs: Collection[PoolJob]) -> None:
        self.pending += len(jobs)
        for job in jobs:
            key_queue = self._key_queues.get(job.key)
            if key_queue is not None:
                key_queue[job] = None
                continue
            if job.key is not None:
                self._key_queues[job.key] = OrderedDict()
            self._ready.add(job)

    def _advance(self) -> None:
        """Hand out the room and the workers that are free."""
        while self._awaiting_room and self.has_room:
            admitted, jobs = self._awaiting_room.popitem(last=False)
            if admitted.done():
                self._reject(jobs)
            else:
                admitted.set_result(None)
                self._queue(jobs)
        while self._free_workers and self._awaiting_worker:
            job, waiter = self._awaiting_worker.popitem(last=False)
            if not waiter.cancelled():
                self._give_worker(job)
                waiter.set_result(None)
        while self._free_workers and self._ready and not self.loop_is_ending:
            self._start(self._ready.take())
        self._watch_waits()

    def _give_worker(self, job: PoolJob) -> None:
        job.has_worker = True
        self._free_workers -= 1

    def _start(self, job: PoolJob) -> None:
        assert job.context is not None
        self._give_worker(job)
        job.context.run(_enclosing_job.set, job)
        # Not `create_task`: an eager task factory would run user code in the middle of our bookkeeping.
        task = job.task = asyncio.Task(
            job.run(), loop=self.loop, name=self.subject.label, context=job.context
        )
        self._started[task] = job
        # A callback, as a task that is cancelled before its first step runs no `finally`.
        task.add_done_callback(self._finish, context=job.context)

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._sentinel.check()
        job = self._started[task]
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        value, error = job.work_result or (task.result() if error is None else None, error)
        job.work_result, job.confirmations = None, ()
        self._end(job, value, error)
        for follower in job.followers:
            follower.cancelled = job.cancelled
            self._end(follower, None, error)
        del self._started[task]
        job.task = None
        self._free_workers += job.has_worker
        self.pending -= 1 + len(job.followers)
        self._hand_over_key(job.key, may_keep_worker=job.has_worker)
        self._advance()

    def _withdraw(self, job: PoolJob) -> None:
        self.pending -= 1
        if job in self._ready:
            self._ready.remove(job)
            self._hand_over_key(job.key, may_keep_worker=False)
        else:
            del self._key_queues[job.key][job]
        self._end(job, None, asyncio.CancelledError())

    def _reject(self, jobs: Collection[PoolJob]) -> None:
        for job in jobs:
            job.cancelled = True
            self._end(job, None, asyncio.CancelledError())

    def _hand_over_key(self, key: Hashable, *, may_keep_worker: bool) -> None:
        key_queue = self._key_queues.get(key)
        if key_queue:
            # A key is a bottleneck if it has more than 1/concurrency of the jobs that run or wait for a key.
            # Its jobs run one at a time, so if it took turns it would finish long after the rest. There are
            # always fewer such keys than workers, so the other keys cannot starve.
            is_bottleneck = len(key_queue) * self.concurrency > self.pending - len(self._ready)
            self._ready.add(key_queue.popitem(last=False)[0], is_bottleneck and may_keep_worker)
        elif key_queue is not None:
            del self._key_queues[key]

    def _end(self, job: PoolJob, value: Any, error: BaseException | None) -> None:
        if self.events is not None:
            self.events.ended(job, error)
        job.context = job.failure_to_retry = None
        self._unfinished -= 1
        if not self._unfinished:
            self._sentinel.stop()
            if self._is_watched:
                self._is_watched = False
                self._detector.stalls.forget(self)
        job.end(value, error)
        for drain in self._drains:
            if job.number <= drain.last_number:
                drain.remaining -= 1
                if not drain.remaining and not drain.done.done():
                    drain.done.set_result(None)

    # Waits that may never end

    def _watch_waits(self) -> None:
        if not self._is_watched and (
            self._unfinished > len(self._started)
            or self._blocked
            or self._awaiting_room
            or self._awaiting_worker
        ):
            self._is_watched = True
            self._detector.stalls.watch(self, self._look)
        if self._blocked and (stuck := self._stuck()) != self._suspects:
            self._suspects = stuck
            if stuck:
                self._detector.unless_timed(stuck, lambda: self._break_deadlock(stuck))

    def _look(self) -> Stalls:
        self._suspects = []  # The timer that was going to end a wait may have been called off.
        self._watch_waits()
        return self._stalls() if self.warns_of_stalls else {}

    def _stalls(self) -> Stalls:
        """Each running job that keeps others from its key is one. So is a lack of workers, or of room."""
        stalls: dict[Hashable, Callable[[], None]] = {
            job.number: partial(self._warn, "its key", [job])
            for job in self._started.values()
            if not job.is_waiting and self._key_queues.get(job.key)
        }
        working = [job for job in self._started.values() if job.has_worker]
        lacks_room = self._awaiting_room and len(working) == len(self._started)
        if working and (self._ready or self._awaiting_worker or lacks_room):
            ended_count = self._last_number - self._unfinished
            stalls["capacity", ended_count] = partial(self._warn, "a worker, or for room", working)
        return stalls

    def _warn(self, lacking: str, in_the_way: list[PoolJob]) -> None:
        message = "%s: work has waited over %g seconds for %s. It is held up by %s."
        names = whereabouts([job.task for job in in_the_way])
        self.log.warn("long waits", message, self.subject.label, LONG_WAIT, lacking, names)

    def _stuck(self) -> list[asyncio.Future[Any]]:
        """Return the tasks of the started jobs and what they await, if none of them can go on."""
        if len(self._blocked) + len(self._awaiting_worker) < len(self._started):
            return []
        about_to_wake = any(job.cancelled for job in self._started.values())
        if about_to_wake or any(future.done() or cause.done() for future, cause in self._blocked.values()):
            return []
        return [*filter(None, self._started), *(future for future, _ in self._blocked.values())]

    def _break_deadlock(self, stuck: list[asyncio.Future[Any]]) -> None:
        """Give `Deadlock` to the job that blocked last, if nothing has moved."""
        if self._stuck() != stuck:
            return
        job, (future, _) = next(reversed(self._blocked.items()))
        message = (
            "every running job is waiting for room in the pool or for another of its jobs. "
            "Raise max_pending or concurrency, or do not wait for the pool inside a job"
        )
        future.set_exception(self.subject.error(Deadlock, job.key, message))
