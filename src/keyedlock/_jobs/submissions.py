"""A job of `submit`: it has a future and a task of its own."""

import asyncio
from collections.abc import Awaitable, Collection
from contextvars import copy_context
from types import CoroutineType
from typing import Any

from keyedlock._api.errors import (
    Closed,
    Deadlock,
    ExecutionCancelled,
    QueueFull,
    show_key,
)
from keyedlock._api.events import logger
from keyedlock._jobs.calls import expose, require_awaitable
from keyedlock._jobs.executions import note_result
from keyedlock._jobs.futures import WorkFuture, log_dropped
from keyedlock._jobs.jobs import Job
from keyedlock._kernel.awaits import Awaited, Dependent
from keyedlock._kernel.blocks import is_in_block, still_deadlocked
from keyedlock._kernel.request import HELD, WAITING, LoopState
from keyedlock._loop.cancellation import ShutdownSentinel, is_cancelling


class Backlog:
    """One primitive's jobs that have no task yet. Cancels and reports those left at the loop's end."""

    def __init__(self, here: LoopState) -> None:
        self._queued: dict[Submission, None] = {}
        self._sentinel = ShutdownSentinel(here.loop, "keyedlock backlog", self._cancel_queued)
        self._label = here.subject.label
        self._all_work = here.other_work

    def add_queued(self, job: "Submission") -> None:
        self._queued[job] = None
        self._sentinel.start()

    def remove_queued(self, job: "Submission") -> bool:
        """Forget that the work was queued. Return whether it may start."""
        may_start = not self._sentinel.loop_is_ending
        if not may_start and job.is_owed:
            self.report_losses()
        del self._queued[job]
        if not self._queued:
            self._sentinel.stop()
        return may_start

    def report_losses(self) -> None:
        """Log one line for all the jobs that the loop's end has cancelled, though they end one by one."""
        dropped = self._queued if self._sentinel.loop_is_ending else ()
        lost = [
            job
            for job in self._all_work
            if isinstance(job, Submission) and job.loop_state.other_work is self._all_work
            if job.is_owed and (job.is_cancelling or job in dropped)
        ]
        for job in lost:
            job.is_reported = True
        started = [job.failure_to_retry for job in lost if job.has_started]
        log_dropped(self._label, len(lost) - len(started), started)

    def _cancel_queued(self) -> None:
        self.report_losses()
        # Last first, so that withdrawing one does not admit the one behind it.
        for job in list(self._queued)[::-1]:
            job.future.cancel()


async def _raise(error: Exception) -> None:
    raise error


