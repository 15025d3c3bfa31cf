"""What the blocking classes have in common, and closing the backend that they use."""

import asyncio
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from keyedlock._api.capabilities import disconnect
from keyedlock._api.construction import check_backend
from keyedlock._api.errors import label_of
from keyedlock._api.protocols import Backend
from keyedlock._kernel.request import LoopState
from keyedlock._loop import overrides
from keyedlock.blocking._calls import call
from keyedlock.blocking._portal import existing_portal


class _Named(Protocol):
    @property
    def name(self) -> str | None: ...


A = TypeVar("A", bound=_Named)

OnlyContinue: TypeAlias = Literal["continue"]


class SyncWrapper(Generic[A]):
    """Wraps an async object that runs on the background loop. It can be pickled if that object can."""

    def __init__(self, inner: A) -> None:
        self._inner = inner
        self._name = inner.name
        self._label = label_of(inner, inner.name)

    @property
    def name(self) -> str | None:
        """The name given to the constructor."""
        return self._name


def async_arguments(variables: dict[str, Any], but: str = "") -> dict[str, Any]:
    """Return the async constructor's arguments, given the blocking one's `locals()`."""
    given = {name: each for name, each in variables.items() if name not in ("self", but) and name[0] != "_"}
    for name in "within", "fallback":
        if isinstance(other := given.get(name), SyncWrapper):
            given[name] = other._inner
        elif other is not None:
            kind = type(variables["self"]).__name__
            raise TypeError(f"{kind}: {name} must be a Semaphore or Limiter from keyedlock.blocking.")
    return given


def check_on_lost(label: str, on_lost: object) -> None:
    if on_lost == "cancel":
        raise ValueError(f"{label}: a thread cannot be interrupted, so on_lost must be 'continue'.")


def close(backend: Backend) -> None:
    """Release what this process's threads hold on `backend`, and close the connections that they use.

    Their holds are lost and their waiters get `Closed`, so drain the primitives first. A later call connects
    again. Async code that uses the same backend is not affected.
    """
    if backend is None:
        raise TypeError("blocking.close needs a backend, not None.")
    check_backend("blocking.close", backend)
    if asyncio._get_running_loop() is not None:
        raise RuntimeError(
            "blocking.close would block this thread's running event loop. Call it through asyncio.to_thread."
        )
    if existing_portal() is not None:
        call("blocking.close", lambda: _close_on_this_loop(backend))


async def _close_on_this_loop(backend: Backend) -> None:
    ended = [dependent.discard() for dependent in overrides.dependents_of(backend)]
    keyspaces = [state.keyspace for state in ended if isinstance(state, LoopState)]
    # This also lets the waiters that were just woken finish, or one of them could connect again.
    await asyncio.gather(asyncio.sleep(0), *(keyspace.flush() for keyspace in keyspaces))
    await disconnect(backend)
    for keyspace in keyspaces:  # This reaches the backend that a wrapper has inside.
        await disconnect(keyspace)
