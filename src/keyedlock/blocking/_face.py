"""What every blocking class is: a face on an async object that runs on the background loop."""

import functools
import inspect
import pkgutil
import re
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from keyedlock._api.capabilities import for_threads
from keyedlock._api.errors import Subject
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.request import LoopState
from keyedlock._unique.claims import Claims
from keyedlock.blocking._portal import existing_portal
from keyedlock.blocking._workers import hosted_factories

A = TypeVar("A")
C = TypeVar("C", bound=type)

OnlyContinue: TypeAlias = Literal["continue"]

_LINK = re.compile(r"\[(keyedlock[\w.]+)\]\[\]")
_CANCELLATION = re.compile(r"\n\nCancellation:(\n .*)+")


class Face(Generic[A]):
    """It is pickled as its async object is."""

    def __init__(self, inner: A) -> None:
        self._inner = inner
        subject = self._host()
        self._label, self._name = subject.label, subject.name

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._host()

    @property
    def name(self) -> str | None:
        """The name given to the constructor."""
        return self._name

    def _host(self) -> Subject:
        """Return what `host` returns for the inside of `_inner`."""
        raise NotImplementedError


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


def host(inside: RequestFactory[Any] | Claims, factory: RequestFactory[Any]) -> Subject:
    """Have the inside of an async object, which takes its holds through `factory`, work for threads."""
    check_on_lost(inside.subject.label, factory.on_lost)
    inside.host(functools.partial(for_threads, inside.subject.label), _end_on_its_loop)
    hosted_factories[id(factory)] = factory
    return inside.subject


def _end_on_its_loop(state: LoopState) -> None:
    # `override_backend` ends it from the test's thread.
    portal = existing_portal()
    if portal is not None and portal.loop is state.loop:
        portal.post(state.end)
    else:
        state.end()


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
