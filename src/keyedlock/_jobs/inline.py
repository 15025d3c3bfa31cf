"""A job that `run` carries out in its caller's task."""

import asyncio
from typing import Any

from keyedlock._api.errors import ExecutionCancelled
from keyedlock._holds.gate import Gate
from keyedlock._jobs.jobs import HoldingJob, JobSpec
from keyedlock._loop.cancellation import Interruption


class InlineJob(HoldingJob):
    """`cancel` interrupts the caller's task, and `run` turns that into `ExecutionCancelled`.

    Make it in that task, and await `run` straight away.
    """

    __slots__ = ("_cancelling", "_interruption")

    awaits_release = True

    def __init__(self, gate: Gate[Any], spec: JobSpec) -> None:
        super().__init__(gate, spec)
        self._task = asyncio.current_task()
        self._cancelling = 0 if self._task is None else self._task.cancelling()
        self._interruption: Interruption | None = None

    async def run(self) -> Any:
        try:
            result = await self._attempts()
        except BaseException as error:
            was_cancelled = self._interruption is not None and self._interruption.end(error)
            # A request that was turned away must not outstay its timeout.
            has_run = self.request is not None and self.request.fencing_token > 0
            confirmation = self.close()
            if confirmation is not None and has_run and isinstance(error, Exception):
                await confirmation
            if was_cancelled:
                raise self._cancelled() from error
            raise
        if (confirmation := self.close()) is not None:
            await confirmation
        return result

    def cancel(self) -> None:
        # Finished work keeps its result, even while its release is being confirmed.
        if self._task is not None and self._interruption is None and not self._has_result:
            self._interruption = Interruption(self._task, self._cancelling)
            self.refuse(self._cancelled())

    def abort(self, error: Exception) -> bool:
        self.refuse(self.loop_state.subject.relabel(error, self.spec.key))
        return False

    def _note_result(self) -> None:
        super()._note_result()
        if self._interruption is not None:
            self._interruption.end(None)

    def _cancelled(self) -> ExecutionCancelled:
        text = f"job {self.spec.job_id!r} was cancelled"
        return self.loop_state.subject.error(ExecutionCancelled, self.spec.key, text)
