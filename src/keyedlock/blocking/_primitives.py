"""The locks, the semaphore and the limiter for threads. Each passes its arguments to the async class."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic, TypedDict, TypeVar, TypeVarTuple, Unpack

import keyedlock
from keyedlock._api.checks import Duration
from keyedlock._api.events import OnEvent
from keyedlock._api.keys import GLOBAL, K, check_key
from keyedlock._api.protocols import Backend
from keyedlock._api.rates import Rate
from keyedlock._api.retry import Retries
from keyedlock._api.status import Status
from keyedlock._api.terms import OnDeadlock, Terms
from keyedlock._api.usage import Usage
from keyedlock._jobs.guards import limiter_sources
from keyedlock._jobs.jobs import check_job
from keyedlock._kernel.factory import RequestFactory
from keyedlock._layers.factory import levels_of
from keyedlock._layers.many import HoldsByKey
from keyedlock._primitives.keyed import Keyed
from keyedlock._primitives.primitive import ANY_GLOBAL, factory_of
from keyedlock.blocking._calls import PortalCall, SyncBlock, call, portal_for
from keyedlock.blocking._hold import Hold, P, ThreadJob, call_holding, check_plain, guard_with, innermost_hold
from keyedlock.blocking._portal import Portal, existing_portal
from keyedlock.blocking._wrapper import OnlyContinue, SyncWrapper, async_arguments, check_on_lost

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class BlockingOptions(TypedDict, total=False):
    """The options of a request, as for the async classes. `on_lost` can only be `"continue"`."""

    timeout: Duration | None
    priority: float
    weight: int
    cost: int
    on_lost: OnlyContinue | None
    outer_key: Hashable | None
    label: str | None


class BlockingKeyed(SyncWrapper[Any], Generic[K]):
    """Checks a request and calls the user's functions of the key in the thread. The loop does the rest."""

    def __init__(self, inner: Keyed[K]) -> None:
        super().__init__(inner)
        check_on_lost(self._label, self._factory.on_lost)
        # Not waiting is safe: calls reach the loop in order, so the next one comes after the release.
        self._waits_for_release = any(
            getattr(factory.backend, "__keyedlock_confirms_release__", True)
            for factory in levels_of(self._factory)
        )

    def __repr__(self) -> str:
        return f"<blocking {self._label} active_count={self.active_count}>"

    def status(self, key: K) -> Status:
        """Return who holds `key` and how many wait for it, across the backend.

        See [keyedlock.KeyedLock.status][].
        """
        status: Status = call(self._label, lambda: self._inner.status(key))
        return status

    @property
    def active_keys(self) -> frozenset[K]:
        """A snapshot of the keys that are held or awaited through this object.

        See [keyedlock.KeyedLock.active_keys][].
        """
        self._await_releases()
        return frozenset(self._inner.active_keys)

    @property
    def active_count(self) -> int:
        """How many keys are held or awaited through this object.

        See [keyedlock.KeyedLock.active_count][].
        """
        self._await_releases()
        return int(self._inner.active_count)

    def is_active(self, key: K) -> bool:
        """Say whether `key` is held or awaited through this object.

        See [keyedlock.KeyedLock.is_active][].
        """
        self._await_releases()
        return bool(self._inner.is_active(key))

    def wait_all(self, timeout: Duration | None = None) -> None:
        """Wait for all that is held or queued through this object now, or raise `TimeoutError`.

        See [keyedlock.KeyedLock.wait_all][].
        """
        call(self._label, lambda: self._inner.wait_all(timeout))

    def close(self, timeout: Duration | None = None) -> None:
        """Refuse new requests with `Closed`, and wait for the work that is left, or raise `TimeoutError`.

        See [keyedlock.KeyedLock.aclose][].
        """
        call(self._label, lambda: self._inner.aclose(timeout))

    @property
    def _factory(self) -> RequestFactory[K]:
        return factory_of(self._inner)

    def _await_releases(self) -> None:
        """Wait until the loop has handled the releases that did not wait for it."""
        if not self._waits_for_release and (portal := existing_portal()) is not None:
            PortalCall(portal, lambda: asyncio.sleep(0)).finish()

    def _checked(self, options: BlockingOptions) -> Any:
        if options:
            check_on_lost(self._label, options.get("on_lost"))
        return options

    def _wrap(self, portal: Portal, hold: keyedlock.Hold[K]) -> Hold[K]:
        return Hold(self._label, self._waits_for_release, portal, hold)


