"""A job that was handed in by itself, and the future that stands for it."""

import asyncio
from collections.abc import Awaitable, Coroutine, Hashable
from typing import Any

from keyedlock._jobs.futures import WorkFuture
from keyedlock._pool.attempts import Function, Runner
from keyedlock._pool.job import PoolJob


class SingleJob(PoolJob):
    __slots__ = ("args", "fn", "future", "runner")

    def __init__(self, runner: Runner, key: Hashable, fn: Function, args: tuple[Any, ...]) -> None:
        super().__init__(key)
        self.runner = runner
        self.fn = fn
        self.args = args
        self.future: WorkFuture[Any] = WorkFuture(loop=runner.scheduler.loop)
        self.future.work = self

    def run(self) -> Coroutine[Any, Any, Any]:
        return self.runner.run(self, self.fn)

    def arguments(self) -> tuple[Any, ...]:
        return self.args

    def end(self, value: Any, error: BaseException | None) -> None:
        future = self.future
        # With no cycle left, a failure that nobody retrieves is logged as soon as the future is dropped.
        del self.future, self.args
        future.work = None
        if self.cancelled or future.done():
            future.cancel()
            self.runner.log_unheard(self, error)
        elif error is None:
            future.set_result(value)
        elif isinstance(error, asyncio.CancelledError):
            future.set_exception(self.runner.interrupted(self))
        else:
            future.set_exception(error)

    def withdraw(self) -> None:
        self.runner.scheduler.cancel([self])

    def before_wait(self) -> Awaitable[None] | None:
        scheduler = self.runner.scheduler
        self.runner.check_can_wait_for((self.key,))
        if scheduler.own_job() is None:
            return None
        # A future of its own takes any `Deadlock`, as this one still stands for its job afterwards.
        ended = scheduler.loop.create_future()
        self.future.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
        return scheduler.wait_for(ended, cause=self.future)
