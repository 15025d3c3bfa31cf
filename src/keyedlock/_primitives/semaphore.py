"""A number of slots per key."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.events import OnEvent
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._api.protocols import Backend
from keyedlock._api.terms import Limits, OnDeadlock, OnLost, Options, check_per_key
from keyedlock._loop.timers import real_monotonic
from keyedlock._primitives.primitive import AsyncFunction, Counted, P, T


class Semaphore(Counted[K]):
    """Up to `slots` of weight at once per key. A heavy request at the head is not overtaken by lighter ones.

    The keyword arguments are those of `KeyedLock`.

    Args:
        slots: The slots of every key, or a function from a key to its slots, called on each request.
            Its newest answer judges all of the key's waiters.
        fallback: A `Semaphore` or `Limiter` in memory, which admits in this one's place while the backend
            cannot be reached. `hold.is_fallback` says so.
    """

    _kind = "Semaphore"
    _usage = "semaphore(key)"
    _accepted = frozenset({"timeout", "priority", "weight", "on_lost", "label"})

    def __init__(
        self,
        slots: int | Callable[[K], int],
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnLost = "cancel",
        on_event: OnEvent[K] = None,
        on_deadlock: OnDeadlock = "raise",
        within: Counted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        fallback: Counted[Any] | None = None,
    ) -> None:
        super().__init__(
            name,
            backend,
            max_waiters,
            max_hold,
            on_lost,
            on_event,
            on_deadlock,
            within,
            outer_key,
            share,
            fallback,
        )
        check_per_key(f"{self._label}: slots", slots)
        self._slots = slots if callable(slots) else checks.count(f"{self._label}: slots", slots)
        self._factory.set_limits(
            self._limits_of if callable(self._slots) else Limits(self._slots, {}, self._max_hold)
        )
        self._remember(Semaphore, self._label, slots, **self._keywords)

    def many(
        self, *keys: K, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Mapping[K, Hold[K]], None]:
        """As `KeyedLock.many`, cancellation included. It takes `weight` slots of each key."""
        return self._many(keys, options)

    def guard(
        self, *, key: str | Callable[..., K] | None = None, **options: Unpack[Options]
    ) -> Callable[[AsyncFunction[P, T]], AsyncFunction[P, T]]:
        """As `KeyedLock.guard`. Without `key`, every call uses `GLOBAL`."""
        return self._guard({} if key is None else {"key": key}, options)

    def _limits_of(self, key: K) -> Limits:
        asked_at = real_monotonic()
        return Limits(self._slots_for(key, "slots", self._slots), {}, self._max_hold, asked_at)
