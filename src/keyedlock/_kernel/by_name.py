"""What a `MemoryBackend` has for each name, kept only while it is in use or has something in it."""

import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class Anchored(Protocol):
    """An object whose `anchor` is a container that refers back to it exactly when it has data to keep."""

    @property
    def anchor(self) -> object: ...


A = TypeVar("A", bound=Anchored)


class ByName(Generic[A]):
    """Refers to each object weakly and to its anchor strongly, so an empty one goes with its last user."""

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[str, A] = weakref.WeakValueDictionary()
        self._anchors: dict[weakref.ref[A], object] = {}

    def get(self, name: str, make: Callable[[], A]) -> A:
        found = self._objects.get(name)
        if found is None:
            found = self._objects[name] = make()
            self._anchors[weakref.ref(found, self._anchors.pop)] = found.anchor
        return found

    def all(self) -> list[A]:
        return list(self._objects.values())
