"""What a pool has on one event loop."""

from collections.abc import Callable, Hashable

from keyedlock._api.errors import NO_KEY, Closed
from keyedlock._loop.cancellation import unwinding
from keyedlock._pool.attempts import Runner


class PoolState:
    """A pool's jobs, and whether it takes more.

    Attributes:
        reader_stops: For each stream that is reading, the function that stops it.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler = runner.scheduler
        self.reader_stops: set[Callable[[], None]] = set()
        self._closed = self._aborted = False

    @property
    def refuses_caller(self) -> bool:
        """Whether the pool is closed to the current task. While it drains, its own jobs may add work."""
        return self._closed and (self._aborted or not self.scheduler.called_from_job())

    def closed_error(self, text: str, key: Hashable = None) -> Closed:
        return self.scheduler.subject.error(Closed, NO_KEY if key is None else key, text)

    def close(self) -> None:
        self._closed = True
        while self.reader_stops:
            self.reader_stops.pop()()

    def abort(self) -> None:
        self.close()
        self._aborted = True
        self.scheduler.abort()

    async def abort_and_wait(self) -> None:
        self.abort()
        with unwinding():
            await self.scheduler.drain()
