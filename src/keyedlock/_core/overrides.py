"""Which backend stands in for which, while `keyedlock.testing.override_backend` is in force."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from keyedlock._core.loops import PerLoop
from keyedlock._core.protocols import Backend

B = TypeVar("B")

_replacements: dict[int, object] = {}
_dependents: WeakKeyDictionary[PerLoop[Any], int] = WeakKeyDictionary()


def check_backend(kind: str, backend: object) -> None:
    """Refuse a `backend=` that is not one, such as a URL or a client."""
    if backend is not None and (isinstance(backend, type) or not isinstance(backend, Backend)):
        raise TypeError(
            f"{kind}: backend must be a backend, such as MemoryBackend() or RedisBackend(url), "
            f"not {type(backend).__name__}."
        )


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
