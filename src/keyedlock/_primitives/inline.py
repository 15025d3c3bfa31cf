"""A job that `run` carries out in its caller's task."""

import asyncio
from typing import Any

from keyedlock._core.errors import ExecutionCancelled
from keyedlock._primitives.calls import call_holding
from keyedlock._primitives.interruption import Interruption, is_being_cancelled
from keyedlock._primitives.jobs import Job


class InlineJob(Job):
    """`cancel` interrupts the caller's task, and `run` turns that into `ExecutionCancelled`."""

    __slots__ = ("_backoff", "_cancelling", "_has_result", "_interruption", "_task")

    async def run(self) -> Any:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancelling = task, task.cancelling()
        self._interruption: Interruption | None = None
        self._backoff: asyncio.Event | None = None
        self._has_result = False
        self.open()
        try:
            result = await self._attempt_until_done()
        except BaseException as error:
            was_cancelled = self._interruption is not None and self._interruption.end(error)
            # A request that was turned away must not outstay its timeout.
            has_run = self.ticket is not None and self.ticket.fencing_token > 0
            confirmation = self.close()
            if confirmation is not None and has_run and isinstance(error, Exception):
                await confirmation
            if was_cancelled:
                text = f"job {self.call.job_id!r} was cancelled"
                raise self.session.error(ExecutionCancelled, self.call.key, text) from error
            raise
        if (confirmation := self.close()) is not None:
            await confirmation
        return result

    def cancel(self) -> None:
        # Finished work keeps its result, even while its release is being confirmed.
        if self._interruption is None and not self._has_result:
            self._interruption = Interruption(self._task, self._cancelling)
            self.refuse(self.session.error(ExecutionCancelled, self.call.key, "the job was cancelled"))

    def abort(self, error: Exception) -> bool:
        self.refuse(self.session.relabel(error, self.call.key))
        return False

    def refuse(self, error: Exception) -> None:
        super().refuse(error)
        if self._backoff is not None:
            self._backoff.set()

    async def _attempt_until_done(self) -> Any:
        call = self.call
        while True:
            own_error: Exception | None = None
            cancelling = self._task.cancelling()
            try:
                async with (ticket := self.next_ticket()):
                    try:
                        result = await call_holding(ticket, call.fn, call.args)
                    except Exception as error:
                        own_error = None if is_being_cancelled(self._task, cancelling, error) else error
                        raise
                    self._has_result = True
                    if self._interruption is not None:
                        self._interruption.end(None)
                return result
            except Exception as error:
                delay = self.retry_delay(error) if error is own_error else None
                if delay is None:
                    self.explain(error)
                    raise
            self._backoff = asyncio.Event()
            timer = self.session.loop.call_later(delay, self._backoff.set)
            try:
                await self._backoff.wait()
            finally:
                timer.cancel()
