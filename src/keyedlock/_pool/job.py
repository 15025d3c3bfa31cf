"""One job of a pool, and the events that are reported about it."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from typing import Any

from keyedlock._api.events import Event, EventKind, EventQueue, new_event
from keyedlock._jobs.calls import call_holding
from keyedlock._kernel.request import Acquisition


class PoolJob:
    """One piece of work. A key of `None` is ordered with nothing.

    Attributes:
        context: The context variables that it runs with, or `None` once it can no longer be cancelled.
        number: Its place in the order of arrival.
        task: Its task, from when it first has a worker.
        followers: The jobs after it on its key that it does along with its own work.
        was_called: Whether the current attempt got as far as calling the user's function.
        is_waiting: Whether it has yet to begin its first attempt, or its next one.
        waiting_since: When that wait began. It is kept only for `on_event`.
        may_retry: If this is cleared, the job is cancelled where it would have waited to retry.
        confirmations: The backends' answers to the releases of its holds.
        ending: Its value and its error, while it waits only for `confirmations`.
    """

    __slots__ = (
        "cancelled",
        "confirmations",
        "context",
        "ending",
        "followers",
        "has_worker",
        "is_waiting",
        "key",
        "may_retry",
        "number",
        "task",
        "waiting_since",
        "was_called",
    )

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.context: contextvars.Context | None = contextvars.copy_context()
        self.number = 0
        self.task: asyncio.Task[Any] | None = None
        self.followers: Sequence[PoolJob] = ()
        self.has_worker = self.cancelled = self.was_called = False
        self.is_waiting = self.may_retry = True
        self.waiting_since: float | None = None
        self.confirmations: tuple[Awaitable[None], ...] = ()
        self.ending: tuple[Any, BaseException | None] | None = None

    @property
    def is_finished(self) -> bool:
        """Whether its work is over. The scheduler hears of a task's end only on the next turn of the loop."""
        task = self.task
        if self.ending is not None:
            return True
        return task is not None and task.done() and not task.cancelled() and task.exception() is None

    @property
    def rank(self) -> int:
        """Where the oldest job goes first, the one with the lowest rank does."""
        return self.number

    @property
    def users_key(self) -> Hashable:
        """The key as the user knows it."""
        return self.key

    def run(self) -> Coroutine[Any, Any, Any]:
        raise NotImplementedError

    def held_up(self) -> asyncio.Event | None:
        """If no attempt may begin now, return what to wait for before asking again."""
        return None

    async def until_it_may_begin(self) -> None:
        while (obstacle := self.held_up()) is not None:
            await obstacle.wait()

    async def call_and_release(self, hold: Acquisition[Any], fn: Callable[[Any], Awaitable[Any]]) -> Any:
        """Return `await fn(hold)`, and end the hold, which has started.

        The confirmation is kept for later, as a cancellation while it was awaited would lose the result.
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
        """Take the result, once, before the key passes on. This must not run user code."""
        raise NotImplementedError


class JobEvents:
    """Each attempt is `queued`, and then either `abandoned`, or `acquired` and `released`."""

    def __init__(self, name: str | None, queue: EventQueue, loop: asyncio.AbstractEventLoop) -> None:
        self._name = name
        self._queue = queue
        self._now = loop.time

    # The scheduler may be half way through a change, so these wait for the next turn of the loop.

    def queued(self, job: PoolJob) -> None:
        for each in job, *job.followers:
            each.waiting_since = self._now()
            self._queue.post(new_event("queued", self._name, each.users_key), job.context)

    def ended(self, job: PoolJob, error: BaseException | None) -> None:
        if job.waiting_since is not None:
            reason = error if isinstance(error, Exception) else None
            self._queue.post(self._end_of_wait("abandoned", job, reason), job.context)

    # These come from the job's own task, or from the caller's.

    def acquired(self, job: PoolJob) -> float:
        """Return the time, for `released`."""
        for each in job, *job.followers:
            self._queue.tell(self._end_of_wait("acquired", each, None))
        return self._now()

    def released(self, job: PoolJob, acquired_at: float, error: BaseException | None) -> None:
        held = self._now() - acquired_at
        for each in job, *job.followers:
            self._queue.tell(new_event("released", self._name, each.users_key, held=held, error=error))

    def failed(self, kind: EventKind, key: Hashable, error: BaseException) -> None:
        self._queue.tell(new_event(kind, self._name, key, error=error))

    def _end_of_wait(self, kind: EventKind, job: PoolJob, error: Exception | None) -> Event[Any]:
        assert job.waiting_since is not None
        waited, job.waiting_since = self._now() - job.waiting_since, None
        return new_event(kind, self._name, job.users_key, waited=waited, error=error, was_queued=True)
