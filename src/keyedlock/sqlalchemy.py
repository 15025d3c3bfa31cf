"""Holding a key until a SQLAlchemy session's transaction ends."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from typing import TYPE_CHECKING, Any, Unpack, cast, overload

from keyedlock import blocking
from keyedlock._api.errors import HoldLost, KeyedLockError, needs_extra
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._api.terms import Options
from keyedlock._kernel.droppable import DroppableHold
from keyedlock._kernel.factory import RequestFactory
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import factory_of
from keyedlock._primitives.semaphore import Semaphore
from keyedlock._transactions import Keeper, SharedHolds, loss_among, may_wait
from keyedlock.blocking._hold import is_released, release
from keyedlock.blocking._primitives import BlockingOptions, blocking_factory_of

with needs_extra("sqlalchemy", "sqlalchemy"):
    from sqlalchemy import event
    from sqlalchemy.orm import Session, SessionTransaction, scoped_session
    from sqlalchemy.util.concurrency import await_only, in_greenlet

if TYPE_CHECKING:  # Importing it needs greenlet, which sync code does not.
    from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session

__all__ = ["hold"]


@overload
def hold(
    session: "AsyncSession | async_scoped_session[Any]",
    lock: KeyedLock[K] | Semaphore[K],
    key: K,
    **options: Unpack[Options],
) -> Coroutine[Any, Any, Hold[K]]: ...


@overload
def hold(
    session: Session | scoped_session[Any],
    lock: blocking.KeyedLock[K] | blocking.Semaphore[K],
    key: K,
    **options: Unpack[BlockingOptions],
) -> blocking.Hold[K]: ...


def hold(session: Any, lock: Any, key: Any, **options: Any) -> Any:
    """Wait for `key`, and hold it until the session's transaction ends. Return the hold.

    Await it with an `AsyncSession` and an async lock. With a `Session` and a blocking lock it is a plain
    call. It begins a transaction if there is none, and that transaction may ask for the key again.
    If the hold is lost, the session's flush or commit raises `HoldLost`. So does this call, if the
    transaction ends while it waits.

    Args:
        session: A session, or a scoped one.
        lock: A `KeyedLock` or a `Semaphore`.
        key: The key to hold.
        **options: As for `acquire`, such as `timeout`.

    Cancellation:
        The caller leaves the queue, and the transaction keeps what it had.
    """
    if hasattr(session, "registry"):
        session = session()
    if isinstance(session, Session) and isinstance(lock, blocking.KeyedLock | blocking.Semaphore):
        return _hold_sync(_Request(session, blocking_factory_of(lock), key, options), lock, options)
    if hasattr(session, "sync_session") and isinstance(lock, KeyedLock | Semaphore):
        return _hold_async(_Request(session.sync_session, factory_of(lock), key, options))
    raise TypeError(
        "hold needs an AsyncSession and a KeyedLock or Semaphore from keyedlock, or a Session and one from "
        f"keyedlock.blocking, not {type(session).__name__} and {lock!r}."
    )


def _hold_sync(request: "_Request", lock: Any, options: Any) -> Any:
    while (found := request.find()) is None:
        held = lock.acquire(request.key, **options)
        if request.is_needed():
            return request.keep(held, functools.partial(_release_sync, held), is_released)
        held.release()
    return found


async def _hold_async(request: "_Request") -> Any:
    while (found := request.find()) is None:
        try:
            async with request.while_needed() as scope:
                held = cast(DroppableHold[Any], await request.factory.acquire(request.key, request.terms))
        except (TimeoutError, KeyedLockError):
            if request.is_needed() and not scope.expired():
                raise
            continue
        if request.is_needed():
            return request.keep(held, functools.partial(_release_async, held), lambda it: it.held.is_over)
        await held.release()
    return found


def _release_sync(held: blocking.Hold[Any], error: BaseException | None) -> None:
    release(held, may_wait(error))


def _release_async(held: DroppableHold[Any], error: BaseException | None) -> None:
    if may_wait(error) and in_greenlet():  # As under every method of an `AsyncSession`.
        await_only(held.release())
    else:
        held.release_soon()


class _Request:
    """One call of `hold`. While it waits, its transaction may end, or get the key through another call."""

    def __init__(self, session: Session, factory: RequestFactory[Any], key: Hashable, options: Any) -> None:
        self.factory = factory
        self.key = key
        self.terms = factory.terms(key, options)
        self._session = session
        self._holds = _holds_of(session)
        self._transaction = session.get_transaction()

    def find(self) -> Any:
        """Return the transaction's hold that covers this request, or `None`."""
        if self._has_ended():
            text = "the transaction ended before it got the key"
            raise self.factory.subject.error(HoldLost, self.key, text)
        shared = self._holds.find(self.factory, self.key, self.terms.weight)
        return None if shared is None else shared.holds[self.key]

    def is_needed(self) -> bool:
        return not self._has_ended() and self.find() is None

    def keep(
        self, held: Any, release: Callable[[BaseException | None], None], is_released: Callable[[Any], bool]
    ) -> Any:
        self._holds.keep(SharedHolds(self.factory, {self.key: held}, self.terms.weight, release, is_released))
        self._holds.tell_watchers()
        return held

    @contextlib.asynccontextmanager
    async def while_needed(self) -> AsyncIterator[asyncio.Timeout]:
        """Interrupt the block with `TimeoutError` once there is nothing to wait for."""

        def check() -> None:
            if not scope.expired() and not self.is_needed():
                scope.reschedule(0)

        async with asyncio.timeout(None) as scope:
            self._holds.watchers.add(check)
            try:
                yield scope
            finally:
                self._holds.watchers.remove(check)

    def _has_ended(self) -> bool:
        return self._session.get_transaction() is not self._transaction


class _Holds(Keeper):
    """What the current transaction of one session keeps. Only a waiting call may refer to the session."""

    def __init__(self) -> None:
        super().__init__()
        self.watchers: set[Callable[[], None]] = set()

    def refuse_if_lost(self, *event_arguments: object) -> None:
        if loss := loss_among(self.kept, "the hold was lost before the commit. Roll the transaction back"):
            raise loss

    def on_transaction_end(self, session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self.tell_watchers()
            self.end()

    def tell_watchers(self) -> None:
        for check in self.watchers:
            check()


_holds: weakref.WeakKeyDictionary[Session, _Holds] = weakref.WeakKeyDictionary()


def _holds_of(session: Session) -> _Holds:
    if not session.in_transaction():
        session.begin()  # Or a rollback would have nothing to end.
    if session not in _holds:
        holds = _holds[session] = _Holds()
        event.listen(session, "before_commit", holds.refuse_if_lost)
        # The commit's own flush comes after `before_commit`, and may wait long for a row.
        event.listen(session, "after_flush_postexec", holds.refuse_if_lost)
        event.listen(session, "after_transaction_end", holds.on_transaction_end)
        # A session that is dropped can never commit. The collector may run inside another's greenlet.
        weakref.finalize(session, holds.end, GeneratorExit()).atexit = False
    return _holds[session]
