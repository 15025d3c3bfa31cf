"""`enqueue`: a submitted job whose caller waits until the backend has its place."""

import asyncio
from typing import Any

from keyedlock._api.errors import ExecutionCancelled
from keyedlock._jobs.jobs import JobSpec, Submission
from keyedlock._kernel.factory import RequestFactory


class _EnqueuedJob(Submission):
    """It is patient only once it has a place. Until then, its caller is there to hear of an outage.

    Attributes:
        answered: Done once it has a place, or has ended without one.
    """

    __slots__ = ("answered",)

    wants_place = True

    def __init__(self, factory: RequestFactory[Any], spec: JobSpec) -> None:
        self.answered: asyncio.Future[None] = factory.states.get().loop.create_future()
        super().__init__(factory, spec, False)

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
            self.is_patient = self.spec.terms.timeout is None
            self.answered.set_result(None)


async def enqueue(factory: RequestFactory[Any], spec: JobSpec) -> asyncio.Future[Any]:
    """Queue a job, and return its future once it has a place. If this raises, the function never starts."""
    job = _EnqueuedJob(factory, spec)
    try:
        await job.answered
    except asyncio.CancelledError:
        job.future.cancel()
        raise
    if job.future.cancelled():
        raise factory.subject.error(
            ExecutionCancelled, spec.key, "the job was cancelled before it was queued"
        )
    if job.future.done():
        job.future.result()  # It has had no turn to run, so this raises why it was turned away.
    return job.future