class Submission(Job, Dependent):
    """A job with a task of its own, which it starts only once its first hold is granted."""

    __slots__ = ("_context", "_forget_wait", "_is_in_backlog", "_is_spawning", "future", "is_reported")

    awaits_release = False
    may_be_patient = True  # Nobody is there to ask again after an outage.

    def enter(self) -> asyncio.Future[Any]:
        """Take a place in the queue, or raise and leave nothing behind. Call this at once on a new job."""
        here = self.loop_state
        self._context = copy_context()
        self._is_spawning = self._is_in_backlog = self.is_reported = False
        future: WorkFuture[Any] = WorkFuture(loop=here.loop)
        self.future, future.work = future, self
        try:
            if self.refusal is not None:
                raise self.refusal
            request = self._factory.request
            self.hold = hold = request(self.key, self.terms)
            hold.enter(here, self, True)
            if self._task is not None:
                return future
            if hold.request.state is WAITING:
                self._is_in_backlog = True
                here.extension(Backlog).add_queued(self)
                self._forget_wait = here.watch_wait(hold, self.future) if is_in_block() else None
            elif isinstance(hold.request.error, QueueFull):
                self.future.result()  # Raises it at the call, where a producer can slow down.
        except BaseException:
            self.close()
            raise
        finally:
            if here.events is not None:
                here.events.deliver()
        return future

    @property
    def is_waiting(self) -> bool:
        return self.hold is not None and self.hold.request.state is WAITING

    @property
    def is_owed(self) -> bool:
        """Whether its loss would be news: neither its owner nor `aclose` ended it, and no log has told."""
        return not (self.future.done() or self.is_reported or isinstance(self.refusal, Closed))

    @property
    def is_cancelling(self) -> bool:
        return is_cancelling(self._task)

    @property
    def has_started(self) -> bool:
        return self._own_error is not None or (self.hold is not None and self.hold.request.started)

    @property
    def failure_to_retry(self) -> BaseException | None:
        return None if self._is_calling else self._own_error

    def check_awaitable(self) -> None:
        if self._needs_caller():
            text = "this task awaits work that cannot end until the task releases the key"
            raise self.loop_state.subject.error(Deadlock, self.key, text)

    def cancel(self) -> None:
        if not self._has_result:
            self.future.cancel()

    def abort(self, error: Exception) -> bool:
        super().abort(error)
        if self._task is not None and self._is_running():
            self._task.cancel()
        return self._task is not None

    # The future's side: see `FutureWork`.

    def withdraw(self) -> None:
        hold = self.hold
        if self._task is not None:
            self._task.cancel()
        # A function that is running keeps its key, and its id, until it has ended.
        if hold is not None and not self._is_running():
            hold.finish(asyncio.CancelledError())
            self._end(asyncio.CancelledError())

    def before_wait(self) -> Awaitable[None] | None:
        return self._raise_if_deadlocked() if self._needs_caller() else None

    def depends_on(self) -> Collection[Awaited]:
        return () if self._task is None else (self._task,)

    def name_of_task(self, task: asyncio.Task[Any]) -> str:
        return f"job {show_key(self.key)} of {self.loop_state.subject.label}"

    # The first hold's side: see `Observer`.

    @property
    def caller(self) -> asyncio.Future[Any]:
        return self.future

    def on_granted(self, source: object) -> None:
        here, context = self.loop_state, self._context
        loop = here.loop
        if loop.get_task_factory() is None:
            task = asyncio.Task(self._work(), loop=loop, name=here.subject.label, context=context)
        else:
            self._is_spawning = True
            work = self._work()
            try:
                task = context.run(loop.create_task, work)  # A factory need not accept `context`.
            except Exception as error:
                work.close()
                # Ending the job here would grant the next one, and so recurse through the whole queue.
                task = asyncio.Task(_raise(error), loop=loop)
            self._is_spawning = False
        self._task = task
        # A task that is cancelled before its first step runs no `except`.
        task.add_done_callback(self, context=context)

    def on_end(self, source: object, error: BaseException | None) -> None:
        if self._task is None:
            self._end(error)

    async def _work(self) -> None:
        if self._is_spawning:
            # An eager task factory would run the user's code inside someone's release.
            await asyncio.sleep(0)
        if self._is_in_backlog and not self._leave_backlog():
            raise asyncio.CancelledError
        task, hold, fn = self._task, self.hold, self.fn
        assert task is not None
        assert hold is not None
        try:
            if self.retry is not None:
                result = await self._attempts()
            else:
                # The one attempt is made here, as two more coroutines would add a tenth to a short job.
                hold.observer = None
                hold.start(task)
                self._is_calling = True
                try:
                    expose(hold)
                    pending = fn(*self.args)
                    if type(pending) is not CoroutineType:
                        require_awaitable(hold, fn, pending)
                    result = await pending
                except BaseException as error:
                    self._is_calling = False
                    if (loss := hold.exit(error)[0]) is not None:
                        raise loss from error
                    raise
                self._has_result = True
                if self.loop_state.watchers:
                    note_result(hold.request, result)
                hold.exit(None)
        except Exception as error:
            self._end(error)
        else:
            future = self.future
            future.work = None
            if not future.done():
                future.set_result(result)
            self.close()
        task.remove_done_callback(self)  # It would cost a fifth of the whole job.

    def __call__(self, task: asyncio.Task[None]) -> None:
        """End a job whose task has ended without doing so. This is the task's done callback."""
        here = self.loop_state
        try:
            error = task.exception()
        except asyncio.CancelledError as cancellation:
            error = asyncio.CancelledError()  # The caught one refers to this frame, which would be a cycle.
            if self.is_owed and self.is_cancelling:
                here.extension(Backlog).report_losses()
            elif self.is_owed:  # The function awaited something that was cancelled.
                error = here.subject.error(ExecutionCancelled, self.key, "the job was cancelled from within")
                error.__cause__ = cancellation
        if self.hold is not None:
            self.hold.exit(error)
        self._end(error)

    def _may_retry(self, error: Exception) -> bool:
        return super()._may_retry(error) and not self.future.done()

    def _is_running(self) -> bool:
        """Say whether the function is starting or running. It may have released its hold early."""
        return self._is_calling or (self.hold is not None and self.hold.request.state is HELD)

    def _needs_caller(self) -> bool:
        """Say whether the running task would wait for this work for ever."""
        if self._task is not None and self._task is asyncio.current_task():
            return True
        return (
            self.hold is not None and self.is_waiting and bool(self.hold.caller_in_the_way(self.loop_state))
        )

    async def _raise_if_deadlocked(self) -> None:
        if await still_deadlocked(self._needs_caller):
            self.check_awaitable()

    def _leave_backlog(self) -> bool:
        self._is_in_backlog = False
        if self._forget_wait is not None:
            self._forget_wait()
            self._forget_wait = None
        return self.loop_state.extension(Backlog).remove_queued(self)

    def _end(self, error: BaseException | None) -> None:
        """End a job that has no result."""
        future = self.future
        future.work = None
        if self._is_in_backlog:
            self._leave_backlog()
        if error is None or isinstance(error, asyncio.CancelledError):
            future.cancel()
        elif not future.done():
            here = self.loop_state
            future.fail(error, here.subject.about(self.key), here.report.log)
        elif error is not self.refusal:
            about = self.loop_state.subject.about(self.key)
            logger.error("%s: work failed after it was cancelled.", about, exc_info=error)
        self.close(error)


class EnqueuedJob(Submission):
    """It is patient only once it has a place. Until then, its caller is there to hear of an outage.

    Attributes:
        answered: Done once it has a place, or has ended without one.
    """

    __slots__ = ("answered",)

    may_be_patient = False
    wants_place = True

    async def enqueue(self) -> asyncio.Future[Any]:
        """Return the future once the job has a place. If this raises, the function never starts."""
        self.answered: asyncio.Future[None] = self.loop_state.loop.create_future()
        self.enter()
        try:
            await self.answered
        except asyncio.CancelledError:
            self.future.cancel()
            raise
        if self.future.cancelled():
            raise self.loop_state.subject.error(
                ExecutionCancelled, self.key, "the job was cancelled before it was queued"
            )
        if self.future.done():
            self.future.result()  # It has had no turn to run, so this raises why it was turned away.
        return self.future

    def on_blocked(self, source: object) -> None:
        self._wake_caller()

    def on_granted(self, source: object) -> None:
        # The caller wakes first, so that if it is cancelled, it withdraws the job before the function starts.
        self._wake_caller()
        super().on_granted(source)

    def on_end(self, source: object, error: BaseException | None) -> None:
        self._wake_caller()
        super().on_end(source, error)

    def _wake_caller(self) -> None:
        if not self.answered.done():
            self.is_patient = self.terms.timeout is None
            self.answered.set_result(None)
