"""Work that runs in a task of its own once it is admitted."""

import asyncio
from collections.abc import Awaitable
from contextvars import copy_context
from typing import Any

from keyedlock._api.errors import Deadlock, QueueFull
from keyedlock._api.events import logger
from keyedlock._holds.deadlock import still_deadlocked, waits_for_caller
from keyedlock._holds.gate import Gate
from keyedlock._holds.request import DONE, HELD, WAITING
from keyedlock._jobs.futures import WorkFuture
from keyedlock._jobs.jobs import HoldingJob, JobSpec
from keyedlock._jobs.workload import workload_of


class Submission(HoldingJob):
    """Has no task while it first waits. It is its request's `Waker`, and starts the task when it is woken."""

    __slots__ = ("_context", "_is_in_backlog", "_is_spawning", "future")

    awaits_release = False

    def __init__(self, gate: Gate[Any], spec: JobSpec) -> None:
        """Take a place in the queue, or raise and leave nothing behind."""
        HoldingJob.__init__(self, gate, spec)
        here = self.loop_state
        self._context = copy_context()
        self._is_spawning = self._is_in_backlog = False
        self.future: WorkFuture[Any] = WorkFuture(loop=here.loop)
        self.future.work = self
        try:
            if self.refusal is not None:
                raise self.refusal
            request = self._new_request()
            request.enter(self, here)
            if request.state is WAITING:
                self._is_in_backlog = True
                workload_of(here).add_queued(self.future)
            elif isinstance(request.error, QueueFull):
                self.future.result()  # Raises it at the call, where a producer can slow down.
        except BaseException:
            self.close()
            raise
        finally:
            if here.events is not None:
                here.events.deliver()

    @property
    def is_waiting(self) -> bool:
        return self.request is not None and self.request.state is WAITING

    def check_awaitable(self) -> None:
        if self._needs_caller():
            text = "this task awaits work that cannot end until the task releases the key"
            raise self.loop_state.subject.error(Deadlock, self.spec.key, text)

    def cancel(self) -> None:
        if not self._has_result:
            self.future.cancel()

    def abort(self, error: Exception) -> bool:
        self.refuse(self.loop_state.subject.relabel(error, self.spec.key))
        if self._task is not None and self._is_running():
            self._task.cancel()
        return self._task is not None

    # The future's side: see `FutureWork`.

    def withdraw(self) -> None:
        request = self.request
        if self._task is not None:
            self._task.cancel()
        # A function that is running keeps its key, and its id, until it has ended.
        if request is not None and not self._is_running():
            request.finish(asyncio.CancelledError())
            self._end(error=asyncio.CancelledError())

    def before_wait(self) -> Awaitable[None] | None:
        return self._raise_if_deadlocked() if self._needs_caller() else None

    # The request's side: see `Waker`.

    def done(self) -> bool:
        return self._task is not None

    def set_result(self, result: None, /) -> None:
        assert self.request is not None
        if self.request.state is DONE:
            self._end(error=self.request.error)
            return
        self._is_spawning = True
        self._task = self._context.run(self.loop_state.loop.create_task, self._work())
        self._is_spawning = False
        # A task that is cancelled before its first step runs no `except`.
        self._task.add_done_callback(self._on_task_done, context=self._context)

    async def _work(self) -> None:
        if self._is_spawning:
            # An eager task factory would run the user's code inside someone's release.
            await asyncio.sleep(0)
        if self._is_in_backlog and not self._leave_backlog():
            raise asyncio.CancelledError
        task = self._task
        assert task is not None
        try:
            result = await self._attempts()
        except Exception as error:
            self._end(error=error)
        else:
            self._end(result)
        task.remove_done_callback(self._on_task_done)  # It would cost a fifth of the whole job.

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if self.request is not None:
            self.request.exit(error)
        self._end(error=error)

    def _may_retry(self, error: Exception) -> bool:
        return super()._may_retry(error) and not self.future.done()

    def _is_running(self) -> bool:
        """Say whether the function is starting or running. It may have released its hold early."""
        return self._is_calling or (self.request is not None and self.request.state is HELD)

    def _needs_caller(self) -> bool:
        """Say whether the running task would wait for this work for ever."""
        if self._task is not None and self._task is asyncio.current_task():
            return True
        return self.request is not None and self.request.state is WAITING and waits_for_caller(self.request)

    async def _raise_if_deadlocked(self) -> None:
        if await still_deadlocked(self._needs_caller):
            self.check_awaitable()

    def _leave_backlog(self) -> bool:
        self._is_in_backlog = False
        return workload_of(self.loop_state).remove_queued(self.future)

    def _end(self, result: Any = None, error: BaseException | None = None) -> None:
        future = self.future
        future.work = None
        if self._is_in_backlog:
            self._leave_backlog()
        if error is None:
            if not future.done():
                future.set_result(result)
        elif isinstance(error, asyncio.CancelledError):
            future.cancel()
        elif not future.done():
            future.set_exception(error)
        elif error is not self.refusal:
            about = self.loop_state.subject.about(self.spec.key)
            logger.error("%s: work failed after it was cancelled.", about, exc_info=error)
        self.close(result, error)


def submit(gate: Gate[Any], spec: JobSpec) -> asyncio.Future[Any]:
    spec.is_patient = spec.terms.timeout is None
    return Submission(gate, spec).future
