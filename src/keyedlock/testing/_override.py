"""Replacing a backend for the length of a test."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, cast

from keyedlock._api.construction import check_backend
from keyedlock._api.portable import encode_key
from keyedlock._api.protocols import Backend, Keyspace, Ticket
from keyedlock._api.status import Holder
from keyedlock._loop.overrides import Override, overridden

# The coroutines of a keyspace that take a key first.
_ABOUT_A_KEY = {"add", "add_once", "pause", "refresh", "reset", "resume", "status", "usage"}


@contextmanager
def override_backend(backend: Backend, replacement: Backend) -> Iterator[None]:
    """Have everything that was built on `backend` use `replacement` for the length of the block.

    Keys follow Redis's rules, so a test refuses what production would. This needs no event loop, applies to
    the whole process, and can be nested. On entry and on exit, waiters get `Closed` and holds are lost.
    """
    for given in (backend, replacement):
        if given is None:
            raise TypeError("override_backend needs two backends, not None.")
        check_backend("override_backend", given)
    with overridden(backend, _PortableBackend(replacement)):
        yield


class _PortableBackend(Override):
    """Another backend under Redis's rules for keys, so that a test refuses what production would."""

    def keyspace(self, name: str, on_reaped: Callable[[Any, Holder], None]) -> Keyspace:
        return cast(Keyspace, _PortableKeyspace(self.wrapped.keyspace(name, on_reaped), encode_key))


class _PortableKeyspace:
    """Offers just what the keyspace that it wraps does, and checks each key first."""

    def __init__(self, wrapped: Keyspace, check: Callable[[Any], object]) -> None:
        self._wrapped = wrapped
        self._check = check

    def enter(self, ticket: Ticket) -> None:
        self._check(ticket.key)
        self._wrapped.enter(ticket)

    def rank(self, key: Hashable) -> Any:
        self._check(key)
        return self._wrapped.rank(key)

    def job_ids(self) -> "_PortableKeyspace":
        return _PortableKeyspace(self._wrapped.job_ids(), lambda pair: [*map(encode_key, pair)])

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._wrapped, name)
        if name not in _ABOUT_A_KEY:
            return member

        async def checked(self: _PortableKeyspace, key: Hashable, *args: Any) -> Any:
            self._check(key)
            if name == "add_once":
                encode_key(args[-1], "an id that processes share")
            return await member(key, *args)

        return MethodType(checked, self)  # Only a method counts as a capability.
