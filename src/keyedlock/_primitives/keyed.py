"""What every primitive has: its settings, a view of its keys, and a way to close."""

import functools
import gc
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar, Generic
from weakref import WeakValueDictionary

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.construction import checked_subject
from keyedlock._api.events import OnEvent, hooks_of
from keyedlock._api.keys import InnerName, K, backend_name, check_key
from keyedlock._api.pickling import MadeAnew, PickledAsArguments
from keyedlock._api.protocols import Backend
from keyedlock._api.status import Status
from keyedlock._api.terms import OnDeadlock, OnLost, check_on_lost, check_per_key, is_first_choice
from keyedlock._jobs import draining
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.memory_backend import MemoryBackend
from keyedlock._kernel.request import Settings
from keyedlock._loop.cancellation import GRACE


class Keyed(PickledAsArguments, Generic[K]):
    """The public side of a `RequestFactory`. A subclass gives the limits, and the options that it accepts."""

    _accepted: ClassVar[frozenset[str]]
    _kind: ClassVar[str]
    _usage: ClassVar[str] = "lock(key)"
    _name_prefix: ClassVar[str] = ""  # If set, its names never meet those of other classes.

    def __init__(
        self,
        name: str | None,
        backend: Backend | None,
        max_waiters: int | None,
        max_hold: Duration | None,
        on_lost: OnLost | None,
        on_event: OnEvent[K],
        on_deadlock: OnDeadlock,
        within: "Keyed[Any] | None" = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        fallback: "Keyed[Any] | None" = None,
    ) -> None:
        subject = checked_subject(self, name, backend)
        self._label = label = subject.label
        if backend is not None and name is not None and not self._name_prefix:
            self._name_owner = _claim_name(label, self._kind, name, backend)
        hooks = hooks_of(label, on_event)
        if max_waiters is not None:
            max_waiters = checks.count(f"{label}: max_waiters", max_waiters, minimum=0)
        seconds = None if max_hold is None else checks.seconds(f"{label}: max_hold", max_hold)
        # A request ends its own hold on time. The backend gets the later limit, for a process that stalls.
        self._max_hold = None if seconds is None else seconds + GRACE
        make_factory = _factory_maker(label, within, outer_key, share, fallback)
        raises = not is_first_choice(f"{label}: on_deadlock", on_deadlock, "log", "raise")
        stored_name = backend_name(
            InnerName(f"{self._name_prefix}{name}") if self._name_prefix else name or ""
        )
        settings = Settings(subject, max_waiters, seconds, hooks, raises, stored_name)
        self._factory: RequestFactory[K] = make_factory(
            settings,
            MemoryBackend() if backend is None else backend,
            None if on_lost is None else check_on_lost(f"{label}: on_lost", on_lost),
            self._accepted,
        )
        self._keywords: dict[str, Any] = {
            "name": name,
            "backend": backend,
            "max_waiters": max_waiters,
            "max_hold": max_hold,
            "on_lost": on_lost,
            "on_event": hooks,
            "on_deadlock": on_deadlock,
        }
        if within is not None:
            self._keywords |= {"within": within, "outer_key": outer_key, "share": share}
        if fallback is not None:
            self._keywords["fallback"] = MadeAnew(fallback)

    if not TYPE_CHECKING:

        def _refuse_misuse(self, *args):
            raise TypeError(f"{self._label}: to hold a key, write `async with {self._usage}:`.")

        __aenter__ = __aexit__ = __enter__ = __exit__ = __getitem__ = _refuse_misuse
        __iter__ = None  # Or `__getitem__` would make it look iterable.

    def __repr__(self) -> str:
        return f"<{self._label} active_count={self.active_count}>"

    @property
    def name(self) -> str | None:
        """The name given to the constructor."""
        return self._factory.subject.name

    async def status(self, key: K) -> Status:
        """Return who holds `key` and how many wait for it, across the backend.

        Cancellation:
            Nothing changes.
        """
        check_key(self._label, key)
        return await self._factory.status(key)

    @property
    def active_keys(self) -> frozenset[K]:
        """A snapshot of the keys that are held or awaited in this process."""
        return frozenset(self._factory.active_keys().copy())

    @property
    def active_count(self) -> int:
        """How many keys are held or awaited in this process."""
        return len(self._factory.active_keys())

    def is_active(self, key: K) -> bool:
        """Say whether `key` is held or awaited in this process."""
        check_key(self._label, key)
        return key in self._factory.active_keys()

    async def wait_all(self, timeout: Duration | None = None) -> None:
        """Wait for all that is held or queued on this event loop now, and not for later work.

        It never raises the work's errors, and always yields to the loop.

        Cancellation:
            The work is untouched.

        Raises:
            TimeoutError: `timeout` passed. The work is untouched.
            Deadlock: The caller is part of the work.
        """
        seconds = checks.timeout_seconds(f"{self._label}: timeout", timeout)
        await draining.wait_all(self._factory, seconds)

    async def aclose(self, timeout: Duration | None = None) -> None:
        """Refuse new requests with `Closed`, and wait for the work that is left. It may be called again.

        That work, and the tasks that it starts, may still ask for keys, and are waited for too. Other event
        loops are not affected.

        Cancellation:
            New requests stay refused, and the work is untouched.

        Raises:
            TimeoutError: `timeout` passed. Waiters got `Closed`, and submitted work was cancelled and has
                ended. Blocks in other tasks go on.
            Deadlock: The caller is part of the work. Nothing was closed.
        """
        seconds = checks.timeout_seconds(f"{self._label}: timeout", timeout)
        await draining.close(self._factory, seconds)


