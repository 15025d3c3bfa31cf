"""`enqueue`: a submitted job whose caller waits until the backend has its place."""

import asyncio
from typing import Any

from keyedlock._api.errors import ExecutionCancelled
from keyedlock._jobs.submissions import Submission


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
