"""`enqueue`: a submitted job whose caller waits until the backend has its place."""

import asyncio
import dataclasses
from typing import Any

from keyedlock._api.errors import ExecutionCancelled
from keyedlock._jobs.jobs import JobSpec, Submission
from keyedlock._kernel.factory import RequestFactory
from keyedlock._layers.chain import SEND_ALL, Chain
from keyedlock._layers.parts import ChainTerms


class _EnqueuedJob(Submission):
    """It is patient only once it has a place. Until then, its caller is there to hear of an outage.

    Attributes:
        answered: Done once it has a place, or has ended without one.
    """

    __slots__ = ("answered",)

    def __init__(self, factory: RequestFactory[Any], spec: JobSpec) -> None:
        terms = spec.terms
        self.answered: asyncio.Future[None] = factory.states.get().loop.create_future()
        # One slot lets only one request reach the outer, so the others need not be held back here.
        if isinstance(terms, ChainTerms) and terms.share and terms.limits.slots == 1:
            spec.terms = dataclasses.replace(terms, share=SEND_ALL)
        super().__init__(factory, spec, False)

    def on_blocked(self, source: object) -> None:
        # A chain is also told to wait when one ahead of it is, which may be before its own ticket arrives.
        if not isinstance(source, Chain) or source.terms.share != SEND_ALL or source.was_blocked:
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
