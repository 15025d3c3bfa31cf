"""Keeping a hold until the thread's open transactions have ended."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from django.db import DatabaseError, connections

from keyedlock._api.errors import HoldLost
from keyedlock._kernel.factory import RequestFactory
from keyedlock.blocking import Hold
from keyedlock.blocking._hold import is_released


class SharedHolds:
    """The holds of one request. They are released when the last block or transaction that uses them ends."""

    def __init__(
        self,
        factory: RequestFactory[Any],
        holds: Mapping[Any, Hold[Any]],
        weight: float,
        release: Callable[[BaseException | None], object],
    ) -> None:
        self.factory = factory
        self.holds = holds
        self.weight = weight
        self._release = release
        self._users: set[object] = set()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the holds for a block, and for every transaction that is open as it starts or ends."""
        self.add_user(block := object())
        error = None
        try:
            self._join_transactions()
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._join_transactions()
            self.remove_user(block, error)
            del error  # Its traceback refers to this frame.

    def add_user(self, user: object) -> None:
        self._users.add(user)

    def remove_user(self, user: object, error: BaseException | None = None) -> None:
        self._users.discard(user)
        if not self._users:
            self._release(error)

    def _join_transactions(self) -> None:
        for transaction in open_transactions():
            if transaction not in self._users:
                transaction.keep(self)


class Transaction:
    """What the current transaction of one connection keeps.

    Django has no hook for a rollback, and forgets `on_commit` callbacks with their savepoint. So this wraps
    the methods of that one connection through which every transaction ends.
    """

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._kept: list[SharedHolds] = []
        self._by_key: dict[Hashable, list[SharedHolds]] = {}
        connection.commit = functools.partial(self._commit, connection.commit)
        connection.rollback = functools.partial(self._rollback, connection.rollback)
        for name in "close", "set_autocommit", "savepoint_commit", "savepoint_rollback":
            setattr(connection, name, functools.partial(self._may_end, getattr(connection, name)))

    def keep(self, shared: SharedHolds) -> None:
        shared.add_user(self)
        self._kept.append(shared)
        for key in shared.holds:
            self._by_key.setdefault(key, []).append(shared)

    def find(self, factory: RequestFactory[Any], key: Hashable, weight: float) -> SharedHolds | None:
        """Return what it keeps of `key`, if that covers a request of `weight`."""
        for shared in self._by_key.get(key, ()):
            is_enough = shared.weight >= weight and not is_released(shared.holds[key])
            if is_enough and shared.factory.shares_keys_with(factory):
                return shared
        return None

    def _commit(self, commit: Callable[[], None]) -> None:
        if not self.connection.in_atomic_block and (loss := self._loss()) is not None:
            self.connection.rollback()
            raise loss
        try:
            commit()
        except DatabaseError:
            raise  # The transaction may still be open. `atomic` rolls it back next.
        except BaseException:
            self._end()
            raise
        self._end()

    def _rollback(self, rollback: Callable[[], None]) -> None:
        try:
            rollback()
        finally:
            if not self.connection.in_atomic_block:  # Inside one, Django refuses the call.
                self._end()

    def _may_end(self, method: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        try:
            return method(*args, **keywords)
        finally:
            if self._kept and not _is_in_transaction(self.connection):
                self._end()

    def _loss(self) -> HoldLost | None:
        for shared in self._kept:
            for key, hold in shared.holds.items():
                if hold.lost and not is_released(hold):
                    text = "the hold was lost before the commit, so the transaction was rolled back"
                    return shared.factory.subject.error(HoldLost, key, text)
        return None

    def _end(self) -> None:
        kept, self._kept, self._by_key = self._kept, [], {}
        with contextlib.ExitStack() as stack:  # So that one interrupted release does not strand the rest.
            for shared in kept:
                stack.callback(shared.remove_user, self)


def open_transactions() -> list[Transaction]:
    """Return those of this thread, on any database, as a key may guard rows in any of them."""
    found = []
    for connection in filter(_is_in_transaction, connections.all(initialized_only=True)):
        if not hasattr(connection, "keyedlock_transaction"):
            connection.keyedlock_transaction = Transaction(connection)
        found.append(connection.keyedlock_transaction)
    return found


def _is_in_transaction(connection: Any) -> bool:
    if connection.connection is None or connection.closed_in_transaction:
        return False
    blocks = connection.atomic_blocks
    if blocks and blocks[0]._from_testcase:
        # In a `TestCase`, the savepoint of the code's own `atomic` stands for its transaction.
        return any(block.savepoint and not block._from_testcase for block in blocks)
    if connection.in_atomic_block or connection.autocommit:
        return bool(connection.in_atomic_block)
    # With autocommit off, the driver begins a transaction when a statement needs one.
    if connection.vendor == "postgresql":
        return bool(connection.connection.info.transaction_status)
    return bool(getattr(connection.connection, "in_transaction", True))
