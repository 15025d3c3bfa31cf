"""Work that runs in a task of its own once it is admitted."""

import asyncio
import contextvars
from collections.abc import Generator
from typing import Any, TypeVar

from keyedlock._core.errors import Deadlock, QueueFull
from keyedlock._core.loops import PerLoop
from keyedlock._primitives.actors import actor_of
from keyedlock._primitives.calls import call_holding
from keyedlock._primitives.deadlock import blocks_ticket, lasts
from keyedlock._primitives.interruption import is_being_cancelled
from keyedlock._primitives.jobs import Call, Job
from keyedlock._primitives.session import Session
from keyedlock._primitives.ticket import DONE, WAITING, Ticket

T = TypeVar("T")


class SubmittedFuture(asyncio.Future[T]):
    """Cancelling it withdraws the work on the spot, where a done callback would be a loop turn late."""

    submission: "Submission | None" = None

    def cancel(self, msg: Any | None = None) -> bool:
        if not super().cancel(msg):
            return False
        if self.submission is not None:
            self.submission.stop()
        return True

    def __await__(self) -> Generator[Any, None, T]:
        if self.submission is not None and not self.done() and self.submission.needs_running_task():
            return self._unless_deadlocked(self.submission).__await__()
        return super().__await__()

    async def _unless_deadlocked(self, submission: "Submission") -> T:
        try:
            if await lasts(submission.needs_running_task):
                submission.check_awaitable()
        except asyncio.CancelledError:
            self.cancel()  # As when any task that awaits a future is cancelled.
            raise
        return await self


class Submission(Job):
    """Is its tickets' `Waker`: an admission starts the task, and the task's end releases the key."""

    __slots__ = ("_backoff", "_context", "_is_spawning", "_own_error", "_task", "future")

    def __init__(self, sessions: PerLoop[Session], call: Call) -> None:
        """Take a place in the queue, or raise and leave nothing behind."""
        super().__init__(sessions, call)
        self._context = contextvars.copy_context()
        self._task: asyncio.Task[Any] | None = None
        self._backoff: asyncio.TimerHandle | None = None
        self._own_error: BaseException | None = None
        self._is_spawning = False
        self.open()
        self.future: SubmittedFuture[Any] = SubmittedFuture(loop=self.session.loop)
        self.future.submission = self
        try:
            ticket = self.next_ticket()
            ticket.enter(self.session, self)
            if ticket.state is WAITING:
                self.session.backlog.add(self.future)
            elif isinstance(ticket.error, QueueFull):
                self.future.result()  # Raises it at the call, where a producer can slow down.
        except BaseException:
            self.close()
            raise
        finally:
            self.session.deliver_events()

    @property
    def is_waiting(self) -> bool:
        return self.ticket is not None and self.ticket.state is WAITING

    def needs_running_task(self) -> bool:
        """Say whether the running task would wait for this work for ever."""
        is_own = self._task is not None and self._task is asyncio.current_task()
        return is_own or (self.ticket is not None and self.is_waiting and blocks_ticket(self.ticket))

    def check_awaitable(self) -> None:
        if self.needs_running_task():
            text = "this task awaits work that cannot end until the task releases the key"
            raise self.session.error(Deadlock, self.call.key, text)

    def cancel(self) -> None:
        # A function that has returned keeps its result, though its done callback is still to run.
        if self._task is None or not self._task.done():
            self.future.cancel()

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            return
        if self.ticket is not None:
            self.ticket.finish(asyncio.CancelledError())
        self._end(error=asyncio.CancelledError())

    def abort(self, error: Exception) -> bool:
        self.refuse(self.session.relabel(error, self.call.key))
        if self._task is not None and self.ticket is not None and self.ticket.started:
            self._task.cancel()
        return self._task is not None

    def refuse(self, error: Exception) -> None:
        super().refuse(error)
        if self._backoff is not None:
            self._end(error=error)

    def done(self) -> bool:
        return self._task is not None

    def set_result(self, result: None, /) -> None:
        ticket = self.ticket
        assert ticket is not None
        if ticket.state is DONE:
            self._end(error=ticket.error)
            return
        self._is_spawning = True
        self._task = self._context.run(self.session.loop.create_task, self._work(ticket))
        self._is_spawning = False
        self._task.add_done_callback(self._on_task_done, context=self._context)

    async def _work(self, ticket: Ticket[Any]) -> Any:
        if self._is_spawning:
            # An eager task factory would run the user's code inside someone's release.
            await asyncio.sleep(0)
        if self.session.backlog.is_cancelling(self.future):
            raise asyncio.CancelledError
        self.session.backlog.discard(self.future)
        task = asyncio.current_task()
        ticket.start(task, actor_of(task))
        try:
            return await call_holding(ticket, self.call.fn, self.call.args)
        except BaseException as error:
            self._own_error = None if is_being_cancelled(task, 0, error) else error
            if (loss := ticket.end_interruption(error)) is not None:
                raise loss from error
            raise

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        # Here and not in `_work`, as a task that is cancelled before its first step runs no `finally`.
        error: BaseException | None = asyncio.CancelledError() if task.cancelled() else task.exception()
        own_error, self._own_error, self._task = self._own_error, None, None
        assert self.ticket is not None
        self.ticket.finish(error)
        if error is None:
            self._end(result=task.result())
        elif own_error is error and not self.future.done():
            self._retry_or_end(error)
        else:
            self._end(error=error)
        self.session.deliver_events()

    def _retry_or_end(self, error: BaseException) -> None:
        try:
            delay = self.retry_delay(error)
        except Exception as policy_error:
            policy_error.__context__, error, delay = error, policy_error, None
        if delay is None:
            self._end(error=error)
        elif not self.future.done():
            self._backoff = self.session.loop.call_later(delay, self._attempt_again)
            self.session.backlog.add(self.future)

    def _attempt_again(self) -> None:
        self._backoff = None
        try:
            self.next_ticket().enter(self.session, self)
        except Exception as error:
            self._end(error=error)

    def _end(self, result: Any = None, error: BaseException | None = None) -> None:
        if self._backoff is not None:
            self._backoff.cancel()
        future = self.future
        future.submission = None
        self.session.backlog.discard(future)
        if isinstance(error, asyncio.CancelledError):
            future.cancel()
        elif future.done():
            if error is not None and error is not self.refusal:
                self.session.log_unheard(self.call.key, error)
        elif error is None:
            future.set_result(result)
        else:
            self.explain(error)
            future.set_exception(error)
        self.close(result, error)
