"""One job of a pool, and the events that are reported about it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from typing import Any

from keyedlock._api.events import Event, EventKind, EventQueue, new_event
from keyedlock._jobs.calls import call_holding
from keyedlock._kernel.awaits import Dependent
from keyedlock._kernel.request import Acquisition


class PoolJob(Dependent):
    """One piece of work. If its key is `None`, it waits for no other job.

    Attributes:
        context: The context variables that it runs with, or `None` once it can no longer be cancelled.
        number: Its sequence number, in order of arrival.
        task: Its task, from when it first has a worker.
        followers: The key's next jobs, if this job handles them in one batch with its own work.
        was_called: Whether the current attempt got as far as calling the user's function.
        is_to_blame: Whether its latest failure is its item's own, and not that of a hold or of the wiring.
        is_waiting: Whether it is waiting to begin an attempt, be that the first or a retry.
        waiting_since: When that wait began. It is kept only for `on_event`.
        failure_to_retry: The error of its last attempt, while it waits for the next.
        may_retry: Cleared at shutdown. A job that would have been retried is then cancelled instead.
        confirmations: For each hold that it has released, what to await for the backend's confirmation.
        work_result: The value and the error of its work, kept here while it awaits `confirmations`.
    """

    __slots__ = (
        "cancelled",
        "confirmations",
        "context",
        "failure_to_retry",
        "followers",
        "has_worker",
        "is_to_blame",
        "is_waiting",
        "key",
        "may_retry",
        "number",
        "task",
        "waiting_since",
        "was_called",
        "work_result",
    )

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.context: contextvars.Context | None = contextvars.copy_context()
        self.number = 0
        self.task: asyncio.Task[Any] | None = None
        self.followers: Sequence[PoolJob] = ()
        self.has_worker = self.cancelled = self.was_called = self.is_to_blame = False
        self.is_waiting = self.may_retry = True
        self.waiting_since: float | None = None
        self.failure_to_retry: Exception | None = None
        self.confirmations: tuple[Awaitable[None], ...] = ()
        self.work_result: tuple[Any, BaseException | None] | None = None

    @property
    def is_finished(self) -> bool:
        """Whether its work is over, even if the scheduler has not yet had the task's done callback."""
        task = self.task
        if self.work_result is not None:
            return True
        return task is not None and task.done() and not task.cancelled() and task.exception() is None

    @property
    def rank(self) -> int:
        """Its priority in `OldestFirst`, where the lowest rank runs first."""
        return self.number

    @property
    def user_key(self) -> Hashable:
        """The key to show in events and logs. A Kafka job's `key` also has the topic and the partition."""
        return self.key

    def run(self) -> Coroutine[Any, Any, Any]:
        """Return the coroutine for the job's task."""
        raise NotImplementedError

    def blocker(self) -> asyncio.Event | None:
        """Return `None` if an attempt may begin now, or else an event to wait for before checking again."""
        return None

    async def wait_until_unblocked(self) -> None:
        while (blocker := self.blocker()) is not None:
            await blocker.wait()

    async def call_and_release(self, hold: Acquisition[Any], fn: Callable[[Any], Awaitable[Any]]) -> Any:
        """Return `await fn(hold)`, and release the hold, which the caller has acquired.

        The backend's confirmation goes to `confirmations`. If it were awaited here, a cancellation during
        that wait would lose the result.
        """
        try:
            value = await call_holding(hold, fn, (hold,))
        except BaseException as error:
            if (loss := self._release(hold, error)) is not None:
                raise loss from error
            raise
        self._release(hold, None)
        return value

    def _release(self, hold: Acquisition[Any], error: BaseException | None) -> Exception | None:
        loss, confirmation = hold.exit(error)
        if confirmation is not None:
            self.confirmations += (confirmation,)
        return loss

    def arguments(self) -> tuple[Any, ...]:
        """Return what to call the user's function with, just before each attempt."""
        raise NotImplementedError

    def end(self, value: Any, error: BaseException | None) -> None:
        """Receive the result. It is called once, before the key's next job starts. Run no user code here."""
        raise NotImplementedError


class JobEvents:
    """Reports to `on_event`. Each attempt is `queued`, and then `abandoned`, or `acquired` and `released`."""

    def __init__(self, name: str | None, queue: EventQueue, loop: asyncio.AbstractEventLoop) -> None:
        self._name = name
        self._queue = queue
        self._now = loop.time

    # The scheduler calls these two half way through a change, so the hooks run on the next turn of the loop.

    def queued(self, job: PoolJob) -> None:
        for each in job, *job.followers:
            each.waiting_since = self._now()
            self._queue.post(new_event("queued", self._name, each.user_key), job.context)

    def ended(self, job: PoolJob, error: BaseException | None) -> None:
        if job.waiting_since is not None:
            reason = error if isinstance(error, Exception) else None
            self._queue.post(self._end_of_wait("abandoned", job, reason), job.context)

    # The job's own task, or the user's, calls the rest, so the hooks run at once.

    def acquired(self, job: PoolJob) -> float:
        """Report the start of an attempt. Return the time, which `released` takes as `acquired_at`."""
        for each in job, *job.followers:
            self._queue.tell(self._end_of_wait("acquired", each, None))
        return self._now()

    def released(self, job: PoolJob, acquired_at: float, error: BaseException | None) -> None:
        held = self._now() - acquired_at
        for each in job, *job.followers:
            self._queue.tell(new_event("released", self._name, each.user_key, held=held, error=error))

    def failed(self, kind: EventKind, key: Hashable, error: BaseException) -> None:
        self._queue.tell(new_event(kind, self._name, key, error=error))

    def _end_of_wait(self, kind: EventKind, job: PoolJob, error: Exception | None) -> Event[Any]:
        assert job.waiting_since is not None
        waited, job.waiting_since = self._now() - job.waiting_since, None
        return new_event(kind, self._name, job.user_key, waited=waited, error=error, was_queued=True)
