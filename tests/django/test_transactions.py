"""A key is free once its transaction has ended, however it ends, and not before."""

import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import Error, IntegrityError, connections, transaction
from django.db.backends.signals import connection_created
from django.db.transaction import TransactionManagementError, atomic

from keyedlock import Deadlock, HoldLost, Window
from keyedlock.django import KeyedLock, Limiter, ReadWriteLock, Semaphore
from keyedlock.django._transactions import _transaction_of
from tests.django.helpers import committed, elsewhere, is_held, write
from tests.django.support import new_database
from tests.support.waiting import PATIENCE, eventually_sync


@pytest.fixture
def lock(db):
    return KeyedLock(name="lock")


def in_block(block):
    with block:
        write()


WAYS = {
    "block": (KeyedLock, lambda lock: in_block(lock("k"))),
    "run": (KeyedLock, lambda lock: lock.run("k", write)),
    "guard": (KeyedLock, lambda lock: lock.guard(key=lambda: "k")(write)()),
    "many": (KeyedLock, lambda lock: in_block(lock.many("j", "k"))),
    "read": (ReadWriteLock, lambda lock: in_block(lock.read("k"))),
    "write": (ReadWriteLock, lambda lock: in_block(lock.write("k"))),
    "slot": (lambda name: Semaphore(1, name=name), lambda slots: slots.run("k", write)),
    "slots": (lambda name: Semaphore(1, name=name), lambda slots: in_block(slots.many("j", "k"))),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_key_is_kept_through_the_commit_and_is_free_for_its_callbacks(db, way, monkeypatch):
    make, use = WAYS[way]
    lock, seen, commit = make(name=way), [], db._commit
    monkeypatch.setattr(db, "_commit", lambda: (commit(), seen.append(is_held(lock))))
    with atomic():
        transaction.on_commit(lambda: seen.append(is_held(lock)))
        use(lock)
    assert (seen, committed()) == ([True, False], 1)


def test_a_block_outside_a_transaction_or_around_one_is_ordinary(lock):
    with lock("k"):
        with atomic():
            write()
        assert is_held(lock)
        with pytest.raises(Deadlock), lock("k"):
            pass
    assert not is_held(lock)


@pytest.mark.parametrize("ending", [KeyError, KeyboardInterrupt, IntegrityError, None])
def test_a_rollback_frees_the_key(lock, ending):
    with pytest.raises(ending) if ending else contextlib.nullcontext(), atomic():
        try:
            with lock("k"):
                write()
                if ending is IntegrityError:
                    write()
                if ending:
                    raise ending
            transaction.set_rollback(True)
        finally:
            assert is_held(lock)
    assert (is_held(lock), committed()) == (False, 0)


def test_a_commit_that_fails_frees_the_key(lock, db):
    db.cursor().execute("CREATE TABLE links (n integer REFERENCES notes (n) DEFERRABLE INITIALLY DEFERRED)")
    with pytest.raises(IntegrityError), atomic():
        lock.run("k", db.cursor().execute, "INSERT INTO links VALUES (7)")
    db.cursor().execute("DROP TABLE links")
    assert not is_held(lock)


@pytest.mark.parametrize("is_noticed", [False, True])
def test_a_dead_connection_frees_the_key(lock, db, server, is_noticed):
    with pytest.raises(Error), atomic():  # noqa: PT012
        lock.run("k", write)
        if server:
            server.sql("SELECT pg_terminate_backend(%s, 5000)", db.connection.info.backend_pid)
        else:
            db.connection.close()
        if is_noticed:
            write(2)
    assert (is_held(lock), committed()) == (False, 0)


def test_closing_the_connection_leaves_the_key_to_its_block(lock, db):
    with atomic():
        lock.run("j", write)
        with lock("k"):
            db.close()
            assert lock.active_keys == {"k"}
        assert not lock.active_keys


def test_neither_a_savepoint_nor_a_refused_call_frees_the_key(lock):
    with atomic():
        with atomic():
            lock.run("j", write)
        with contextlib.suppress(KeyError), atomic(), lock("k"):
            raise KeyError
        for call in transaction.commit, transaction.rollback:
            with pytest.raises(TransactionManagementError):
                call()
        assert lock.active_keys == {"j", "k"}
    assert not lock.active_keys


@pytest.mark.parametrize("end", ["commit", "rollback", "close"])
def test_with_autocommit_off(lock, db, end):
    transaction.set_autocommit(False)
    lock.run("k", write)
    assert is_held(lock)
    getattr(db, end)()
    assert not is_held(lock)
    transaction.set_autocommit(False)
    with lock("k"):
        write(2)
        transaction.commit()
        assert is_held(lock)
    assert not is_held(lock)


def test_the_key_outlasts_the_transactions_of_every_database(configure, database, tmp_path):
    configure(default=dict(database), other=new_database(tmp_path))
    lock = KeyedLock(name="lock")
    with atomic(using="other"):
        with atomic(), lock("k"):
            pass
        assert is_held(lock)
    assert not is_held(lock)


def test_a_transaction_enters_its_key_again_and_nobody_else_does(lock):
    twin, other = KeyedLock(name="lock"), KeyedLock(name="other")
    with atomic():
        with lock("k") as first, lock("k") as second:
            assert second is first
        with twin.many("j", "k") as holds, other("k") as unrelated:
            assert holds["k"] is first is not unrelated
        assert is_held(lock, "j")
        assert elsewhere(atomic(lambda: lock.try_acquire("k"))) is None
        with pytest.raises(TypeError, match="cost"):
            lock("k", cost=1)
    assert not is_held(lock)


def test_a_hold_that_was_released_is_not_entered_again(lock):
    with atomic():
        with lock("k") as hold:
            hold.release()
        assert not is_held(lock)
        with lock("k"):
            assert is_held(lock)


def test_entering_again_never_gives_more_than_was_taken(db):
    slots, rw = Semaphore(3, name="three"), ReadWriteLock(name="rw")
    with atomic():
        for weight in 1, 1, 2, 2, 1:
            slots.run("k", int, weight=weight)
        assert sorted(holder.weight for holder in slots.status("k").holders) == [1, 2]
        for block in rw.write("a"), rw.read("a"), rw.write("a"), rw.read("b"):
            with block:
                pass
        with pytest.raises(Deadlock), rw.write("b"):
            pass


def test_a_limiter_spends_on_every_entry_and_keeps_nothing(db):
    limiter = Limiter(Window(5, per=600), concurrency=1, name="limiter")
    with atomic():
        for _ in range(2):
            limiter.run("k", int)
    assert limiter.usage("k").rates[0].remaining == 3


def test_a_lost_hold_rolls_the_transaction_back(db):
    lock, called = KeyedLock(name="lock", max_hold=0.05), []
    with pytest.raises(HoldLost, match="rolled back"), atomic():  # noqa: PT012
        transaction.on_commit(lambda: called.append(True))
        with lock("k") as hold:
            write()
        eventually_sync(lambda: hold.lost)
    write(2)
    assert (committed(), called, lock.active_keys) == (1, [], set())


@pytest.mark.parametrize("connection", ["open", "made in the block", "made before the import"])
def test_a_lost_hold_rolls_back_a_transaction_inside_its_block(db, connection):
    lock = KeyedLock(name="lock", max_hold=0.05)

    def update():
        if connection == "made before the import":
            connection_created.disconnect(_transaction_of)
            write(0)
            connection_created.connect(_transaction_of)
        with pytest.raises(HoldLost, match="rolled back"), lock("k") as hold, atomic():  # noqa: PT012
            write()
            eventually_sync(lambda: hold.lost)
        with atomic():
            write(2)

    update() if connection == "open" else elsewhere(update)
    assert committed() == 1 + (connection == "made before the import")


def test_a_lost_hold_spares_other_threads_unless_they_have_its_blocks_context(db):
    """Each is given its context, as on some builds of Python a new thread inherits its starter's."""
    with KeyedLock(name="lock", max_hold=0.05)("k") as hold:
        eventually_sync(lambda: hold.lost)
        elsewhere(contextvars.Context().run, atomic(write))
        with pytest.raises(HoldLost):
            elsewhere(contextvars.copy_context().run, atomic(write), 2)
    assert committed() == 1


def test_transactions_that_take_keys_in_opposite_orders_are_told(lock):
    both_hold_one = threading.Barrier(2, timeout=PATIENCE)

    def take(first, second):
        try:
            with atomic():
                lock.run(first, int)
                both_hold_one.wait()
                lock.run(second, int)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(2) as pool:
        ends = [pool.submit(take, *keys) for keys in ("ab", "ba")]
    assert {type(end.exception()) for end in ends} == {Deadlock, type(None)}
