"""The public face of the pool."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, Literal, Self, TypeVar, TypeVarTuple, overload

from keyedlock._core import checks
from keyedlock._core.cancellation import unwinding
from keyedlock._core.checks import Duration
from keyedlock._core.errors import Closed, Deadlock, QueueFull, describe, label_of
from keyedlock._core.keys import K, check_key, check_name
from keyedlock._core.loops import PerLoop
from keyedlock._core.retry import Retry, check_retry
from keyedlock._pool.attempts import Function, Runner
from keyedlock._pool.batch import Batch
from keyedlock._pool.outcomes import Done, Failed
from keyedlock._pool.scheduler import Scheduler
from keyedlock._pool.single import SingleJob
from keyedlock._primitives.lock import KeyedLock

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


@dataclass(slots=True)
class _State:
    runner: Runner
    scheduler: Scheduler
    closed: bool = False
    aborted: bool = False

    def abort(self) -> None:
        self.closed = self.aborted = True
        self.scheduler.abort()

    async def abort_and_wait(self) -> None:
        self.abort()
        with unwinding():
            await self.scheduler.drain()


class KeyedPool(Generic[K]):
    """Runs jobs in order for each key, and many keys at once.

    A job takes a worker only while its function runs: not while it waits for its key, for `lock` or to retry.
    A key of `None` is ordered with nothing, and an empty key is an ordinary one.

    Leaving `async with pool:` closes the pool and waits for all its work. If the block, or that wait, is
    cancelled, the work is cancelled and awaited.

    Args:
        concurrency: How many functions may run at once.
        max_pending: How many jobs may be queued or running before new ones have to wait.
        retry: When to run a failed function again. The key's later jobs wait meanwhile.
        lock: Held for the job's key around all its attempts, to keep out other pools and processes. The
            job reads its hold with `lock.current_hold()`.
        name: Shown in errors and logs.
    """

    def __init__(
        self,
        *,
        concurrency: int = 64,
        max_pending: int = 10_000,
        retry: Retry | None = None,
        lock: KeyedLock[K] | None = None,
        name: str | None = None,
    ) -> None:
        check_name(type(self).__name__, name, None)
        label = self._label = label_of(self, name)
        concurrency = checks.count(f"{label}: concurrency", concurrency)
        max_pending = self._max_pending = checks.count(f"{label}: max_pending", max_pending)
        check_retry(f"{label}: retry", retry)
        if lock is not None and not isinstance(lock, KeyedLock):
            raise TypeError(f"{label}: lock must be a KeyedLock, not {type(lock).__name__}.")
        self._name = name

        def start(loop: asyncio.AbstractEventLoop) -> _State:
            scheduler = Scheduler(
                loop, label=label, name=name, concurrency=concurrency, max_pending=max_pending
            )
            return _State(Runner(scheduler, retry, lock), scheduler)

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
            raise QueueFull(
                f"{describe(self._label, key)}: max_pending={self._max_pending} is reached. "
                "To wait for room, use enqueue.",
                name=self._name,
                key=key,
            )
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

    async def process(
        self,
        items: Iterable[Item],
        fn: Callable[[Item], Awaitable[T]],
        *,
        key: Callable[[Item], K | None],
        on_failure: Literal["raise", "skip", "continue"] = "raise",
    ) -> list[Any]:
        """Run `fn(item)` for every item, in order for each key, and return the outcomes in input order.

        The batch is queued whole once the pool has any room, so it may take the pool past `max_pending` by
        its own size. That keeps a hot key at its front from holding up the rest.

        Args:
            items: The batch. It is read to the end, and `key` is called on all of it, before anything runs.
            fn: The handler.
            key: Gives an item's key.
            on_failure: With `"raise"` and `"skip"`, a failure makes that key's later items fail with
                `Skipped`; `"continue"` runs them. Other keys always finish. Only `"raise"` then raises.

        Cancellation:
            Items that have not started never run. Those that run are cancelled and awaited.

        Raises:
            BatchFailed: An item failed, and `on_failure` is `"raise"`.
            Closed: The pool is closed, or cancelled its work before the batch was done.
            Deadlock: The batch would have to wait for the caller, which is a job or holds `lock`.
        """
        checks.function(f"{self._label}: fn", fn)
        checks.plain_function(f"{self._label}: key", key)
        if on_failure not in ("raise", "skip", "continue"):
            raise ValueError(
                f'{self._label}: on_failure must be "raise", "skip" or "continue", not {on_failure!r}.'
            )
        if isinstance(items, dict):
            # Iterating what `getmany()` returns would hand the handler partitions in place of records.
            raise TypeError(f"{self._label}: items is a dict. Pass its keys, its values or its records.")
        batch_items = list(items)
        keys: list[Hashable] = [key(item) for item in batch_items]
        for each in keys:
            check_key(self._label, each, allow_empty=True)
        state = self._open_state()
        state.runner.check_can_wait_for(keys)
        batch = Batch(state.runner, fn, batch_items, keys, skips=on_failure != "continue")
        outcomes = await batch.run()
        if on_failure == "raise":
            batch.raise_if_failed()
        return outcomes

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
        state.closed = True
        try:
            async with asyncio.timeout(None if state.scheduler.is_idle else limit):
                await state.scheduler.drain()
                while not state.scheduler.is_idle:
                    await state.scheduler.drain()
        except TimeoutError:
            if not state.scheduler.is_idle:
                await state.abort_and_wait()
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

    def _check_job(self, key: Hashable, fn: Function) -> _State:
        check_key(self._label, key, allow_empty=True)
        if not callable(fn):
            checks.function(f"{self._label}: fn", fn)
        return self._open_state(key)

    def _open_state(self, key: Hashable = None) -> _State:
        state = self._state.get()
        if state.closed and (state.aborted or not state.scheduler.called_from_job()):
            where = self._label if key is None else describe(self._label, key)
            raise Closed(f"{where}: the pool is closed.", name=self._name, key=key)
        return state

    def _state_to_wait_on(self, method: str) -> _State:
        state = self._state.get()
        if (job := state.scheduler.own_job()) is not None:
            raise Deadlock(
                f"{describe(self._label, job.key)}: {method} inside a job would wait for that job. "
                "Call it from outside the pool.",
                name=self._name,
                key=job.key,
            )
        state.runner.check_can_wait_for(state.scheduler.pending_keys)
        return state
