"""Deciding which job runs next.

A key's jobs start one at a time, in the order they were added. The first job of each key is *ready*: it needs
only a worker. The ready queue sets the order among keys, which is `TakingTurns` in a pool and `OldestFirst`
in a Kafka consumer.
"""

import asyncio
import contextvars
import heapq
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from keyedlock._api.errors import NO_KEY, Closed, Deadlock, Subject
from keyedlock._api.events import EventQueue, Hooks
from keyedlock._loop.cancellation import ShutdownSentinel
from keyedlock._pool.job import JobEvents, PoolJob

# Inherited by the tasks that a job spawns, which is how they too count as work being drained.
_ancestor: contextvars.ContextVar[PoolJob | None] = contextvars.ContextVar("keyedlock_pool_job", default=None)


class TakingTurns(OrderedDict[PoolJob, None]):
    """Keys take turns, except that one which everything would end up waiting for keeps its worker."""

    def add(self, job: PoolJob, is_bottleneck: bool = False) -> None:
        self[job] = None
        if is_bottleneck:
            self.move_to_end(job, last=False)

    def take(self) -> PoolJob:
        return self.popitem(last=False)[0]

    def remove(self, job: PoolJob) -> None:
        del self[job]


class OldestFirst(dict[PoolJob, int]):
    """The lowest rank goes first. Each job has a place, which is one number as tuples are slow to compare.

    Attributes:
        front: The highest rank that has been taken.
    """

    def __init__(self) -> None:
        super().__init__()
        self.front = 0
        self._heap: list[int] = []  # The place of a job that was removed stays until it comes up.
        self._by_place: dict[int, PoolJob] = {}

    def add(self, job: PoolJob, is_bottleneck: bool = False) -> None:
        place = self[job] = job.rank << 64 | job.number
        self._by_place[place] = job
        heapq.heappush(self._heap, place)

    def take(self) -> PoolJob:
        while (job := self._by_place.pop(heapq.heappop(self._heap), None)) is None:
            pass
        del self[job]
        if job.rank > self.front:
            self.front = job.rank
        return job

    def remove(self, job: PoolJob) -> None:
        del self._by_place[self.pop(job)]


@dataclass(eq=False, slots=True)
class _Drain:
    last_number: int
    remaining: int
    done: asyncio.Future[None]


