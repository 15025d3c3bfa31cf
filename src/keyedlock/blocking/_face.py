"""What every blocking class is: a face on an async object that runs on the background loop."""

import inspect
import pkgutil
import re
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from keyedlock._api.errors import label_of


class _Named(Protocol):
    @property
    def name(self) -> str | None: ...


A = TypeVar("A", bound=_Named)
C = TypeVar("C", bound=type)

OnlyContinue: TypeAlias = Literal["continue"]

_LINK = re.compile(r"\[(keyedlock[\w.]+)\]\[\]")
_CANCELLATION = re.compile(r"\n\nCancellation:(\n .*)+")


class Face(Generic[A]):
    """It is pickled as its async object is."""

    def __init__(self, inner: A) -> None:
        self._inner = inner
        self._name = inner.name
        self._label = label_of(inner, inner.name)

    @property
    def name(self) -> str | None:
        """The name given to the constructor."""
        return self._name


def arguments(variables: dict[str, Any], but: str = "") -> dict[str, Any]:
    """Return the async constructor's arguments, given the blocking one's `locals()`."""
    given = {name: each for name, each in variables.items() if name not in ("self", but) and name[0] != "_"}
    for name in "within", "fallback":
        if isinstance(other := given.get(name), Face):
            given[name] = other._inner
        elif other is not None:
            kind = type(variables["self"]).__name__
            raise TypeError(f"{kind}: {name} must be a Semaphore or Limiter from keyedlock.blocking.")
    return given


def check_on_lost(label: str, on_lost: object) -> None:
    if on_lost == "cancel":
        raise ValueError(f"{label}: a thread cannot be interrupted, so on_lost must be 'continue'.")


def with_linked_docs(cls: C) -> C:
    """Follow each docstring's link to its async twin, which `help()` cannot do, and append what is there."""
    for member in (cls, *vars(cls).values()):
        if link := _LINK.search(member.__doc__ or ""):
            own = _LINK.sub(r"`\1`", inspect.cleandoc(member.__doc__ or ""))
            linked = _CANCELLATION.sub("", inspect.getdoc(pkgutil.resolve_name(link[1])) or "")
            member.__doc__ = f"{own}\n\n{linked}"
    return cls
