"""Which backend stands in for which, while `keyedlock.testing.override_backend` is in force."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from keyedlock._loop.per_loop import PerLoop

B = TypeVar("B")

_replacements: dict[int, object] = {}
_dependents: WeakKeyDictionary[PerLoop[Any], int] = WeakKeyDictionary()


def resolve(backend: B, dependent: PerLoop[Any]) -> B:
    """Return the backend to use for `backend`, and reset `dependent` whenever the answer changes."""
    _dependents[dependent] = id(backend)
    return cast(B, _replacements.get(id(backend), backend))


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
    for dependent, backend_id in list(_dependents.items()):
        if backend_id == id(backend):
            dependent.reset()
