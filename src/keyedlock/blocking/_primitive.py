"""What the blocking KeyedLock, Semaphore and Limiter have in common."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, Generic, TypedDict, TypeVar, TypeVarTuple, Unpack

import keyedlock
from keyedlock._api.checks import Duration
from keyedlock._api.keys import GLOBAL, K, check_key
from keyedlock._api.status import Status
from keyedlock._api.terms import Terms
from keyedlock._kernel.factory import RequestFactory
from keyedlock._layers.factory import levels_of
from keyedlock._primitives.counted import ANY_GLOBAL
from keyedlock._primitives.keyed import Keyed
from keyedlock._primitives.primitive import factory_of
from keyedlock.blocking._blocks import SyncBlock
from keyedlock.blocking._calls import PortalCall, ask, portal_for
from keyedlock.blocking._face import Face, OnlyContinue, check_on_lost, with_linked_docs
from keyedlock.blocking._functions import P, call_holding, check_plain, guard_with, innermost_hold
from keyedlock.blocking._hold import Hold
from keyedlock.blocking._portal import Portal, existing_portal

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


@with_linked_docs
class BlockingKeyed(Face[Any], Generic[K]):
    """Checks a request, and works out its limits, in the calling thread. The loop does the rest."""

    def __init__(self, inner: Keyed[K]) -> None:
        super().__init__(inner)
        check_on_lost(self._label, self._factory.on_lost)
        # Calls reach the loop in order, so whatever this process asks next comes after the release anyway.
        self._waits_for_release = any(
            getattr(factory.backend, "__keyedlock_confirms_release__", True)
            for factory in levels_of(self._factory)
        )

    def __repr__(self) -> str:
        return f"<blocking {self._label} active_count={self.active_count}>"

    def status(self, key: K) -> Status:
        """As [keyedlock.KeyedLock.status][]."""
        status: Status = ask(self._label, lambda: self._inner.status(key))
        return status

    @property
    def active_keys(self) -> frozenset[K]:
        """As [keyedlock.KeyedLock.active_keys][]."""
        self._catch_up()
        return frozenset(self._inner.active_keys)

    @property
    def active_count(self) -> int:
        """As [keyedlock.KeyedLock.active_count][]."""
        self._catch_up()
        return int(self._inner.active_count)

    def is_active(self, key: K) -> bool:
        """As [keyedlock.KeyedLock.is_active][]."""
        self._catch_up()
        return bool(self._inner.is_active(key))

    def wait_all(self, timeout: Duration | None = None) -> None:
        """As [keyedlock.KeyedLock.wait_all][]."""
        ask(self._label, lambda: self._inner.wait_all(timeout))

    def close(self, timeout: Duration | None = None) -> None:
        """As [keyedlock.KeyedLock.aclose][]."""
        ask(self._label, lambda: self._inner.aclose(timeout))

    @property
    def _factory(self) -> RequestFactory[K]:
        return factory_of(self._inner)

    def _catch_up(self) -> None:
        """Let the loop see to the releases that nobody waited for."""
        if not self._waits_for_release and (portal := existing_portal()) is not None:
            PortalCall(portal, lambda: asyncio.sleep(0)).finish()

    def _checked(self, options: BlockingOptions) -> Any:
        if options:
            check_on_lost(self._label, options.get("on_lost"))
        return options

    def _wrap(self, portal: Portal, hold: keyedlock.Hold[K]) -> Hold[K]:
        return Hold(self._label, self._waits_for_release, portal, hold)


@with_linked_docs
class BlockingPrimitive(BlockingKeyed[K]):
    """The ways to ask for a key."""

    def __call__(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that waits for `key` as `acquire` does, and holds it for the block."""
        request = self._inner(key, **self._checked(options))
        return SyncBlock(self._label, request, self._wrap, self._waits_for_release)

    def acquire(self, key: K, **options: Unpack[BlockingOptions]) -> Hold[K]:
        """As [keyedlock.KeyedLock.acquire][]. Ctrl-C ends the wait with nothing queued or held."""
        hold = self._take(self._factory.acquire, key, options)
        assert hold is not None
        return hold

    def try_acquire(self, key: K, **options: Unpack[BlockingOptions]) -> Hold[K] | None:
        """As [keyedlock.KeyedLock.try_acquire][]."""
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

        return PortalCall(portal, take, _give_back).ask(self._label)

    def _many(
        self, keys: tuple[K, ...], options: BlockingOptions
    ) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        def wrap(portal: Portal, holds: Mapping[K, keyedlock.Hold[K]]) -> Mapping[K, Hold[K]]:
            return MappingProxyType({key: self._wrap(portal, hold) for key, hold in holds.items()})

        many = self._inner.many(*keys, **self._checked(options))
        return SyncBlock(self._label, many, wrap, self._waits_for_release)

    def _guard(
        self, sources: Mapping[str, Any], options: BlockingOptions, **fixed: Any
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        self._factory.check_options(self._checked(options))
        return guard_with(self._label, self.run, sources, {"key": GLOBAL, **options, **fixed})


@with_linked_docs
class BlockingCounted(BlockingPrimitive[K]):
    """A primitive whose key defaults to `GLOBAL`."""

    def __call__(
        self, key: K = ANY_GLOBAL, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that waits to be admitted as `acquire` does, and releases on exit."""
        return super().__call__(key, **options)

    def acquire(self, key: K = ANY_GLOBAL, **options: Unpack[BlockingOptions]) -> Hold[K]:
        """As [keyedlock.KeyedLock.acquire][]."""
        return super().acquire(key, **options)

    def try_acquire(self, key: K = ANY_GLOBAL, **options: Unpack[BlockingOptions]) -> Hold[K] | None:
        """As [keyedlock.KeyedLock.try_acquire][]."""
        return super().try_acquire(key, **options)

    def status(self, key: K = ANY_GLOBAL) -> Status:
        """As [keyedlock.KeyedLock.status][]."""
        return super().status(key)

    def refresh(self, key: K = ANY_GLOBAL) -> None:
        """As [keyedlock.Semaphore.refresh][]."""
        check_key(self._label, key)
        limits = self._factory.limits(key)
        ask(self._label, lambda: self._factory.refresh(key, limits))

    def is_active(self, key: K = ANY_GLOBAL) -> bool:
        """As [keyedlock.KeyedLock.is_active][]."""
        return super().is_active(key)


async def _give_back(hold: Hold[Any] | None) -> None:
    if hold is not None:
        await hold._hold.release()
