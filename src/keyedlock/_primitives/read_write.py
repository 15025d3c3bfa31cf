"""Many readers or one writer per key."""

import dataclasses
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.events import OnEvent
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._api.protocols import Backend
from keyedlock._api.terms import Limits, OnDeadlock, OnLost, Options
from keyedlock._layers import reentry
from keyedlock._primitives.keyed import Keyed
from keyedlock._primitives.primitive import Counted

# It is a semaphore in which a writer weighs all the slots. Every process must agree on this number.
_SLOTS = 10**9


class ReadWriteLock(Keyed[K]):
    """Any number of readers, or one writer, per key. They share one queue, so neither side starves.

    The arguments are those of `KeyedLock`. `reentrant` is about writers, as a reader may always enter again.
    It never shares keys with another kind of primitive, whatever their names. In `status`, a reader's
    `weight` is 1 and a writer's is more.
    """

    _kind = "ReadWriteLock"
    _usage = "lock.read(key)"
    _accepted = frozenset({"timeout", "priority", "on_lost", "label"})
    _name_prefix = "rw:"

    def __init__(
        self,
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
        reentrant: bool = False,
    ) -> None:
        super().__init__(
            name, backend, max_waiters, max_hold, on_lost, on_event, on_deadlock, within, outer_key, share
        )
        self._factory.set_limits(Limits(_SLOTS, {}, self._max_hold))
        checks.flag(f"{self._label}: reentrant", reentrant)
        self._factory.request = reentry.reentrant(
            self._factory.request, lambda terms: reentrant or terms.weight == 1
        )
        self._remember(ReadWriteLock, self._label, reentrant=reentrant, **self._keywords)

    def read(self, key: K, **options: Unpack[Options]) -> AbstractAsyncContextManager[Hold[K], None]:
        """Return a context manager that shares `key` with other readers, after any writer that asked before.

        A task that is already reading or writing `key` is admitted at once, and shares that hold.

        Cancellation:
            A waiting task leaves the queue, and one in the block releases the key, without awaiting anything.

        Raises:
            HoldLost: The hold was lost, and the block was interrupted or never started.
        """
        return self._factory.request(key, self._factory.terms(key, options))

    def write(self, key: K, **options: Unpack[Options]) -> AbstractAsyncContextManager[Hold[K], None]:
        """Return a context manager that has `key` to itself. Cancellation and loss are as for `read`.

        Raises:
            Deadlock: The task is reading `key`. Two readers that both upgraded would wait for each other.
        """
        terms = dataclasses.replace(self._factory.terms(key, options), weight=_SLOTS)
        return self._factory.request(key, terms)
