"""The primitives for threads. Each constructor passes its arguments to the async one."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Unpack

import keyedlock
from keyedlock._api.checks import Duration
from keyedlock._api.events import OnEvent
from keyedlock._api.keys import K, check_key
from keyedlock._api.options import OnDeadlock
from keyedlock._api.protocols import Backend
from keyedlock._api.rates import Rate
from keyedlock._api.retry import Retry
from keyedlock._api.usage import Usage
from keyedlock._jobs.guards import limiter_sources
from keyedlock._jobs.jobs import check_job
from keyedlock._primitives.counted import ANY_GLOBAL
from keyedlock.blocking._blocks import SyncBlock
from keyedlock.blocking._calls import ask
from keyedlock.blocking._face import OnlyContinue, arguments, with_linked_docs
from keyedlock.blocking._functions import P, call_holding, check_plain
from keyedlock.blocking._hold import Hold
from keyedlock.blocking._jobs import ThreadJob
from keyedlock.blocking._primitive import (
    BlockingCounted,
    BlockingKeyed,
    BlockingOptions,
    BlockingPrimitive,
    T,
    Ts,
)


@with_linked_docs
class KeyedLock(BlockingPrimitive[K]):
    """[keyedlock.KeyedLock][] for threads. `on_lost` must be `"continue"`, and `on_event` must not block."""

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
        on_deadlock: OnDeadlock = "log",
        within: BlockingCounted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        reentrant: bool = False,
    ) -> None:
        super().__init__(keyedlock.KeyedLock(**arguments(locals())))

    def many(
        self, *keys: K, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        """As [keyedlock.KeyedLock.many][]."""
        return self._many(keys, options)

    def guard(
        self, *, key: str | Callable[..., K], **options: Unpack[BlockingOptions]
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """As [keyedlock.KeyedLock.guard][], for a plain function."""
        return self._guard({"key": key}, options)


@with_linked_docs
class ReadWriteLock(BlockingKeyed[K]):
    """[keyedlock.ReadWriteLock][] for threads."""

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
        on_deadlock: OnDeadlock = "log",
        within: BlockingCounted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        reentrant: bool = False,
    ) -> None:
        super().__init__(keyedlock.ReadWriteLock(**arguments(locals())))

    def read(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """As [keyedlock.ReadWriteLock.read][]."""
        request = self._inner.read(key, **self._checked(options))
        return SyncBlock(self._label, request, self._wrap, self._waits_for_release)

    def write(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """As [keyedlock.ReadWriteLock.write][]."""
        request = self._inner.write(key, **self._checked(options))
        return SyncBlock(self._label, request, self._wrap, self._waits_for_release)


@with_linked_docs
class Semaphore(BlockingCounted[K]):
    """[keyedlock.Semaphore][] for threads. A `slots` function runs in the calling thread."""

    def __init__(
        self,
        slots: int | Callable[[K], int],
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
        on_deadlock: OnDeadlock = "log",
        within: BlockingCounted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        fallback: BlockingCounted[Any] | None = None,
    ) -> None:
        super().__init__(keyedlock.Semaphore(**arguments(locals())))

    def many(
        self, *keys: K, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        """As [keyedlock.Semaphore.many][]."""
        return self._many(keys, options)

    def guard(
        self, *, key: str | Callable[..., K] | None = None, **options: Unpack[BlockingOptions]
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """As [keyedlock.Semaphore.guard][], for a plain function."""
        return self._guard({} if key is None else {"key": key}, options)


@with_linked_docs
class Limiter(BlockingCounted[K]):
    """[keyedlock.Limiter][] for threads. Functions of the key run in the calling thread."""

    def __init__(
        self,
        *rates: Rate | Callable[[K], Rate | Iterable[Rate]],
        concurrency: int | Callable[[K], int | None] | None = None,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
        on_deadlock: OnDeadlock = "log",
        within: BlockingCounted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        fallback: BlockingCounted[Any] | None = None,
    ) -> None:
        super().__init__(keyedlock.Limiter(*rates, **arguments(locals(), but="rates")))

    def run(
        self,
        key: K,
        fn: Callable[[*Ts], T],
        /,
        *args: *Ts,
        job_id: Hashable | None = None,
        retry: Retry | None = None,
        **options: Unpack[BlockingOptions],
    ) -> T:
        """As [keyedlock.Limiter.run][], for a plain function, which is called in this thread."""
        if job_id is None and retry is None:
            return super().run(key, fn, *args, **options)
        check_plain(self._label, fn)
        check_job(self._label, job_id, retry)
        job = ThreadJob(self._factory, key, self._factory.terms(key, self._checked(options)), job_id, retry)
        return job.run(lambda portal, hold: call_holding(self, self._wrap(portal, hold), fn, args))

    def cancel(self, key: K, job_id: Hashable) -> bool:
        """Withdraw a job of this process, whose `run` raises `ExecutionCancelled`. Say if there was one.

        A function that has started goes on. It keeps its hold and its result, and is not retried.
        """

        async def cancel() -> bool:
            return bool(self._inner.cancel(key, job_id))

        return ask(self._label, cancel)

    def pause(self, key: K, duration: Duration) -> None:
        """As [keyedlock.Limiter.pause][]."""
        ask(self._label, lambda: self._inner.pause(key, duration))

    def add(self, key: K, n: int) -> None:
        """As [keyedlock.Limiter.add][]."""
        check_key(self._label, key)
        limits = self._factory.limits(key)
        ask(self._label, lambda: self._factory.add(key, limits, n))

    def usage(self, key: K = ANY_GLOBAL) -> Usage:
        """As [keyedlock.Limiter.usage][]."""
        check_key(self._label, key)
        limits = self._factory.limits(key)
        usage: Usage = ask(self._label, lambda: self._factory.usage(key, limits))
        return usage

    def guard(
        self,
        *,
        key: str | Callable[..., K] | None = None,
        cost: int | str | Callable[..., int] = 1,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        priority: float = 0,
        weight: int = 1,
        on_lost: OnlyContinue | None = None,
        outer_key: Hashable | None = None,
        label: str | None = None,
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """As [keyedlock.Limiter.guard][], for a plain function."""
        check_job(self._label, None, retry)
        options = BlockingOptions(
            timeout=timeout, priority=priority, weight=weight, on_lost=on_lost, label=label
        )
        if outer_key is not None:
            options["outer_key"] = outer_key
        return self._guard(limiter_sources(key, cost, options), options, retry=retry)
