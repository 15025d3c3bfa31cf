"""A number of slots per key, for threads."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Unpack

import keyedlock
from keyedlock._core.checks import Duration
from keyedlock._core.events import Event
from keyedlock._core.keys import GLOBAL, K
from keyedlock._core.protocols import Backend
from keyedlock.blocking._functions import P
from keyedlock.blocking._hold import Hold
from keyedlock.blocking._primitive import Counted, OnLost, Options, T


class Semaphore(Counted[K]):
    """`keyedlock.Semaphore` for threads. A `slots` function runs in the calling thread. See `KeyedLock`."""

    def __init__(
        self,
        slots: int | Callable[[K], int],
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnLost = "continue",
        on_event: Callable[[Event[K]], object] | None = None,
    ) -> None:
        super().__init__(
            keyedlock.Semaphore(
                slots,
                name=name,
                backend=backend,
                max_waiters=max_waiters,
                max_hold=max_hold,
                on_lost=on_lost,
                on_event=on_event,
            )
        )

    def many(self, *keys: K, **options: Unpack[Options]) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        """As `KeyedLock.many`. It takes `weight` slots of each key."""
        return self._many(keys, options)

    def guard(
        self, *, key: str | Callable[..., K] | None = None, **options: Unpack[Options]
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """As `KeyedLock.guard`. Without `key`, every call uses `GLOBAL`."""
        return self._guard({} if key is None else {"key": key}, {"key": GLOBAL}, options)
