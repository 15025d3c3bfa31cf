"""The future that stands for work which was handed in."""

import asyncio
from collections.abc import Awaitable, Collection, Generator
from contextvars import Context
from typing import Any, Protocol, TypeVar

from keyedlock._api.events import logger
from keyedlock._kernel.awaits import Awaited, Dependent
from keyedlock._loop.burst_log import BurstLog

T = TypeVar("T")


class FutureWork(Protocol):
    """The work behind a `WorkFuture`."""

    def withdraw(self) -> None:
        """Cancel the work, now that its future is cancelled."""

    def before_wait(self) -> Awaitable[object] | None:
        """Check that the running task can wait for the work. Return what to await first, if anything."""

    def depends_on(self) -> Collection[Awaited]:
        """See `Dependent`."""


class WorkFuture(asyncio.Future[T], Dependent):
    """Cancelling it withdraws the work on the spot. By the time of a done callback, it may have started.

    Attributes:
        work: Its maker sets this, and sets it to `None` when the work ends.
    """

    __slots__ = ("work",)

    work: FutureWork | None

    def cancel(self, msg: Any | None = None) -> bool:
        was_pending = super().cancel(msg)
        if was_pending and self.work is not None:
            self.work.withdraw()
        return was_pending

    def fail(self, error: BaseException, about: str, log: BurstLog) -> None:
        """Set the exception. If nobody awaits it, log it now, and not when the future is collected."""
        is_awaited = bool(self._callbacks)
        self.set_exception(error)
        if not is_awaited:
            # Two turns on, by when a caller that has only just submitted it will have had the error.
            loop = self.get_loop()
            loop.call_soon(loop.call_soon, self._log_if_unheard, about, log, context=Context())

    def _log_if_unheard(self, about: str, log: BurstLog) -> None:
        if self._log_traceback:  # asyncio's own note that nobody has retrieved the exception.
            message = "%s: a job failed, and nobody is awaiting it."
            log.warn("failed jobs that nobody awaits", message, about, error=self.exception())

    def depends_on(self) -> Collection[Awaited]:
        return () if self.work is None else self.work.depends_on()

    def __await__(self) -> Generator[Any, None, T]:
        if self.work is not None and not self.done() and (first := self.work.before_wait()) is not None:
            return self._after(first).__await__()
        return super().__await__()

    async def _after(self, first: Awaitable[object]) -> T:
        try:
            await first
        except asyncio.CancelledError:
            self.cancel()  # As when any task that awaits a future is cancelled.
            raise
        return await self


def log_dropped(label: str, queued: int, started: Collection[BaseException | None]) -> None:
    """Say how much work the end of the event loop has cancelled, if any.

    `started` has an item for each job that had started: the failure that it was waiting to retry, if any.
    """
    failures = [error for error in started if error is not None]
    counts = {
        "queued jobs never ran": queued,
        "running jobs were cut short": len(started) - len(failures),
        "failed jobs were not retried": len(failures),
    }
    if losses := ", ".join(f"{count} {what}" for what, count in counts.items() if count):
        message = "%s: the event loop ended, or its tasks were cancelled: %s. Await aclose() before that."
        logger.warning(message, label, losses, exc_info=failures[0] if failures else None)
