"""The backend for one process."""

import asyncio
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, NoReturn, Protocol, Self, TypeVar, cast

from keyedlock._api.protocols import Keyspace
from keyedlock._api.status import Holder
from keyedlock._kernel.engine import Engine, LoopTime
from keyedlock._loop.per_loop import PerLoop


class Anchored(Protocol):
    """What a backend keeps for one name. Its data is in the container `anchor`, and refers back to it."""

    @property
    def anchor(self) -> object: ...


A = TypeVar("A", bound=Anchored)


class ByName(Generic[A]):
    """Keeps a name's object alive while it has data or a user: only its `anchor` is held strongly."""

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[Hashable, A] = weakref.WeakValueDictionary()
        self._anchors: dict[weakref.ref[A], object] = {}

    def get(self, name: Hashable, make: Callable[[], A]) -> A:
        found = self._objects.get(name)
        if found is None:
            found = self._objects[name] = make()
            self._anchors[weakref.ref(found, self._anchors.pop)] = found.anchor
        return found

    def all(self) -> list[A]:
        return list(self._objects.values())


_REMEDY = (
    "It serves one loop at a time, and keyedlock.blocking has a loop of its own. Make one for each, or share "
    "a SQLiteBackend, a RedisBackend or a PostgresBackend."
)


class MemoryBackend:
    """Keeps the queues in this process. Primitives that share one, and a name, share their keys.

    It serves one event loop at a time. Requests end with their loop, and what the rates have counted carries
    over to the next.
    """

    def __init__(self) -> None:
        self._engines: ByName[Engine] = ByName()
        self._stores: ByName[Anchored] = ByName()
        self._deadlines = PerLoop("MemoryBackend", self._start, LoopTime.clear, remedy=_REMEDY)
        self._on_real_time = True
        self._last_loop: asyncio.AbstractEventLoop | None = None
        self._is_contested = False

    def keyspace(self, name: str, on_reaped: Callable[[Any, Holder], None]) -> Keyspace:
        """Return the keys of `name`. Primitives call this; see `Backend`."""
        self._deadlines.get()
        return self._engines.get(name, lambda: Engine(self._deadlines.get, is_contested=self._is_contested))

    async def aclose(self) -> None:
        """Do nothing, as there is nothing to disconnect. A program can thus close any backend in one way."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A MemoryBackend cannot be pickled, as its keys exist only in this process.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "MemoryBackend":
        return type(self)()

    def __keyedlock_store__(self, kind: type[A], name: str) -> A:
        """Return the one `kind` of store that `name` has here, such as its claims."""
        return cast(A, self._stores.get((kind, name), kind))

    def _start(self, loop: asyncio.AbstractEventLoop) -> LoopTime:
        deadlines = LoopTime(loop)
        # Times read from a test's virtual clock mean nothing on any other loop.
        was_real, self._on_real_time = self._on_real_time, deadlines.is_real
        self._is_contested |= self._last_loop is not None and not self._last_loop.is_closed()
        self._last_loop = loop
        for engine in self._engines.all():
            engine.move_to(
                deadlines, keep_rates=was_real and self._on_real_time, is_contested=self._is_contested
            )
        return deadlines
