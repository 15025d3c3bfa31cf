"""Which backend stands in for which, while `keyedlock.testing.override_backend` is in force."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from keyedlock._api.protocols import Backend
from keyedlock._loop.per_loop import PerLoop

B = TypeVar("B")

_replacements: dict[int, object] = {}
_dependents: WeakKeyDictionary[PerLoop[Any], int] = WeakKeyDictionary()  # Each one's backend, by id.


class Override:
    """The base of the wrapper that `override_backend` puts around a replacement."""

    def __init__(self, wrapped: Backend) -> None:
        self.wrapped = wrapped


def unwrapped(backend: object) -> object:
    """Return the backend that keeps the data, however many overrides are nested around it."""
    while isinstance(backend, Override):
        backend = backend.wrapped
    return backend


def resolve(backend: B, dependent: PerLoop[Any]) -> B:
    """Return the backend to use for `backend`, and reset `dependent` whenever the answer changes."""
    _dependents[dependent] = id(backend)
    return cast(B, _replacements.get(id(backend), backend))


def all_dependents() -> list[PerLoop[Any]]:
    """Return the states of every object that has been used on a backend."""
    # `keyrefs` is an atomic copy. Iterating would fail if another thread added one meanwhile.
    return [dependent for ref in _dependents.keyrefs() if (dependent := ref()) is not None]


def dependents_of(backend: object) -> list[PerLoop[Any]]:
    """Return those that were built on `backend`, or are using it as a replacement."""
    ids = {id(backend)} | {key for key, other in _replacements.copy().items() if unwrapped(other) is backend}
    return [dependent for dependent in all_dependents() if _dependents[dependent] in ids]


@contextmanager
def overridden(backend: object, replacement: object) -> Iterator[None]:
    outer = _replacements.get(id(backend))
    _switch(backend, replacement)
    try:
        yield
    finally:
        _switch(backend, outer)


def _switch(backend: object, replacement: object) -> None:
    if replacement is None:
        del _replacements[id(backend)]
    else:
        _replacements[id(backend)] = replacement
    for dependent in all_dependents():
        if _dependents[dependent] == id(backend):
            dependent.reset()
