"""A job that was handed in by itself, and the future that stands for it."""

import asyncio
from collections.abc import Coroutine, Generator, Hashable
from typing import Any

from keyedlock._pool.attempts import Function, Runner
from keyedlock._pool.scheduler import Job, Scheduler


class SingleJob(Job):
    __slots__ = ("args", "fn", "future", "runner")

    def __init__(self, runner: Runner, key: Hashable, fn: Function, args: tuple[Any, ...]) -> None:
        super().__init__(key)
        self.runner = runner
        self.fn = fn
        self.args = args
        self.future = JobFuture(loop=runner.scheduler.loop)
        self.future._job = self

    def run(self) -> Coroutine[Any, Any, Any]:
        return self.runner.run(self, self.fn, self.args)

    def end(self, value: Any, error: BaseException | None) -> None:
        future = self.future
        # With no cycle left, a failure that nobody retrieves is logged as soon as the future is dropped.
        del self.future, self.args
        future._job = None
        if self.cancelled or future.done():
            future.cancel()
            self.runner.log_unheard(self, error)
        elif error is None:
            future.set_result(value)
        elif isinstance(error, asyncio.CancelledError):
            future.set_exception(self.runner.interrupted(self))
        else:
            future.set_exception(error)


class JobFuture(asyncio.Future[Any]):
    """Passes a cancellation on at once: a done callback would come too late to keep the job from starting."""

    __slots__ = ("_job",)
    _job: SingleJob | None

    def cancel(self, msg: Any = None) -> bool:
        was_pending = super().cancel(msg)
        if was_pending and (job := self._job) is not None:
            job.runner.scheduler.cancel([job])
        return was_pending

    def __await__(self) -> Generator[Any, None, Any]:
        if (job := self._job) is not None and not self.done():
            job.runner.check_can_wait_for((job.key,))
            if job.runner.scheduler.own_job() is not None:
                return self._wait_inside_job(job.runner.scheduler).__await__()
        return super().__await__()

    async def _wait_inside_job(self, scheduler: Scheduler) -> Any:
        # A future of its own takes any `Deadlock`, as this one still stands for its job afterwards.
        ended = scheduler.loop.create_future()
        self.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
        try:
            await scheduler.wait_for(ended, cause=self)
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.result()
