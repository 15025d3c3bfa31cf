"""One holder per key, for threads."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Unpack

import keyedlock
from keyedlock._core.checks import Duration
from keyedlock._core.events import Event
from keyedlock._core.keys import K
from keyedlock._core.protocols import Backend
from keyedlock.blocking._functions import P
from keyedlock.blocking._hold import Hold
from keyedlock.blocking._primitive import OnLost, Options, Primitive, T


class KeyedLock(Primitive[K]):
    """`keyedlock.KeyedLock` for threads, with the same arguments. The constructor starts nothing.

    A loss only sets `hold.lost`. `on_event` runs on keyedlock's own thread, and must not block.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnLost = "continue",
        on_event: Callable[[Event[K]], object] | None = None,
    ) -> None:
        super().__init__(
            keyedlock.KeyedLock(
                name=name,
                backend=backend,
                max_waiters=max_waiters,
                max_hold=max_hold,
                on_lost=on_lost,
                on_event=on_event,
            )
        )

    def many(self, *keys: K, **options: Unpack[Options]) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        """Return a context manager that holds all of `keys` or none, whatever order callers name them in."""
        return self._many(keys, options)

    def guard(
        self, *, key: str | Callable[..., K], **options: Unpack[Options]
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Return a decorator that runs a plain function under `run`, and keeps its signature.

        Args:
            key: The name of the parameter that is the key, or a function of some of the parameters.
            **options: As for any request.
        """
        return self._guard({"key": key}, {}, options)
