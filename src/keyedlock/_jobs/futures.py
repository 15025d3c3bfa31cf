"""The future that stands for work which was handed in."""

import asyncio
from collections.abc import Awaitable, Generator
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class FutureWork(Protocol):
    """The work behind a `WorkFuture`."""

    def withdraw(self) -> None:
        """Cancel the work, now that its future is cancelled."""

    def before_wait(self) -> Awaitable[object] | None:
        """Check that the running task can wait for the work. Return what to await first, if anything."""


class WorkFuture(asyncio.Future[T]):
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
