"""Deciding which job runs next.

A key's jobs start in the order they were added, one at a time. Keys take turns at the workers, except that a
key keeps its worker while it has more than one worker's share of the jobs that run or wait for their keys:
it is what everything would end up waiting for. Fewer keys than there are workers can have such a share, so
the turns never stop.
"""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Collection, Coroutine, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from keyedlock._core.errors import Closed, Deadlock

# Inherited by the tasks that a job spawns, which is how they too count as work being drained.
_ancestor: contextvars.ContextVar["Job | None"] = contextvars.ContextVar("keyedlock_pool_job", default=None)


class Job:
    """One piece of work. A key of `None` is ordered with nothing."""

    __slots__ = ("cancelled", "context", "has_worker", "key", "number", "task")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.context: contextvars.Context | None = contextvars.copy_context()  # `None` once it has ended.
        self.number = 0
        self.task: asyncio.Task[Any] | None = None
        self.has_worker = False
        self.cancelled = False

    def run(self) -> Coroutine[Any, Any, Any]:
        raise NotImplementedError

    def end(self, value: Any, error: BaseException | None) -> None:
        """Take the result, once, before the key passes on. This must not run user code."""
        raise NotImplementedError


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
        *,
        label: str,
        name: str | None,
        concurrency: int,
        max_pending: int,
    ) -> None:
        self.loop = loop
        self.label = label
        self.name = name
        self.pending = 0
        self._concurrency = concurrency
        self._max_pending = max_pending
        self._free_workers = concurrency
        self._last_number = 0
        self._unfinished = 0  # The pending jobs, and those that wait for room.

        self._awaiting_room: OrderedDict[asyncio.Future[None], Collection[Job]] = OrderedDict()
        self._behind: dict[Hashable, OrderedDict[Job, None]] = {}  # By key: the jobs after its first.
        self._ready: OrderedDict[Job, None] = OrderedDict()
        self._started: dict[asyncio.Task[Any] | None, Job] = {}
        self._resuming: OrderedDict[Job, asyncio.Future[None]] = OrderedDict()

        self._blocked: dict[Job, tuple[asyncio.Future[None], asyncio.Future[Any]]] = {}
        self._drains: set[_Drain] = set()
        self._sentinel: tuple[asyncio.Task[None], asyncio.Event] | None = None

    @property
    def has_room(self) -> bool:
        return self.pending < self._max_pending

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def pending_keys(self) -> Collection[Hashable]:
        return self._behind.keys()

    @property
    def loop_is_ending(self) -> bool:
        """Whether all tasks have been cancelled, as `asyncio.run` does on its way out."""
        return self._sentinel is not None and self._sentinel[0].cancelling() > 0

    def own_job(self) -> Job | None:
        """Return the job that the current task is."""
        return self._started.get(asyncio.current_task())

    def called_from_job(self) -> bool:
        """Return whether the current task is, or was spawned by, a job that still runs."""
        job = _ancestor.get()
        return job is not None and job.task in self._started

    # Coming and going

    def add(self, jobs: Collection[Job]) -> None:
        """Queue `jobs` now, room or no room."""
        self._register(jobs)
        self._queue(jobs)
        self._advance()

    async def add_when_room(self, jobs: Collection[Job]) -> None:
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

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Withdraw the jobs that wait and cancel those that run, which keep their keys until they end."""
        for job in list(jobs):
            if job.cancelled or job.context is None:
                continue
            job.cancelled = True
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
                message = f"{self.label} was closed before it had room."
                admitted.set_exception(Closed(message, name=self.name))
            self._turn_away(jobs)
        behind = [job for lane in self._behind.values() for job in lane]
        self.cancel([*behind, *self._ready, *self._started.values()])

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

    def step_aside(self, job: Job) -> None:
        """Let others use the worker of a job that has started. The job keeps its key."""
        job.has_worker = False
        self._free_workers += 1
        self._advance()

    async def step_back(self, job: Job) -> None:
        """Get a worker again if the job has none, ahead of the jobs that have not started."""
        if job.has_worker:
            return
        turn = self._resuming[job] = self.loop.create_future()
        try:
            self._advance()
            await turn
        finally:
            self._resuming.pop(job, None)

    # Bookkeeping

    def _register(self, jobs: Collection[Job]) -> None:
        self._last_number += 1
        self._unfinished += len(jobs)
        for job in jobs:
            job.number = self._last_number
        if self._sentinel is None and jobs:
            # When a loop ends, its tasks are cancelled once. Without one of our own to tell us so, each
            # cancelled job would start the next, which nobody would cancel or wait for.
            idle = asyncio.Event()
            task = asyncio.Task(_until(idle), loop=self.loop, name=self.label, context=contextvars.Context())
            task.add_done_callback(self._abort_if_loop_is_ending)
            self._sentinel = task, idle

    def _abort_if_loop_is_ending(self, _: object = None) -> None:
        if self.loop_is_ending:
            self.abort()
            self._sentinel = None

    def _queue(self, jobs: Collection[Job]) -> None:
        self.pending += len(jobs)
        for job in jobs:
            lane = self._behind.get(job.key)
            if lane is not None:
                lane[job] = None
                continue
            if job.key is not None:
                self._behind[job.key] = OrderedDict()
            self._ready[job] = None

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
            self._start(self._ready.popitem(last=False)[0])
        if self._blocked:
            self._break_deadlock()

    def _give_worker(self, job: Job) -> None:
        job.has_worker = True
        self._free_workers -= 1

    def _start(self, job: Job) -> None:
        assert job.context is not None
        self._give_worker(job)
        job.context.run(_ancestor.set, job)
        # Not `create_task`: an eager task factory would run user code in the middle of our bookkeeping.
        task = job.task = asyncio.Task(job.run(), loop=self.loop, name=self.label, context=job.context)
        self._started[task] = job
        # A callback, as a task that is cancelled before its first step runs no `finally`.
        task.add_done_callback(self._finish, context=job.context)

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._abort_if_loop_is_ending()
        job = self._started[task]
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._end(job, task.result() if error is None else None, error)
        del self._started[task]
        job.task = None
        self._free_workers += job.has_worker
        self.pending -= 1
        self._pass_key_on(job.key, may_keep_worker=job.has_worker)
        self._advance()

    def _withdraw(self, job: Job) -> None:
        self.pending -= 1
        if job in self._ready:
            del self._ready[job]
            self._pass_key_on(job.key, may_keep_worker=False)
        else:
            del self._behind[job.key][job]
        self._end(job, None, asyncio.CancelledError())

    def _turn_away(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            job.cancelled = True
            self._end(job, None, asyncio.CancelledError())

    def _pass_key_on(self, key: Hashable, *, may_keep_worker: bool) -> None:
        lane = self._behind.get(key)
        if lane:
            is_bottleneck = len(lane) * self._concurrency > self.pending - len(self._ready)
            job = lane.popitem(last=False)[0]
            self._ready[job] = None
            if is_bottleneck and may_keep_worker:
                self._ready.move_to_end(job, last=False)
        elif lane is not None:
            del self._behind[key]

    def _end(self, job: Job, value: Any, error: BaseException | None) -> None:
        job.context = None
        self._unfinished -= 1
        if not self._unfinished and self._sentinel is not None:
            self._sentinel[1].set()
            self._sentinel = None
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
            f"{self.label}: every running job is waiting for room in the pool or for another of its "
            "jobs. Raise max_pending or concurrency, or do not wait for the pool inside a job."
        )
        future.set_exception(Deadlock(message, name=self.name, key=job.key))


async def _until(event: asyncio.Event) -> None:
    await event.wait()
