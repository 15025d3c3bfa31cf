"""Putting a backend on the background loop without taking it away from the process's async code."""

import asyncio
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from keyedlock._core import overrides
from keyedlock._core.loops import PerLoop
from keyedlock._core.portable import PortableBackend
from keyedlock._core.protocols import Backend
from keyedlock._memory.backend import MemoryBackend
from keyedlock._primitives.primitive import Primitive
from keyedlock._primitives.session import Session
from keyedlock.blocking._portal import existing_portal

if TYPE_CHECKING:
    from keyedlock.redis import RedisBackend

T = TypeVar("T")

_twins: "weakref.WeakKeyDictionary[RedisBackend, RedisBackend]" = weakref.WeakKeyDictionary()
_client_users: "weakref.WeakKeyDictionary[RedisBackend, int]" = weakref.WeakKeyDictionary()


def host(primitive: Primitive[Any]) -> None:
    """Have a new async primitive work for threads."""

    def start(backend: Backend, loop: asyncio.AbstractEventLoop) -> Session:
        return Session(primitive._settings, primitive._plain_terms, backend, loop)

    primitive._sessions = per_portal(primitive._label, primitive._backend, start, _end_session)


def per_portal(
    label: str,
    backend: Backend,
    start: Callable[[Backend, asyncio.AbstractEventLoop], T],
    end: Callable[[T], object] | None = None,
) -> PerLoop[T]:
    """Return state that `start` makes from what stands for `backend` on the background loop."""
    state: PerLoop[T] = PerLoop(
        label, lambda loop: start(_for_threads(label, overrides.resolve(backend, state)), loop), end
    )
    return state


def _end_session(session: Session) -> None:
    # `override_backend` ends it from the test's thread.
    portal = existing_portal()
    if portal is not None and portal.loop is session.loop:
        portal.post(session.end)
    else:
        session.end()


def _for_threads(label: str, backend: Backend) -> Backend:
    if isinstance(backend, PortableBackend):
        wrapped = _for_threads(label, backend.wrapped)
        return backend if wrapped is backend.wrapped else PortableBackend(wrapped)
    if isinstance(backend, MemoryBackend):
        _take(label, backend._deadlines, "a MemoryBackend")
    elif "keyedlock.redis" in sys.modules:
        from keyedlock.redis import RedisBackend

        if isinstance(backend, RedisBackend):
            return _twin_of(backend) if isinstance(backend._target, str) else _borrow(label, backend)
    return backend


def _twin_of(backend: "RedisBackend") -> "RedisBackend":
    """Return a backend like this one, with connections and leases of its own."""
    from keyedlock.redis import RedisBackend

    if backend not in _twins:
        timing = backend._timing
        _twins[backend] = RedisBackend(
            backend._target,
            prefix=backend._prefix,
            lease=timing.lease,
            unavailable_after=timing.unavailable_after,
        )
    return _twins[backend]


def _borrow(label: str, backend: "RedisBackend") -> "RedisBackend":
    """Return a backend on the user's own client, which cannot be copied."""
    if _client_users.get(backend, os.getpid()) != os.getpid():
        raise RuntimeError(
            f"{label}: its Redis client was used before this process was forked, and has the parent's "
            "connections. Make the client and the backend after the fork, or give RedisBackend a URL."
        )
    _take(label, backend._links, "a RedisBackend on your own client")
    _client_users[backend] = os.getpid()
    return backend


def _take(label: str, state: PerLoop[Any], what: str) -> None:
    try:
        state.get()
    except RuntimeError:
        raise RuntimeError(
            f"{label}: {what} serves either async code or keyedlock.blocking, and a running event loop has "
            "this one. Make one for each, or share a RedisBackend that is made from a URL."
        ) from None
