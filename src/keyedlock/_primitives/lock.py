"""One holder per key."""

from collections.abc import Callable, Hashable, Mapping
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
from keyedlock._primitives.primitive import AsyncFunction, Counted, P, Primitive, T


class KeyedLock(Primitive[K]):
    """One holder per key, admitted in the order of asking. The constructor starts nothing and needs no loop.

    Args:
        name: Shown in events and errors. With a `backend` it is required: the same name means the same keys.
        backend: Where the queues live. The default is private and in memory.
        max_waiters: How many requests of this process may wait for one key. One more gets `QueueFull`.
        max_hold: Work that lasts longer than this loses its hold. The next waiter is admitted when the
            cancelled work has ended, or after 5 seconds.
        on_lost: `"cancel"` interrupts the work, which raises `HoldLost`. `"continue"` only sets `hold.lost`.
        on_event: A function, or a sequence of them, that is given each `Event`. If one raises,
            that is logged and nothing else changes.
        on_deadlock: What happens when tasks wait for one another in a circle that no timeout or `max_hold`
            will end. With `"raise"`, the request that closed it gets `Deadlock`. `"log"` only logs it, once.
        within: A `Semaphore` or `Limiter` that every request takes as well, after its own key. Keys take
            turns at it, and a request that is turned away at either level has spent nothing.
        outer_key: A function from a key to the key that it takes of `within`. The default is `GLOBAL`.
        share: How many turns a busy key gets at `within` in each round, or a function from a key to that.
        reentrant: Lets a task enter a key that it holds. The tasks that it starts queue like any other.
    """

    _kind = "KeyedLock"
    _accepted = frozenset({"timeout", "priority", "on_lost", "label"})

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
        self._factory.set_limits(Limits(1, {}, self._max_hold))
        self._is_reentrant = checks.flag(f"{self._label}: reentrant", reentrant)
        if reentrant:
            self._factory.request = reentry.reentrant(self._factory.request)
        self._remember(KeyedLock, self._label, reentrant=reentrant, **self._keywords)

    def __call__(self, key: K, **options: Unpack[Options]) -> AbstractAsyncContextManager[Hold[K], None]:
        """Return a context manager that waits for `key`, holds it for the block, and releases it.

        Cancellation:
            A waiting task leaves the queue, and one in the block releases the key, without awaiting anything.

        Raises:
            HoldLost: The hold was lost, and the block was interrupted or never started.
        """
        factory = self._factory
        terms = factory.plain_terms
        if options:
            timeout, timed = factory.timed
            terms = timed if len(options) == 1 and options.get("timeout") is timeout else None
        if terms is None or type(key) not in factory.key_forms.unchecked or not key:
            terms = factory.terms(key, options)
        request = factory.request  # Python 3.11 calls an attribute more slowly than a variable.
        return request(key, terms)

    def many(
        self, *keys: K, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Mapping[K, Hold[K]], None]:
        """Return a context manager that holds all of `keys`, and gives a mapping of key to hold.

        Callers cannot deadlock, whatever order they name the keys in. Repeats count once, and `timeout` is
        for them all together.

        Cancellation:
            None of the keys stays held. The same goes for a timeout.
        """
        return self._many(keys, options, self._is_reentrant)

    def guard(
        self, *, key: str | Callable[..., K], **options: Unpack[Options]
    ) -> Callable[[AsyncFunction[P, T]], AsyncFunction[P, T]]:
        """Return a decorator that runs an async function under `run`, and keeps its signature.

        Args:
            key: The name of the parameter that is the key, or a function of some of the parameters, which
                are matched by name.
            **options: As for any request.
        """
        return self._guard({"key": key}, options)