class Scheduler:
    """The jobs of one pool on one loop."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        subject: Subject,
        ready: TakingTurns | OldestFirst,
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
        self._behind: dict[Hashable, OrderedDict[PoolJob, None]] = {}  # By key: the jobs after its first.
        self._ready = ready
        self._started: dict[asyncio.Task[Any] | None, PoolJob] = {}
        self._resuming: OrderedDict[PoolJob, asyncio.Future[None]] = OrderedDict()

        self._blocked: dict[PoolJob, tuple[asyncio.Future[None], asyncio.Future[Any]]] = {}
        self._drains: set[_Drain] = set()
        self._sentinel = ShutdownSentinel(loop, subject.label, self.abort)

    @property
    def has_room(self) -> bool:
        return self.pending < self.max_pending

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def has_work_left(self) -> bool:
        """Whether `abort` would cut any work short."""
        finished = [job for job in self._started.values() if job.is_finished and not job.cancelled]
        return self._unfinished > sum(1 + len(job.followers) for job in finished)

    @property
    def pending_keys(self) -> Collection[Hashable]:
        return self._behind.keys()

    @property
    def loop_is_ending(self) -> bool:
        """Whether all tasks have been cancelled, as `asyncio.run` does on its way out."""
        return self._sentinel.loop_is_ending

    def own_job(self) -> PoolJob | None:
        """Return the job that the current task is."""
        return self._started.get(asyncio.current_task())

    def called_from_job(self) -> bool:
        """Return whether the current task is, or was spawned by, a job that still runs."""
        job = _ancestor.get()
        return job is not None and job.task in self._started

    # Coming and going

    def add(self, jobs: Collection[PoolJob]) -> None:
        """Queue `jobs` now, room or no room."""
        self._register(jobs)
        self._queue(jobs)
        self._advance()

    async def add_when_room(self, jobs: Collection[PoolJob]) -> None:
        """Queue `jobs` together, in their turn. If this raises, none of them runs."""
        if self.has_room:
            return self.add(jobs)
        self._register(jobs)
        admitted = self.loop.create_future()
        self._awaiting_room[admitted] = jobs
        try:
            await self.wait_for(admitted)
        except BaseException:
            if self._awaiting_room.pop(admitted, None) is not None:
                self._turn_away(jobs)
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
            self._turn_away(jobs)
        behind = [job for lane in self._behind.values() for job in lane]
        self.cancel([*behind, *self._ready, *self._started.values()])

    def take_followers(self, job: PoolJob, most: int, fits: Callable[[Any], bool]) -> None:
        """Make the jobs next in line after a running one its followers, which end as and when it does."""
        lane = self._behind.get(job.key)
        followers: list[PoolJob] = []
        while lane and len(followers) < most and fits(next(iter(lane))):
            follower = lane.popitem(last=False)[0]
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
            await drain.done
        finally:
            self._drains.discard(drain)

    async def wait_for(self, future: asyncio.Future[None], cause: asyncio.Future[Any] | None = None) -> None:
        """Await a future that only the pool's progress completes. For a job, it may get `Deadlock` instead.

        If `future` merely follows another, and so completes a turn later, name that one as `cause`.
        """
        job = self.own_job()
        if job is None:
            return await future
        self._blocked[job] = future, cause or future
        try:
            self._break_deadlock()
            await future
        finally:
            del self._blocked[job]

    def step_aside(self, job: PoolJob) -> None:
        """Let others use the worker of a job that has started, if it has one. The job keeps its key."""
        if job.has_worker:
            job.has_worker = False
            self._free_workers += 1
            self._advance()

    async def step_back(self, job: PoolJob) -> None:
        """Get a worker again if the job has none, ahead of the jobs that have not started."""
        if job.has_worker:
            return None
        if self._free_workers:
            return self._give_worker(job)
        turn = self._resuming[job] = self.loop.create_future()
        try:
            self._advance()
            await turn
        finally:
            self._resuming.pop(job, None)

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
            lane = self._behind.get(job.key)
            if lane is not None:
                lane[job] = None
                continue
            if job.key is not None:
                self._behind[job.key] = OrderedDict()
            self._ready.add(job)

    def _advance(self) -> None:
        while self._awaiting_room and self.has_room:
            admitted, jobs = self._awaiting_room.popitem(last=False)
            if admitted.done():
                self._turn_away(jobs)
            else:
                admitted.set_result(None)
                self._queue(jobs)
        while self._free_workers and self._resuming:
            job, turn = self._resuming.popitem(last=False)
            if not turn.cancelled():
                self._give_worker(job)
                turn.set_result(None)
        while self._free_workers and self._ready and not self.loop_is_ending:
            self._start(self._ready.take())
        if self._blocked:
            self._break_deadlock()

    def _give_worker(self, job: PoolJob) -> None:
        job.has_worker = True
        self._free_workers -= 1

    def _start(self, job: PoolJob) -> None:
        assert job.context is not None
        self._give_worker(job)
        job.context.run(_ancestor.set, job)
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
        value, error = job.ending or (task.result() if error is None else None, error)
        job.ending, job.confirmations = None, ()
        self._end(job, value, error)
        for follower in job.followers:
            follower.cancelled = job.cancelled
            self._end(follower, None, error)
        del self._started[task]
        job.task = None
        self._free_workers += job.has_worker
        self.pending -= 1 + len(job.followers)
        self._pass_key_on(job.key, may_keep_worker=job.has_worker)
        self._advance()

    def _withdraw(self, job: PoolJob) -> None:
        self.pending -= 1
        if job in self._ready:
            self._ready.remove(job)
            self._pass_key_on(job.key, may_keep_worker=False)
        else:
            del self._behind[job.key][job]
        self._end(job, None, asyncio.CancelledError())

    def _turn_away(self, jobs: Collection[PoolJob]) -> None:
        for job in jobs:
            job.cancelled = True
            self._end(job, None, asyncio.CancelledError())

    def _pass_key_on(self, key: Hashable, *, may_keep_worker: bool) -> None:
        lane = self._behind.get(key)
        if lane:
            # It has more than one worker's share of the jobs that run or wait for their keys. Fewer keys than
            # there are workers can have that, so the turns of the others never stop.
            is_bottleneck = len(lane) * self.concurrency > self.pending - len(self._ready)
            self._ready.add(lane.popitem(last=False)[0], is_bottleneck and may_keep_worker)
        elif lane is not None:
            del self._behind[key]

    def _end(self, job: PoolJob, value: Any, error: BaseException | None) -> None:
        if self.events is not None:
            self.events.ended(job, error)
        job.context = None
        self._unfinished -= 1
        if not self._unfinished:
            self._sentinel.stop()
        job.end(value, error)
        for drain in self._drains:
            if job.number <= drain.last_number:
                drain.remaining -= 1
                if not drain.remaining and not drain.done.done():
                    drain.done.set_result(None)

    def _break_deadlock(self) -> None:
        if len(self._blocked) + len(self._resuming) < len(self._started):
            return
        about_to_wake = any(job.cancelled for job in self._started.values())
        if about_to_wake or any(future.done() or cause.done() for future, cause in self._blocked.values()):
            return
        job, (future, _) = next(reversed(self._blocked.items()))
        message = (
            "every running job is waiting for room in the pool or for another of its jobs. "
            "Raise max_pending or concurrency, or do not wait for the pool inside a job"
        )
        future.set_exception(self.subject.error(Deadlock, job.key, message))