class _NameOwner(str):
    """The kind of primitive that has a name on a backend. Those primitives keep it alive."""


_name_owners: WeakValueDictionary[tuple[int, str], _NameOwner] = WeakValueDictionary()


def _claim_name(label: str, kind: str, name: str, backend: Backend) -> _NameOwner:
    """Refuse a name that another kind of primitive has, as each would judge a key by its own limits."""
    place = id(backend), backend_name(name)
    if _name_owners.get(place, kind) != kind:
        gc.collect()  # One that was dropped may be waiting for the collector.
    if (owner := _name_owners.setdefault(place, _NameOwner(kind))) != kind:
        raise ValueError(f"{label}: a {owner} has this name on the same backend. Give each its own.")
    return owner


def _factory_maker(
    label: str, within: object, outer_key: Any, share: Any, fallback: object
) -> Callable[..., RequestFactory[Any]]:
    """Check the arguments that involve other primitives, and return what makes the factory for them."""
    if outer_key is not None and not callable(outer_key):
        raise TypeError(f"{label}: outer_key must be a function of the key. A request's can be a key itself.")
    check_per_key(f"{label}: outer_key", outer_key)
    check_per_key(f"{label}: share", share)
    if not callable(share):
        share = checks.count(f"{label}: share", share)
    if within is None and (outer_key is not None or share != 1):
        raise ValueError(f"{label}: outer_key and share need a within=.")
    outer, stand_in = (
        _counted_factory(f"{label}: within", within),
        _counted_factory(f"{label}: fallback", fallback),
    )
    if stand_in is not None and not isinstance(stand_in.backend, MemoryBackend):
        raise ValueError(f"{label}: a fallback must be in memory, to work when the backend does not.")
    if outer is None and stand_in is None:
        return RequestFactory
    from keyedlock._layers.factory import ChainFactory, Links  # Slow to import.

    return functools.partial(ChainFactory, links=Links(outer, outer_key, share, stand_in))


def _counted_factory(what: str, other: object) -> RequestFactory[Any] | None:
    if other is None:
        return None
    if not isinstance(other, Keyed) or "weight" not in other._accepted:
        kind = f"{type(other).__module__.split('._')[0]}.{type(other).__name__}"
        raise TypeError(f"{what} must be a keyedlock.Semaphore or keyedlock.Limiter, not a {kind}.")
    return other._factory
