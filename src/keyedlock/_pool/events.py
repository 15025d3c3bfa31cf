"""What a pool tells `on_event` about its jobs."""

import asyncio
from collections.abc import Hashable
from typing import Any

from keyedlock._api.events import Event, EventKind, EventQueue, new_event
from keyedlock._pool.job import PoolJob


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
