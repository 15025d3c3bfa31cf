"""The jobs of one call to `stream`."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

from keyedlock._api.errors import NO_KEY, Closed, ExecutionCancelled
from keyedlock._api.events import logger
from keyedlock._api.keys import check_key
from keyedlock._loop.cancellation import unwinding
from keyedlock._pool.attempts import Function
from keyedlock._pool.job import PoolJob
from keyedlock._pool.outcomes import Done, Failed, skipped
from keyedlock._pool.state import PoolState


@dataclass(eq=False, slots=True)
class _KeyItems:
    """One key's items that were read and not yet yielded.

    Attributes:
        unreported: Those whose outcome has to wait, for itself or for an earlier one, in order.
        failure: The latest error that makes the key skip.
        skips_through: The last `serial` that is skipped. `None` while the failure has not been yielded.
    """

    unreported: deque["_StreamJob"] = field(default_factory=deque)
    unyielded: int = 0
    failure: Exception | None = None
    skips_through: int | None = 0


class Stream:
    """A context manager that reads items in a task of its own, and gives an iterator of their outcomes."""

    def __init__(
        self,
        open_state: Callable[[], PoolState],
        items: AsyncIterable[Any],
        fn: Function,
        key: Callable[[Any], Hashable],
        *,
        skips: bool,
    ) -> None:
        self._open_state = open_state
        self._items = items
        self._fn = fn
        self._key = key
        self._skips = skips
        self._read = self._unyielded = 0
        self._by_key: dict[Hashable, _KeyItems] = {}
        self._unfinished: dict[_StreamJob, None] = {}
        self._reported: deque[_StreamJob] = deque()
        self._listeners: list[asyncio.Future[None]] = []
        self._yielded = asyncio.Event()
        self._reader: asyncio.Task[None] | None = None
        self._last_word: BaseException | None = None
        self._is_left = self._is_reading = self._reader_is_done = self._source_failed = False

    async def __aenter__(self) -> Self:
        state = self._open_state()
        if self._reader is not None:
            raise RuntimeError(f"{state.scheduler.subject.label}: a stream can be entered only once.")
        self._state, self._runner, self._scheduler = state, state.runner, state.scheduler
        self._callers_keys = state.runner.keys_of_caller()
        # Not `create_task`: an eager task factory would start reading before we are ready.
        reader = self._reader = asyncio.Task(self._read_all(), name=self._scheduler.subject.label)
        reader.add_done_callback(self._on_reader_done)
        if not state.scheduler.called_from_job():  # Closing waits for a job's stream, as for the job.
            state.reader_stops.add(self._stop_reading)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_left = True
        self._stop_reading()
        is_gentle = kind is None or issubclass(kind, Exception)
        try:
            if is_gentle:
                for job in self._unfinished:
                    job.may_retry = False
                self._scheduler.cancel(job for job in self._unfinished if job.is_waiting)
                await self._until_quiet()
        finally:
            self._scheduler.cancel(self._unfinished)
            if kind is not GeneratorExit:
                with unwinding():
                    await self._until_quiet()
            if self._source_failed and self._last_word is not None:
                message = "%s: a stream's source failed, and the block was left without that error."
                logger.error(message, self._scheduler.subject.label, exc_info=self._last_word)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Done[Any, Any] | Failed[Any]:
        while not self._reported or self._is_left:
            if self._is_left:
                raise StopAsyncIteration
            if self._is_quiet:
                last_word, self._last_word = self._last_word, None
                raise StopAsyncIteration if last_word is None else last_word
            await self._next_change(sees_deadlock=bool(self._unfinished))
        job = self._reported.popleft()
        assert job.outcome is not None
        self._unyielded -= 1
        self._yielded.set()
        if job.key is not None:
            same_key = self._by_key[job.key]
            same_key.unyielded -= 1
            if job.starts_skipping:
                same_key.skips_through = self._read
            if not same_key.unyielded:
                del self._by_key[job.key]
        return job.outcome

    def start(self, job: "_StreamJob") -> Coroutine[Any, Any, Any]:
        same_key = self._by_key.get(job.key)
        if same_key and same_key.failure and job.serial <= (same_key.skips_through or job.serial):
            job.is_skipped = True
            return skipped(self._scheduler.subject, job.key, same_key.failure)
        return self._runner.run(job, self._fn)

    def record(self, job: "_StreamJob", value: Any, error: BaseException | None) -> None:
        del self._unfinished[job]
        if job.cancelled or self._is_left:
            self._runner.log_unheard(job, error)
            error = self._scheduler.subject.error(Closed, job.key, "the pool was closed before this was done")
        if error is None:
            self._report(job, Done(job.item, value))
            return
        failure = self._runner.as_exception(job, error)
        if self._skips and job.key is not None and not job.is_skipped and not job.cancelled:
            same_key = self._by_key[job.key]
            same_key.failure, same_key.skips_through, job.starts_skipping = failure, None, True
        self._report(job, Failed(job.item, failure))

    @property
    def _is_quiet(self) -> bool:
        return self._reader_is_done and not self._unfinished

    async def _read_all(self) -> None:
        items = aiter(self._items)
        self._is_reading = True
        try:
            await self._read_from(items)
        except asyncio.CancelledError as error:
            if self._is_reading:  # So it was not we who cancelled.
                text = "the stream's source was cancelled from within"
                raise self._scheduler.subject.error(ExecutionCancelled, NO_KEY, text) from error
            raise
        finally:
            self._is_reading = False
            # Cancelling ends a generator only if it is being waited for, which is a matter of chance.
            if isinstance(items, AsyncGenerator):
                await items.aclose()

    def _stop_reading(self) -> None:
        """Cancel the reader at most once, and only where that cannot cut the source's cleanup short."""
        if self._is_reading and self._reader is not None:
            self._is_reading = False
            self._reader.cancel()

    async def _read_from(self, items: AsyncIterator[Any]) -> None:
        scheduler = self._scheduler
        while not self._is_left and not self._state.refuses_caller:
            # Outcomes that nobody has taken count too, or a slow loop over them would use unbounded memory.
            while self._unyielded >= scheduler.max_pending:
                self._yielded.clear()
                await self._yielded.wait()
            if not scheduler.has_room:
                await scheduler.add_when_room(())
            try:
                item = await anext(items)
            except StopAsyncIteration:
                return
            if job := self._make_job(item):
                await scheduler.add_when_room((job,))
        self._is_reading = False
        raise asyncio.CancelledError

    def _make_job(self, item: Any) -> "_StreamJob | None":
        """Return the item's job, unless the item has failed already."""
        key, failure = None, None
        try:
            found = self._key(item)
            check_key(self._scheduler.subject.label, found, allow_empty=True)
            key = found
        except Exception as error:
            failure = error
        if key in self._callers_keys:
            failure = self._runner.deadlock(key)
        elif self._is_left or self._state.refuses_caller:
            failure = self._closed()  # The source returned an item in spite of its cancellation.
        self._read += 1
        self._unyielded += 1
        job = _StreamJob(self, key, item, self._read)
        if key is not None:
            same_key = self._by_key.get(key) or self._by_key.setdefault(key, _KeyItems())
            same_key.unreported.append(job)
            same_key.unyielded += 1
        if failure is not None:
            self._report(job, Failed(item, failure))
            return None
        self._unfinished[job] = None
        self._wake()
        return job

    def _report(self, job: "_StreamJob", outcome: Done[Any, Any] | Failed[Any]) -> None:
        job.outcome = outcome
        # A job that is withdrawn ends before the one that has its key.
        unreported = deque([job]) if job.key is None else self._by_key[job.key].unreported
        while unreported and unreported[0].outcome is not None:
            self._reported.append(unreported.popleft())
        self._wake()

    def _on_reader_done(self, reader: asyncio.Task[None]) -> None:
        self._state.reader_stops.discard(self._stop_reading)
        self._reader_is_done = True
        self._last_word = self._closed() if reader.cancelled() else reader.exception()
        self._source_failed = not reader.cancelled() and self._last_word is not None
        self._wake()

    def _closed(self) -> Closed:
        return self._state.closed_error("the stream stopped reading, as the pool was closed")

    def _wake(self) -> None:
        while self._listeners:
            if not (listener := self._listeners.pop()).done():
                listener.set_result(None)

    async def _next_change(self, *, sees_deadlock: bool = False) -> None:
        change = self._scheduler.loop.create_future()
        # A caller that polls with a timeout leaves a cancelled one behind each time.
        self._listeners = [*(each for each in self._listeners if not each.done()), change]
        await (self._scheduler.wait_for(change) if sees_deadlock else change)

    async def _until_quiet(self) -> None:
        while not self._is_quiet:
            await self._next_change()


class _StreamJob(PoolJob):
    __slots__ = ("is_skipped", "item", "outcome", "serial", "starts_skipping", "stream")

    def __init__(self, stream: Stream, key: Hashable, item: Any, serial: int) -> None:
        super().__init__(key)
        self.stream = stream
        self.item = item
        self.serial = serial
        self.outcome: Done[Any, Any] | Failed[Any] | None = None
        self.is_skipped = self.starts_skipping = False

    def run(self) -> Coroutine[Any, Any, Any]:
        return self.stream.start(self)

    def arguments(self) -> tuple[Any, ...]:
        return (self.item,)

    def end(self, value: Any, error: BaseException | None) -> None:
        self.stream.record(self, value, error)
