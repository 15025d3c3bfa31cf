"""`KeyedPool`, the public class."""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, Literal, Self, TypeVar, TypeVarTuple, cast, overload

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.construction import checked_subject
from keyedlock._api.errors import Deadlock, KeyedLockError, QueueFull
from keyedlock._api.events import OnEvent, hooks_of
from keyedlock._api.keys import GLOBAL, PLAIN_KEY_TYPES, K, check_key, check_no_method
from keyedlock._api.retry import Retries, check_retry
from keyedlock._layers.factory import levels_of, outer_key_of
from keyedlock._loop.per_loop import PerLoop
from keyedlock._pool.job import PoolJob
from keyedlock._pool.outcomes import Done, Failed
from keyedlock._pool.runner import Function, Runner
from keyedlock._pool.scheduler import RoundRobin, Scheduler
from keyedlock._pool.submissions import ItemBatch, ParkingBatch, PoolState, SingleJob, Stream
from keyedlock._pool.throttle import AnyLimiter, Throttle, check_limiter
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import factory_of

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


class KeyedPool(Generic[K]):
    """Runs jobs in order for each key, and many keys at once.

    A job takes a worker only while its function runs: not while it waits for its key, for `lock`, for
    `limiter` or to retry. A job whose key is `None` waits for no other, and an empty key is an ordinary one.

    Leaving `async with pool:` closes the pool and waits for all its work. If the block, or that wait, is
    cancelled, the work is cancelled and awaited.

    Args:
        concurrency: How many functions may run at once.
        max_pending: How many jobs may be queued or running before new ones have to wait.
        retry: When to run a failed function again. The key's later jobs wait meanwhile.
        lock: Held for the job's key around all its attempts, to keep out other pools and processes. The
            job reads its hold with `lock.current_hold()`.
        limiter: Admits each attempt, the oldest job first. If it raises, or if its hold is lost and
            that interrupts the job, the job fails with no retry.
        limiter_key: Gives the key of `limiter` for a job's key. The default is `GLOBAL` for all.
        name: Shown in errors, logs and events.
        on_event: A function, or a sequence of them, that is told of each job's wait and of each attempt.
    """

    def __init__(
        self,
        *,
        concurrency: int = 64,
        max_pending: int = 10_000,
        retry: Retries | None = None,
        lock: KeyedLock[K] | None = None,
        limiter: AnyLimiter | None = None,
        limiter_key: Callable[[K], Hashable] | None = None,
        name: str | None = None,
        on_event: OnEvent[K] = None,
    ) -> None:
        subject = checked_subject(self, name, None)
        label = self._label = subject.label
        concurrency = checks.count(f"{label}: concurrency", concurrency)
        max_pending = checks.count(f"{label}: max_pending", max_pending)
        retry = check_retry(f"{label}: retry", retry)
        if lock is not None and not isinstance(lock, KeyedLock):
            raise TypeError(f"{label}: lock must be a KeyedLock, not {type(lock).__name__}.")
        check_limiter(label, limiter, limiter_key)
        if lock is not None and limiter is not None:
            _check_no_shared_level(label, lock, limiter)
        hooks = hooks_of(label, on_event)

        def limiter_key_of(job: PoolJob) -> Hashable:
            return GLOBAL if limiter_key is None else limiter_key(cast(K, job.key))

        def start(loop: asyncio.AbstractEventLoop) -> PoolState:
            scheduler = Scheduler(
                loop, subject, RoundRobin(), hooks, concurrency=concurrency, max_pending=max_pending
            )
            throttle = (
                None
                if limiter is None
                else Throttle(scheduler, limiter, limiter_key_of, retries_limiter_errors=False)
            )
            return PoolState(Runner(scheduler, retry, throttle, lock))

        self._state = PerLoop(label, start)

    def __repr__(self) -> str:
        return f"<{self._label}: {self.pending} pending>"

    @property
    def pending(self) -> int:
        """The number of jobs that are queued or running."""
        state = self._state.peek()
        return 0 if state is None else state.scheduler.pending

    def submit(
        self, key: K | None, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args
    ) -> asyncio.Future[T]:
        """Queue `fn(*args)` before returning, and return a future for its result.

        The function runs with the caller's context variables. The future need not be kept, and a failure
        that nobody retrieves is logged. A failure does not stop the key's later jobs.

        Cancellation:
            Cancelling the future withdraws or cancels the job. Its key passes on once the job has ended.

        Raises:
            QueueFull: `max_pending` jobs are pending.
            Closed: The pool is closed.
        """
        state = self._check_job(key, fn)
        if not state.scheduler.has_room:
            text = f"max_pending={state.scheduler.max_pending} is reached. To wait for room, use enqueue"
            raise _rejected(state, state.scheduler.subject.error(QueueFull, key, text))
        job = SingleJob(state.runner, key, fn, args)
        future = job.future
        state.scheduler.add((job,))
        return future

    async def enqueue(
        self, key: K | None, fn: Callable[[*Args], Awaitable[T]], /, *args: *Args
    ) -> asyncio.Future[T]:
        """Wait for room, first come first served, then do as `submit`.

        Cancellation:
            The job does not run.

        Raises:
            Closed: The pool is closed, or cancelled its work before there was room.
            Deadlock: The caller is a job, and no job is left that could make room.
        """
        state = self._check_job(key, fn)
        job = SingleJob(state.runner, key, fn, args)
        future = job.future
        await state.scheduler.add_when_room((job,))
        return future

    @overload
    async def process(
        self,
        items: Iterable[Item],
        fn: Callable[[Item], Awaitable[T]],
        *,
        key: Callable[[Item], K | None],
        on_failure: Literal["raise"] = "raise",
    ) -> list[Done[Item, T]]: ...

    @overload
    async def process(
        self,
        items: Iterable[Item],
        fn: Callable[[Item], Awaitable[T]],
        *,
        key: Callable[[Item], K | None],
        on_failure: Literal["raise", "skip", "continue"],
    ) -> list[Done[Item, T] | Failed[Item]]: ...

    @overload
    async def process(
        self,
        items: Iterable[Item],
        fn: Callable[[Item], Awaitable[T]],
        *,
        key: Callable[[Item], K | None],
        dead_letter: Callable[[Item, Exception], Awaitable[object]] | None,
    ) -> list[Done[Item, T] | Failed[Item]]: ...

    async def process(
        self,
        items: Iterable[Item],
        fn: Callable[[Item], Awaitable[T]],
        *,
        key: Callable[[Item], K | None],
        on_failure: Literal["raise", "skip", "continue"] = "raise",
        dead_letter: Callable[[Item, Exception], Awaitable[object]] | None = None,
    ) -> list[Any]:
        """Run `fn(item)` for every item, in order for each key, and return the outcomes in input order.

        The batch is queued whole once the pool has any room, so it may take the pool past `max_pending` by
        its own size. That way, many items with one key at the start of the batch do not delay the other keys.

        Args:
            items: The batch. It is read to the end, and `key` is called on all of it, before anything runs.
            fn: The handler.
            key: Gives an item's key.
            on_failure: With `"raise"` and `"skip"`, a failure makes that key's later items fail with
                `Skipped`; `"continue"` runs them. Other keys always finish. Only `"raise"` then raises.
            dead_letter: Takes the place of `on_failure`. It is awaited with each item for which `fn` failed
                for good or `key` raised, and with the error. The item's outcome is `Failed`, and its key goes
                on. So when this method returns, every item is done or parked.

        Cancellation:
            Items that have not started never run. Those that run are cancelled and awaited.

        Raises:
            BatchFailed: An item failed, and `on_failure` is `"raise"`.
            Exception: What `dead_letter` raised, or with `dead_letter`, an error that is not the item's own,
                such as that of `lock` or `limiter`. Running items have finished, and no more were started.
            Closed: The pool is closed, or cancelled its work before the batch was done.
            Deadlock: The batch would have to wait for the caller, which is a job or holds `lock`.
        """
        checks.function(f"{self._label}: fn", fn)
        checks.plain_function(f"{self._label}: key", key)
        if on_failure not in ("raise", "skip", "continue"):
            raise ValueError(
                f'{self._label}: on_failure must be "raise", "skip" or "continue", not {on_failure!r}.'
            )
        if dead_letter is not None:
            if on_failure != "raise":
                raise ValueError(f"{self._label}: pass either dead_letter or on_failure, not both.")
            # A function that no item can be passed to would look like a batch of bad items.
            checks.takes(f"{self._label}: fn", fn, "item")
            checks.takes(f"{self._label}: key", key, "item")
            checks.takes(f"{self._label}: dead_letter", dead_letter, "item", "error")
        if isinstance(items, dict):
            # Iterating what `getmany()` returns would hand the handler partitions in place of records.
            raise TypeError(f"{self._label}: items is a dict. Pass its keys, its values or its records.")
        batch_items = list(items)
        if dead_letter is not None:
            return await ParkingBatch(self._open_state().runner, fn, batch_items, key, dead_letter).run()
        keys: list[Hashable] = [key(item) for item in batch_items]
        for each in keys:
            if type(each) not in PLAIN_KEY_TYPES:
                check_key(self._label, each, allow_empty=True)
                check_no_method(self._label, each)
        state = self._open_state()
        batch = ItemBatch(state.runner, fn, batch_items, keys, skips=on_failure != "continue")
        outcomes = await batch.run()
        if on_failure == "raise":
            batch.raise_if_failed()
        return outcomes

    def stream(
        self,
        items: AsyncIterable[Item],
        fn: Callable[[Item], Awaitable[T]],
        *,
        key: Callable[[Item], K | None],
        on_failure: Literal["skip", "continue"] = "skip",
    ) -> AbstractAsyncContextManager[AsyncIterator[Done[Item, T] | Failed[Item]], None]:
        """Return a context manager that runs `fn(item)` for each item as it comes, and gives the outcomes.

        Every item that is read has one outcome, and each key's come in order. Reading waits while the pool
        has no room, and while `max_pending` outcomes have not been taken. Leaving the block early stops the
        reading, drops the items that are not running, and waits for those that are.

        Args:
            items: The source. If it raises, the iterator raises that error after the last outcome. An async
                generator is closed when the reading stops, and any other source is left open.
            fn: The handler.
            key: Gives an item's key. If it raises, that item has failed.
            on_failure: With `"skip"`, a failure makes that key's later items fail with `Skipped`, if they
                were read before the failure was yielded. `"continue"` runs them.

        Cancellation:
            Cancelling the block cancels and awaits the items that run. A cancelled wait for the next outcome
            loses nothing.

        Raises:
            Closed: The pool is closed. If that happens midway, reading stops, and the iterator raises this
                after the last outcome.
        """
        if not isinstance(items, AsyncIterable):
            raise TypeError(
                f"{self._label}: items must be an async iterable, not {type(items).__name__}. "
                "For a list, use process."
            )
        checks.function(f"{self._label}: fn", fn)
        checks.plain_function(f"{self._label}: key", key)
        if on_failure not in ("skip", "continue"):
            raise ValueError(f'{self._label}: on_failure must be "skip" or "continue", not {on_failure!r}.')
        return Stream(self._open_state, items, fn, key, skips=on_failure == "skip")

    async def wait_all(self, timeout: Duration | None = None) -> None:
        """Wait for the work handed in so far, but not for later work. Its errors are not raised here.

        Cancellation:
            The work is untouched.

        Raises:
            TimeoutError: `timeout` passed first. The work is untouched.
            Deadlock: The caller is one of the jobs, or holds `lock` for the key of one.
        """
        limit = checks.timeout_seconds(f"{self._label}: timeout", timeout)
        scheduler = self._state_to_wait_on("wait_all").scheduler
        try:
            async with asyncio.timeout(None if scheduler.is_idle else limit):
                await scheduler.drain()
        except TimeoutError:
            raise TimeoutError(f"{self._label}: work was still pending after {limit} s.") from None

    async def aclose(self, timeout: Duration | None = None) -> None:
        """Refuse new work, except from the jobs themselves, and wait until none is left.

        Cancellation:
            The pool stays closed, and its work is untouched.

        Raises:
            TimeoutError: `timeout` passed first. The work that was left has been cancelled and awaited.
            Deadlock: The caller is one of the jobs, or holds `lock` for the key of one.
        """
        limit = checks.timeout_seconds(f"{self._label}: timeout", timeout)
        state = self._state_to_wait_on("aclose")
        state.close()
        try:
            async with asyncio.timeout(None if state.scheduler.is_idle else limit):
                await state.scheduler.drain()
                while not state.scheduler.is_idle:
                    await state.scheduler.drain()
        except TimeoutError:
            has_work_left = state.scheduler.has_work_left
            if not state.scheduler.is_idle:
                await state.abort_and_wait()
            if has_work_left:
                raise TimeoutError(f"{self._label}: cancelled the work left after {limit} s.") from None

    async def __aenter__(self) -> Self:
        self._open_state()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        state = self._state.get()
        if kind is None or issubclass(kind, Exception):
            try:
                await self.aclose()
            except asyncio.CancelledError:
                await state.abort_and_wait()
                raise
        elif kind is GeneratorExit:
            state.abort()
        else:
            await state.abort_and_wait()

    def _check_job(self, key: Hashable, fn: Function) -> PoolState:
        if type(key) not in PLAIN_KEY_TYPES:
            check_key(self._label, key, allow_empty=True)
        if not callable(fn):
            checks.function(f"{self._label}: fn", fn)
        return self._open_state(key)

    def _open_state(self, key: Hashable = None) -> PoolState:
        state = self._state.get()
        if state.is_closed_to_caller:
            raise _rejected(state, state.closed_error("the pool is closed", key))
        return state

    def _state_to_wait_on(self, method: str) -> PoolState:
        state = self._state.get()
        if (job := state.scheduler.current_job()) is not None:
            text = f"{method} inside a job would wait for that job. Call it from outside the pool"
            raise state.scheduler.subject.error(Deadlock, job.key, text)
        state.runner.check_can_wait_for(state.scheduler.pending_keys)
        return state


def _check_no_shared_level(label: str, lock: KeyedLock[Any], limiter: AnyLimiter) -> None:
    """Jobs would pay such a level twice, or fill it through `lock` and wait for it for ever."""
    limits = levels_of(factory_of(limiter))
    for inner, level in itertools.pairwise(levels_of(factory_of(lock))):
        # Two that are within one outer may take different keys of it, unless one function gives both.
        rivals = [
            each for nearer, each in itertools.pairwise(limits) if outer_key_of(nearer) is outer_key_of(inner)
        ]
        if any(map(level.shares_keys_with, [limits[0], *rivals])):
            raise ValueError(
                f"{label}: each job would take {level.subject.label} twice, for lock and for limiter. "
                "Give the pool a lock that is not within it."
            )


def _rejected(state: PoolState, error: KeyedLockError) -> KeyedLockError:
    if state.scheduler.events is not None:
        state.scheduler.events.failed("rejected", error.key, error)
    return error
