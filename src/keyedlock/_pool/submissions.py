"""How work enters a pool, and how its results get back to the caller.

`SingleJob` serves `submit` and `enqueue`, `ItemBatch` and `ParkingBatch` serve `process`, and `Stream` serves
`stream`. `PoolState` says whether the pool still accepts work.
"""

import asyncio
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Hashable,
)
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Any, Self

from keyedlock._api.errors import NO_KEY, Closed, ExecutionCancelled
from keyedlock._api.events import logger
from keyedlock._api.keys import PLAIN_KEY_TYPES, check_key, check_no_method
from keyedlock._jobs.futures import WorkFuture
from keyedlock._kernel.awaits import Awaited, DependentFuture
from keyedlock._loop.cancellation import unwinding
from keyedlock._pool.job import PoolJob
from keyedlock._pool.outcomes import BatchFailed, Done, Failed, raise_skipped
from keyedlock._pool.runner import Function, Runner


class PoolState:
    """A pool's jobs, and whether it takes more.

    Attributes:
        stop_reading_callbacks: For each stream that is reading, the function that stops it.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler = runner.scheduler
        self.scheduler.warns_of_stalls = True
        self.stop_reading_callbacks: set[Callable[[], None]] = set()
        self._closed = self._aborted = False

    @property
    def is_closed_to_caller(self) -> bool:
        """Whether the pool is closed to the current task. While it drains, its own jobs may add work."""
        return self._closed and (self._aborted or not self.scheduler.called_from_job())

    def closed_error(self, text: str, key: Hashable = None) -> Closed:
        return self.scheduler.subject.error(Closed, NO_KEY if key is None else key, text)

    def close(self) -> None:
        self._closed = True
        while self.stop_reading_callbacks:
            self.stop_reading_callbacks.pop()()

    def abort(self) -> None:
        self.close()
        self._aborted = True
        self.scheduler.abort()

    async def abort_and_wait(self) -> None:
        self.abort()
        with unwinding():
            await self.scheduler.drain()


class SingleJob(PoolJob):
    """A job from `submit` or `enqueue`, with the future that the caller is given."""

    __slots__ = ("args", "fn", "future", "runner")

    def __init__(self, runner: Runner, key: Hashable, fn: Function, args: tuple[Any, ...]) -> None:
        super().__init__(key)
        self.runner = runner
        self.fn = fn
        self.args = args
        self.future: WorkFuture[Any] = WorkFuture(loop=runner.scheduler.loop)
        self.future.work = self

    def run(self) -> Coroutine[Any, Any, Any]:
        return self.runner.run(self, self.fn)

    def arguments(self) -> tuple[Any, ...]:
        return self.args

    def end(self, value: Any, error: BaseException | None) -> None:
        future = self.future
        # Break the reference cycle, so that the result is freed as soon as the future is dropped.
        del self.future, self.args
        future.work = None
        if self.cancelled or future.done():
            future.cancel()
            self.runner.log_error_after_cancel(self, error)
        elif error is None:
            future.set_result(value)
        else:
            scheduler = self.runner.scheduler
            failure = (
                self.runner.cancellation_error(self) if isinstance(error, asyncio.CancelledError) else error
            )
            future.fail(failure, scheduler.subject.about(self.key), scheduler.log)

    def withdraw(self) -> None:
        self.runner.scheduler.cancel([self])

    def depends_on(self) -> Collection[Awaited]:
        return (self.task or self.runner.scheduler,)

    def before_wait(self) -> Awaitable[None] | None:
        scheduler = self.runner.scheduler
        self.runner.check_can_wait_for((self.key,))
        if scheduler.current_job() is None:
            return None
        # Wait on a second future. A `Deadlock` is set on that one, so `self.future` still gets the result.
        ended = DependentFuture(scheduler.loop, (self.future,))
        self.future.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
        return scheduler.wait_for(ended, cause=self.future)


class ItemBatch:
    """Runs `fn` on each item, and gathers the outcomes in input order."""

    def __init__(
        self, runner: Runner, fn: Function, items: list[Any], keys: list[Hashable], *, skips: bool
    ) -> None:
        self.runner = runner
        self._fn = fn
        self.items = items
        self._keys = keys
        self._skips = skips
        self._outcomes: list[Any] = [None] * len(items)
        self._failures: dict[Hashable, Exception] = {}
        self._unfinished = dict.fromkeys(_ItemJob(self, index, key) for index, key in enumerate(keys))
        self._finished: asyncio.Future[None] = DependentFuture(runner.scheduler.loop, self._unfinished)
        self._error: Exception | None = None  # Why some items have no outcome.

    async def run(self) -> list[Done[Any, Any] | Failed[Any]]:
        scheduler = self.runner.scheduler
        self.runner.check_can_wait_for(self._keys)
        if not self.items:
            await asyncio.sleep(0)
            return []
        await scheduler.add_when_room(list(self._unfinished))
        try:
            await scheduler.wait_for(self._finished)
        except BaseException as error:
            scheduler.cancel(self._unfinished)
            if self._unfinished and not isinstance(error, GeneratorExit):
                self._finished = scheduler.loop.create_future()
                with unwinding():
                    jobs = self._unfinished
                    await scheduler.wait_for_end(self._finished, lambda: (j.task for j in jobs), jobs.__len__)
            raise
        if self._error is not None:
            raise self._error
        return self._outcomes

    def raise_if_failed(self) -> None:
        failed = [index for index, outcome in enumerate(self._outcomes) if not outcome.ok]
        if failed:
            key, error = self._keys[failed[0]], self._outcomes[failed[0]].error
            text = f"{error!r}. {len(failed)} of the batch's {len(self.items)} items failed or were skipped"
            raise self.runner.scheduler.subject.error(
                BatchFailed, key, text, outcomes=self._outcomes
            ) from error

    def start(self, job: "_ItemJob") -> Coroutine[Any, Any, Any]:
        if job.key in self._failures:
            return raise_skipped(self.runner.scheduler.subject, job.key, self._failures[job.key])
        return self.runner.run(job, self._fn)

    def record(self, job: "_ItemJob", value: Any, error: BaseException | None) -> None:
        del self._unfinished[job]
        if job.cancelled:
            if self._error is None:
                text = "it was closed before the batch was done"
                self._error = self.runner.scheduler.subject.error(Closed, NO_KEY, text)
            self.runner.log_error_after_cancel(job, error)
        elif error is not None:
            self._record_failure(job, self.runner.as_exception(job, error))
        elif self._outcomes[job.index] is None:  # A parked item has its outcome already.
            self._outcomes[job.index] = Done(self.items[job.index], value)
        if not self._unfinished and not self._finished.done():
            self._finished.set_result(None)

    def _record_failure(self, job: "_ItemJob", error: Exception) -> None:
        self._outcomes[job.index] = Failed(self.items[job.index], error)
        if self._skips and job.key is not None:
            self._failures.setdefault(job.key, error)


class ParkingBatch(ItemBatch):
    """A batch whose failed items go to `dead_letter`. A failure that cannot go there stops the batch."""

    def __init__(
        self,
        runner: Runner,
        fn: Function,
        items: list[Any],
        key: Callable[[Any], Hashable],
        dead_letter: Function,
    ) -> None:
        found = [_key_or_error(runner, key, item) for item in items]
        super().__init__(runner, fn, items, [each for each, _ in found], skips=False)
        self._key_errors = [error for _, error in found]
        self._dead_letter = dead_letter

    def start(self, job: "_ItemJob") -> Coroutine[Any, Any, Any]:
        if (error := self._key_errors[job.index]) is not None:
            return self._park(job, error)
        return self.runner.run_or_park(job, self._fn, partial(self._park, job))

    async def _park(self, job: "_ItemJob", error: Exception) -> None:
        item = self.items[job.index]
        await self.runner.park(job, self._dead_letter, item, error, f"item {job.index} of a batch")
        self._outcomes[job.index] = Failed(item, error)

    def _record_failure(self, job: "_ItemJob", error: Exception) -> None:
        scheduler = self.runner.scheduler
        text = (
            f"{scheduler.subject.about(job.key)}: item {job.index} of the batch is neither done nor parked."
        )
        if self._error is not None:
            scheduler.log.warn("items that were not parked", "%s", text, error=error)
            return
        error.add_note(text)
        self._error = error
        # Before the job releases its key, or the key's next item would start.
        _wind_down(self.runner, self._unfinished)


def _key_or_error(
    runner: Runner, key: Callable[[Any], Hashable], item: Any
) -> tuple[Hashable, Exception | None]:
    try:
        found = key(item)
        if type(found) not in PLAIN_KEY_TYPES:
            check_key(runner.scheduler.subject.label, found, allow_empty=True)
    except Exception as error:
        return None, error
    if type(found) not in PLAIN_KEY_TYPES:
        check_no_method(runner.scheduler.subject.label, found)  # This is raised, as no item is to blame.
    return found, None


def _wind_down(runner: Runner, jobs: Collection[PoolJob]) -> None:
    """Withdraw the jobs that wait, and let those that run finish their attempt."""
    for job in jobs:
        job.may_retry = False
    runner.scheduler.cancel(job for job in jobs if job.is_waiting)


class _ItemJob(PoolJob):
    __slots__ = ("batch", "index")

    def __init__(self, batch: ItemBatch, index: int, key: Hashable) -> None:
        super().__init__(key)
        self.batch = batch
        self.index = index

    def run(self) -> Coroutine[Any, Any, Any]:
        return self.batch.start(self)

    def arguments(self) -> tuple[Any, ...]:
        return (self.batch.items[self.index],)

    def depends_on(self) -> Collection[Awaited]:
        return (self.task or self.batch.runner.scheduler,)

    def end(self, value: Any, error: BaseException | None) -> None:
        self.batch.record(self, value, error)


@dataclass(eq=False, slots=True)
class _KeyItems:
    """The items of one key that a stream has read and not yet yielded.

    Attributes:
        unreported: In order, the items that cannot be yielded yet, as they or an earlier one are unfinished.
        unyielded: The number of all its items that are not yet yielded.
        failure: The latest error that causes the key's later items to be skipped.
        skips_through: The `serial` of the last item to skip. It is `None`, and all are skipped, until the
            failure has been yielded.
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
        self._read_count = self._unyielded = 0
        self._by_key: dict[Hashable, _KeyItems] = {}
        self._unfinished: dict[_StreamJob, None] = {}
        self._reported: deque[_StreamJob] = deque()
        self._waiters: list[asyncio.Future[None]] = []
        self._yielded = asyncio.Event()
        self._reader: asyncio.Task[None] | None = None
        self._final_error: BaseException | None = None
        self._has_exited = self._is_reading = self._reader_is_done = self._source_failed = False

    async def __aenter__(self) -> Self:
        state = self._open_state()
        if self._reader is not None:
            raise RuntimeError(f"{state.scheduler.subject.label}: a stream can be entered only once.")
        self._state, self._runner, self._scheduler = state, state.runner, state.scheduler
        self._callers_keys = state.runner.keys_of_caller()
        # Not `create_task`: an eager task factory would start reading before we are ready.
        reader = self._reader = asyncio.Task(self._read_all(), name=self._scheduler.subject.label)
        reader.add_done_callback(self._on_reader_done)
        if not state.scheduler.called_from_job():  # A job's own stream goes on reading while the pool drains.
            state.stop_reading_callbacks.add(self._stop_reading)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._has_exited = True
        self._stop_reading()
        is_graceful = kind is None or issubclass(kind, Exception)
        try:
            if is_graceful:
                _wind_down(self._runner, self._unfinished)
                await self._wait_until_finished()
        finally:
            self._scheduler.cancel(self._unfinished)
            if kind is not GeneratorExit:
                with unwinding():
                    await self._wait_until_finished()
            if self._source_failed and self._final_error is not None:
                message = "%s: a stream's source failed, and the block was left without that error."
                logger.error(message, self._scheduler.subject.label, exc_info=self._final_error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Done[Any, Any] | Failed[Any]:
        while not self._reported or self._has_exited:
            if self._has_exited:
                raise StopAsyncIteration
            if self._is_finished:
                final_error, self._final_error = self._final_error, None
                raise StopAsyncIteration if final_error is None else final_error
            await self._next_change(detect_deadlock=bool(self._unfinished))
        job = self._reported.popleft()
        assert job.outcome is not None
        self._unyielded -= 1
        self._yielded.set()
        if job.key is not None:
            same_key = self._by_key[job.key]
            same_key.unyielded -= 1
            if job.starts_skipping:
                same_key.skips_through = self._read_count
            if not same_key.unyielded:
                del self._by_key[job.key]
        return job.outcome

    def start(self, job: "_StreamJob") -> Coroutine[Any, Any, Any]:
        same_key = self._by_key.get(job.key)
        if same_key and same_key.failure and job.serial <= (same_key.skips_through or job.serial):
            job.is_skipped = True
            return raise_skipped(self._scheduler.subject, job.key, same_key.failure)
        return self._runner.run(job, self._fn)

    def record(self, job: "_StreamJob", value: Any, error: BaseException | None) -> None:
        del self._unfinished[job]
        if job.cancelled or self._has_exited:
            self._runner.log_error_after_cancel(job, error)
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
    def _is_finished(self) -> bool:
        return self._reader_is_done and not self._unfinished

    async def _read_all(self) -> None:
        items = aiter(self._items)
        self._is_reading = True
        try:
            await self._read_from(items)
        except asyncio.CancelledError as error:
            if self._is_reading:  # `_stop_reading` clears this, so the cancellation is not ours.
                text = "the stream's source was cancelled from within"
                raise self._scheduler.subject.error(ExecutionCancelled, NO_KEY, text) from error
            raise
        finally:
            self._is_reading = False
            # A cancellation reaches the generator only if we were awaiting its next item, so always close it.
            if isinstance(items, AsyncGenerator):
                await items.aclose()

    def _stop_reading(self) -> None:
        """Cancel the reader only while it reads. Any later, that would interrupt the source's cleanup."""
        if self._is_reading and self._reader is not None:
            self._is_reading = False
            self._reader.cancel()

    async def _read_from(self, items: AsyncIterator[Any]) -> None:
        scheduler = self._scheduler
        while not self._has_exited and not self._state.is_closed_to_caller:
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
        key, failure = _key_or_error(self._runner, self._key, item)
        if key in self._callers_keys:
            failure = self._runner.deadlock_error(key)
        elif self._has_exited or self._state.is_closed_to_caller:
            failure = self._closed()  # The source returned an item in spite of its cancellation.
        self._read_count += 1
        self._unyielded += 1
        job = _StreamJob(self, key, item, self._read_count)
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
        # A withdrawn job ends before the key's running job does, so hold its outcome back to keep the order.
        unreported = deque([job]) if job.key is None else self._by_key[job.key].unreported
        while unreported and unreported[0].outcome is not None:
            self._reported.append(unreported.popleft())
        self._wake()

    def _on_reader_done(self, reader: asyncio.Task[None]) -> None:
        self._state.stop_reading_callbacks.discard(self._stop_reading)
        self._reader_is_done = True
        self._final_error = self._closed() if reader.cancelled() else reader.exception()
        self._source_failed = not reader.cancelled() and self._final_error is not None
        self._wake()

    def _closed(self) -> Closed:
        return self._state.closed_error("the stream stopped reading, as the pool was closed")

    def _wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    async def _next_change(self, *, detect_deadlock: bool = False) -> None:
        change = self._scheduler.loop.create_future()
        # A caller that polls with a timeout leaves a cancelled future behind each time, so drop those.
        self._waiters = [*(each for each in self._waiters if not each.done()), change]
        await (self._scheduler.wait_for(change) if detect_deadlock else change)

    async def _wait_until_finished(self) -> None:
        async def finished() -> None:
            while not self._is_finished:
                await self._next_change()

        if not self._is_finished:
            jobs = self._unfinished
            await self._scheduler.wait_for_end(
                finished(), lambda: (*(job.task for job in jobs), self._reader), jobs.__len__
            )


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
