"""The blocking classes, on Django's database, with blocks that keep their keys until the transaction ends."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Generic, NoReturn, ParamSpec, TypedDict, TypeVar, Unpack

from keyedlock import blocking
from keyedlock._api.checks import Duration
from keyedlock._api.events import OnEvent
from keyedlock._api.keys import K
from keyedlock._api.protocols import Backend
from keyedlock._api.rates import Rate
from keyedlock._api.terms import OnDeadlock
from keyedlock._kernel.factory import RequestFactory
from keyedlock._layers.many import HoldsByKey
from keyedlock._primitives.primitive import ANY_GLOBAL
from keyedlock._transactions import SharedHolds
from keyedlock.blocking import Hold
from keyedlock.blocking._hold import is_released
from keyedlock.blocking._primitives import BlockingCounted, BlockingOptions
from keyedlock.blocking._wrapper import OnlyContinue
from keyedlock.django._backend import database_backend
from keyedlock.django._transactions import in_use, open_transactions

P = ParamSpec("P")
T = TypeVar("T")


class _Arguments(TypedDict, Generic[K], total=False):
    """The arguments that go to the blocking class as they are."""

    max_waiters: int | None
    max_hold: Duration | None
    on_lost: OnlyContinue
    on_event: OnEvent[K]
    on_deadlock: OnDeadlock
    within: BlockingCounted[Any] | None
    outer_key: Callable[[K], Hashable] | None
    share: int | Callable[[K], int]


class KeyedLock(blocking.KeyedLock[K]):
    """One holder for each key. In a transaction, a block, `run` or `guard` keeps its key until that ends.

    The transaction may enter the key again. If the hold is lost first, the commit raises `HoldLost`.
    With no `backend`, the keys are in the database `using`. See [keyedlock.blocking.KeyedLock][].
    """

    def __init__(
        self,
        *,
        name: str,
        using: str = "default",
        backend: Backend | None = None,
        reentrant: bool = False,
        **arguments: Unpack[_Arguments[K]],
    ) -> None:
        super().__init__(name=name, backend=_chosen(backend, using), reentrant=reentrant, **arguments)

    def __call__(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that holds `key` for the block, and until any open transaction ends."""
        return _keeping(self._factory, key, 1, super().__call__(key, **options))

    def many(
        self, *keys: K, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        """Return a context manager that holds all of `keys`, taking those that the transaction lacks."""
        return _keeping_many(self._factory, keys, 1, functools.partial(super().many, **options))


class ReadWriteLock(blocking.ReadWriteLock[K]):
    """Many readers or one writer for each key, until the transaction ends, as for `KeyedLock`.

    A transaction that has read a key cannot go on to write it. See [keyedlock.blocking.ReadWriteLock][].
    """

    def __init__(
        self,
        *,
        name: str,
        using: str = "default",
        backend: Backend | None = None,
        reentrant: bool = False,
        **arguments: Unpack[_Arguments[K]],
    ) -> None:
        super().__init__(name=name, backend=_chosen(backend, using), reentrant=reentrant, **arguments)

    def read(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that shares `key` with other readers, until any open transaction ends."""
        return _keeping(self._factory, key, 1, super().read(key, **options))

    def write(self, key: K, **options: Unpack[BlockingOptions]) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that holds `key` alone, until any open transaction ends."""
        return _keeping(self._factory, key, math.inf, super().write(key, **options))


class Semaphore(blocking.Semaphore[K]):
    """Up to `slots` holders for each key, until the transaction ends, as for `KeyedLock`.

    Entering a key again takes no more slots, unless it is with a greater `weight`.
    See [keyedlock.blocking.Semaphore][].
    """

    def __init__(
        self,
        slots: int | Callable[[K], int],
        *,
        name: str,
        using: str = "default",
        backend: Backend | None = None,
        fallback: BlockingCounted[Any] | None = None,
        **arguments: Unpack[_Arguments[K]],
    ) -> None:
        super().__init__(slots, name=name, backend=_chosen(backend, using), fallback=fallback, **arguments)

    def __call__(
        self, key: K = ANY_GLOBAL, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Hold[K], None]:
        """Return a context manager that holds a slot for the block, and until any open transaction ends."""
        return _keeping(self._factory, key, options.get("weight", 1), super().__call__(key, **options))

    def many(
        self, *keys: K, **options: Unpack[BlockingOptions]
    ) -> AbstractContextManager[Mapping[K, Hold[K]], None]:
        """Return a context manager that holds all of `keys`, taking those that the transaction lacks."""
        block_of = functools.partial(super().many, **options)
        return _keeping_many(self._factory, keys, options.get("weight", 1), block_of)


class Limiter(blocking.Limiter[K]):
    """A [keyedlock.blocking.Limiter][] on the database `using`, unless it is given a `backend`.

    It takes no notice of transactions: every entry spends, and a rollback gives nothing back.
    """

    def __init__(
        self,
        *rates: Rate | Callable[[K], Rate | Iterable[Rate]],
        concurrency: int | Callable[[K], int | None] | None = None,
        name: str,
        using: str = "default",
        backend: Backend | None = None,
        fallback: BlockingCounted[Any] | None = None,
        **arguments: Unpack[_Arguments[K]],
    ) -> None:
        backend = _chosen(backend, using)
        super().__init__(
            *rates, concurrency=concurrency, name=name, backend=backend, fallback=fallback, **arguments
        )


class UniqueJobs(blocking.UniqueJobs[K]):
    """A [keyedlock.blocking.UniqueJobs][] on the database `using`, unless it is given a `backend`.

    It takes no notice of transactions: a rollback does not undo a claim.
    """

    def __init__(
        self,
        *,
        name: str,
        using: str = "default",
        backend: Backend | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
    ) -> None:
        super().__init__(name=name, backend=_chosen(backend, using), on_lost=on_lost, on_event=on_event)


class _Block(Generic[T]):
    """What `contextmanager` gives, but it explains `async with`, and its type swallows no exception."""

    def __init__(self, block: AbstractContextManager[T]) -> None:
        self._block = block

    def __enter__(self) -> T:
        return self._block.__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        self._block.__exit__(*exc_info)

    async def __aenter__(self) -> NoReturn:
        raise TypeError(
            "A lock from keyedlock.django needs a plain `with`. Take it inside the function that you give to "
            "sync_to_async, or put @limit on the view. For work that is all async, use the class from "
            "keyedlock, with backend=database_backend()."
        )

    async def __aexit__(self, *exc_info: object) -> None:
        """Never reached, but `async with` looks for it first."""


def _block(function: Callable[P, Iterator[T]]) -> Callable[P, _Block[T]]:
    manager = contextlib.contextmanager(function)
    return lambda *args, **keywords: _Block(manager(*args, **keywords))


def _chosen(backend: Backend | None, using: str) -> Backend:
    return database_backend(using) if backend is None else backend


@_block
def _keeping(
    factory: RequestFactory[K], key: K, weight: float, block: AbstractContextManager[Hold[K], None]
) -> Iterator[Hold[K]]:
    shared = _kept(factory, key, weight) or _shared(factory, {key: block.__enter__()}, weight, block)
    with in_use(shared):
        yield shared.holds[key]


@_block
def _keeping_many(
    factory: RequestFactory[K],
    keys: tuple[K, ...],
    weight: float,
    block_of: Callable[..., AbstractContextManager[Mapping[K, Hold[K]], None]],
) -> Iterator[Mapping[K, Hold[K]]]:
    block = block_of(*keys)  # This checks the keys and the options, also those that are kept.
    found = {key: shared for key in keys if (shared := _kept(factory, key, weight))}
    if missing := [key for key in keys if key not in found]:
        block = block_of(*missing) if found else block
        found |= dict.fromkeys(missing, _shared(factory, block.__enter__(), weight, block))
    with contextlib.ExitStack() as stack:
        for shared in set(found.values()):
            stack.enter_context(in_use(shared))
        yield HoldsByKey({key: found[key].holds[key] for key in keys})


def _kept(factory: RequestFactory[K], key: K, weight: float) -> SharedHolds | None:
    return next(filter(None, (each.find(factory, key, weight) for each in open_transactions())), None)


def _shared(
    factory: RequestFactory[K],
    holds: Mapping[K, Hold[K]],
    weight: float,
    block: AbstractContextManager[Any, None],
) -> SharedHolds:
    # The block stays open until then, so that two transactions which wait for each other get `Deadlock`.
    def leave(error: BaseException | None) -> None:
        block.__exit__(None if error is None else type(error), error, None)

    return SharedHolds(factory, holds, weight, leave, is_released)