class BlockingPrimitive(BlockingKeyed[K]):
    """The ways to ask for a key."""

    def __call__(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that waits for `key` as `acquire` does, and holds it for the block."""
        request = self._inner(key, **self._checked(options))
        return SyncBlock(self._label, request, self._wrap, self._waits_for_release)

    def acquire(self, key: K, **options: Unpack[BlockingOptions]) -> Hold[K]:
        """Wait for `key` and return a hold, which the caller must release.

        It raises `AcquireTimeout` after `timeout`. Ctrl-C ends the wait with nothing queued or held.

        See [keyedlock.KeyedLock.acquire][].
        """
        hold = self._take(self._factory.acquire, key, options)
        assert hold is not None
        return hold

    def try_acquire(self, key: K, **options: Unpack[BlockingOptions]) -> Hold[K] | None:
        """Return a hold if `key` can be had without waiting, and otherwise `None`.

        See [keyedlock.KeyedLock.try_acquire][].
        """
        return self._take(self._factory.try_acquire, key, options)

    def run(self, key: K, fn: Callable[[*Ts], T], /, *args: *Ts, **options: Unpack[BlockingOptions]) -> T:
        """Return `fn(*args)`, called in this thread while it holds `key`."""
        check_plain(self._label, fn)
        with self(key, **options) as hold:
            return call_holding(self, hold, fn, args)

    def current_hold(self) -> Hold[K]:
        """Return the hold that `run` or `guard` took for the caller, or raise `RuntimeError`."""
        return innermost_hold(self._label, self)

    def _take(
        self,
        acquire: Callable[[K, Terms], Awaitable[keyedlock.Hold[K] | None]],
        key: K,
        options: BlockingOptions,
    ) -> Hold[K] | None:
        terms, portal = self._factory.terms(key, self._checked(options)), portal_for(self._label)

        async def take() -> Hold[K] | None:
            hold = await acquire(key, terms)
            return None if hold is None else self._wrap(portal, hold)

        return PortalCall(portal, take, _release).result(self._label)

    def _many(
        self, keys: tuple[K, ...], options: BlockingOptions
    ) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        def wrap(portal: Portal, holds: Mapping[K, keyedlock.Hold[K]]) -> Mapping[K, Hold[K]]:
            return HoldsByKey({key: self._wrap(portal, hold) for key, hold in holds.items()})

        many = self._inner.many(*keys, **self._checked(options))
        return SyncBlock(self._label, many, wrap, self._waits_for_release)

    def _guard(
        self, sources: Mapping[str, Any], options: BlockingOptions, **fixed: Any
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        self._factory.check_options(self._checked(options))
        return guard_with(self._label, self.run, sources, {"key": GLOBAL, **options, **fixed})


class BlockingCounted(BlockingPrimitive[K]):
    """A primitive whose key defaults to `GLOBAL`."""

    def __call__(
        self, key: K = ANY_GLOBAL, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that waits to be admitted as `acquire` does, and releases on exit."""
        return super().__call__(key, **options)

    def acquire(self, key: K = ANY_GLOBAL, **options: Unpack[BlockingOptions]) -> Hold[K]:
        """Wait for `key` and return a hold, which the caller must release.

        It raises `AcquireTimeout` after `timeout`. Ctrl-C ends the wait with nothing queued or held.

        See [keyedlock.KeyedLock.acquire][].
        """
        return super().acquire(key, **options)

    def try_acquire(self, key: K = ANY_GLOBAL, **options: Unpack[BlockingOptions]) -> Hold[K] | None:
        """Return a hold if `key` can be had without waiting, and otherwise `None`.

        See [keyedlock.KeyedLock.try_acquire][].
        """
        return super().try_acquire(key, **options)

    def status(self, key: K = ANY_GLOBAL) -> Status:
        """Return who holds `key` and how many wait for it, across the backend.

        See [keyedlock.KeyedLock.status][].
        """
        return super().status(key)

    def refresh(self, key: K = ANY_GLOBAL) -> None:
        """Ask the limits' function about `key` again, and apply the answer to its waiters.

        See [keyedlock.Semaphore.refresh][].
        """
        check_key(self._label, key)
        limits = self._factory.limits(key)
        call(self._label, lambda: self._factory.refresh(key, limits))

    def is_active(self, key: K = ANY_GLOBAL) -> bool:
        """Say whether `key` is held or awaited through this object.

        See [keyedlock.KeyedLock.is_active][].
        """
        return super().is_active(key)


def blocking_factory_of(primitive: BlockingKeyed[K]) -> RequestFactory[K]:
    """Return the inside of a primitive, for the packages that are built on it."""
    return factory_of(primitive._inner)


async def _release(hold: Hold[Any] | None) -> None:
    if hold is not None:
        await hold._hold.release()


class KeyedLock(BlockingPrimitive[K]):
    """One thread at a time for each key, in the order of arrival.

    `on_lost` must be `"continue"`, and `on_event` must not block.

    See [keyedlock.KeyedLock][].
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
        on_deadlock: OnDeadlock = "raise",
        within: BlockingCounted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        reentrant: bool = False,
    ) -> None:
        super().__init__(keyedlock.KeyedLock(**async_arguments(locals())))

    def many(
        self, *keys: K, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        """Return a context manager that holds all of `keys`, taken in an order that cannot deadlock.

        See [keyedlock.KeyedLock.many][].
        """
        return self._many(keys, options)

    def guard(
        self, *, key: str | Callable[..., K], **options: Unpack[BlockingOptions]
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Return a decorator that holds a key during each call of a plain function.

        `key` is the name of one of its parameters, or a function of its arguments.

        See [keyedlock.KeyedLock.guard][].
        """
        return self._guard({"key": key}, options)


class ReadWriteLock(BlockingKeyed[K]):
    """Many reading threads, or one that writes, for each key.

    See [keyedlock.ReadWriteLock][].
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
        on_deadlock: OnDeadlock = "raise",
        within: BlockingCounted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        reentrant: bool = False,
    ) -> None:
        super().__init__(keyedlock.ReadWriteLock(**async_arguments(locals())))

    def read(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that holds `key` together with other readers.

        See [keyedlock.ReadWriteLock.read][].
        """
        request = self._inner.read(key, **self._checked(options))
        return SyncBlock(self._label, request, self._wrap, self._waits_for_release)

    def write(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that holds `key` alone.

        See [keyedlock.ReadWriteLock.write][].
        """
        request = self._inner.write(key, **self._checked(options))
        return SyncBlock(self._label, request, self._wrap, self._waits_for_release)


class Semaphore(BlockingCounted[K]):
    """Up to `slots` threads at a time for each key. A `slots` function runs in the calling thread.

    See [keyedlock.Semaphore][].
    """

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
        on_deadlock: OnDeadlock = "raise",
        within: BlockingCounted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        fallback: BlockingCounted[Any] | None = None,
    ) -> None:
        super().__init__(keyedlock.Semaphore(**async_arguments(locals())))

    def many(
        self, *keys: K, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        """Return a context manager that holds all of `keys`, taken in an order that cannot deadlock.

        See [keyedlock.Semaphore.many][].
        """
        return self._many(keys, options)

    def guard(
        self, *, key: str | Callable[..., K] | None = None, **options: Unpack[BlockingOptions]
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Return a decorator that holds a slot during each call of a plain function.

        See [keyedlock.Semaphore.guard][].
        """
        return self._guard({} if key is None else {"key": key}, options)


class Limiter(BlockingCounted[K]):
    """Limits the rate and the concurrency of each key. Functions of the key run in the calling thread.

    See [keyedlock.Limiter][].
    """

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
        on_deadlock: OnDeadlock = "raise",
        within: BlockingCounted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        fallback: BlockingCounted[Any] | None = None,
    ) -> None:
        super().__init__(keyedlock.Limiter(*rates, **async_arguments(locals(), but="rates")))

    def run(
        self,
        key: K,
        fn: Callable[[*Ts], T],
        /,
        *args: *Ts,
        job_id: Hashable | None = None,
        retry: Retries | None = None,
        **options: Unpack[BlockingOptions],
    ) -> T:
        """Return `fn(*args)`, called in this thread once the limits of `key` admit it.

        A `job_id` refuses a duplicate and lets `cancel` find the job. Each retry is admitted anew.

        See [keyedlock.Limiter.run][].
        """
        if job_id is None and retry is None:
            return super().run(key, fn, *args, **options)
        check_plain(self._label, fn)
        retry = check_job(self._label, job_id, retry)
        terms = self._factory.terms(key, self._checked(options))
        return ThreadJob(self._factory, retry).run(
            key, terms, job_id, lambda portal, hold: call_holding(self, self._wrap(portal, hold), fn, args)
        )

    def cancel(self, key: K, job_id: Hashable) -> bool:
        """Withdraw a job of this process, whose `run` raises `ExecutionCancelled`. Say if there was one.

        A function that has started goes on. It keeps its hold and its result, and is not retried.
        """

        async def cancel() -> bool:
            return bool(self._inner.cancel(key, job_id))

        return call(self._label, cancel)

    def pause(self, key: K, duration: Duration) -> None:
        """Admit nobody on `key`, in any process, for `duration`.

        See [keyedlock.Limiter.pause][].
        """
        call(self._label, lambda: self._inner.pause(key, duration))

    def resume(self, key: K) -> None:
        """End the pause of `key`, in every process.

        See [keyedlock.Limiter.resume][].
        """
        call(self._label, lambda: self._inner.resume(key))

    def reset(self, key: K) -> None:
        """Make the rates of `key`, its pause and what it has learnt as though it was never used.

        See [keyedlock.Limiter.reset][].
        """
        check_key(self._label, key)
        limits = self._factory.limits(key)
        call(self._label, lambda: self._factory.reset(key, limits))

    def add(self, key: K, n: int, id: Hashable | None = None) -> None:
        """Add `n` to each `Reservoir` of `key`, unless `id` was added to it in the last day.

        See [keyedlock.Limiter.add][].
        """
        check_key(self._label, key)
        limits = self._factory.limits(key)
        call(self._label, lambda: self._factory.add(key, limits, n, id))

    def usage(self, key: K = ANY_GLOBAL) -> Usage:
        """Return what is left of each rate of `key`, without spending any.

        See [keyedlock.Limiter.usage][].
        """
        check_key(self._label, key)
        limits = self._factory.limits(key)
        usage: Usage = call(self._label, lambda: self._factory.usage(key, limits))
        return usage

    def guard(
        self,
        *,
        key: str | Callable[..., K] | None = None,
        cost: int | str | Callable[..., int] = 1,
        retry: Retries | None = None,
        timeout: Duration | None = None,
        priority: float = 0,
        weight: int = 1,
        on_lost: OnlyContinue | None = None,
        outer_key: Hashable | None = None,
        label: str | None = None,
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Return a decorator that passes each call of a plain function through `run`.

        See [keyedlock.Limiter.guard][].
        """
        retry = check_job(self._label, None, retry)
        options = BlockingOptions(
            timeout=timeout, priority=priority, weight=weight, on_lost=on_lost, label=label
        )
        if outer_key is not None:
            options["outer_key"] = outer_key
        return self._guard(limiter_sources(key, cost, options), options, retry=retry)
