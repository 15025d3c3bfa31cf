"""`hold` keeps a key until the transaction ends. Each test runs on a `Session` and on an `AsyncSession`."""

import asyncio
import contextlib
import gc
import inspect

import pytest
from sqlalchemy import create_engine, event, func, select, text
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session

import keyedlock
from keyedlock import AcquireTimeout, HoldLost, blocking
from keyedlock.sqlalchemy import hold
from keyedlock.sqlite import SQLiteBackend
from tests.support.waiting import eventually, eventually_sync


class Base(DeclarativeBase):
    pass


class Counter(Base):
    __tablename__ = "sqlalchemy_counters"
    id: Mapped[int] = mapped_column(primary_key=True)
    value: Mapped[int] = mapped_column(default=0)


class Flavour:
    """Gives the sessions and locks of one kind, and calls either kind as if it were async."""

    def __init__(self, is_async, engine, backend):
        self.is_async = is_async
        self.engine = engine
        self.backend = backend
        self.module = keyedlock if is_async else blocking
        self.lock = self.module.KeyedLock(name="counters", backend=backend)

    def new_session(self):
        return (AsyncSession if self.is_async else Session)(self.engine)

    @contextlib.asynccontextmanager
    async def session(self):
        session = self.new_session()
        try:
            yield session
        finally:
            await self(session.close)

    async def __call__(self, function, *args, **options):
        if not self.is_async:
            return await asyncio.to_thread(function, *args, **options)
        result = function(*args, **options)
        return await result if inspect.isawaitable(result) else result

    async def is_held(self):
        return bool((await self(self.lock.status, "k")).holders)

    async def committed(self):
        async with self.session() as session:
            return await self(session.scalar, select(func.count(Counter.id)))


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def urls(request, tmp_path):
    """The database's URL for a sync engine, and for an async one."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/db", f"sqlite+aiosqlite:///{tmp_path}/db"
    return (request.getfixturevalue("postgres").url.replace("://", "+psycopg://"),) * 2


@pytest.fixture(params=["sync", "async"])
async def do(request, urls, tmp_path):
    engine = create_engine(urls[0], pool_size=10)
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    async with SQLiteBackend(tmp_path / "locks") as backend:
        is_async = request.param == "async"
        do = Flavour(is_async, create_async_engine(urls[1]) if is_async else engine, backend)
        yield do
        await do(do.engine.dispose)
        await asyncio.to_thread(blocking.close, backend)
    engine.dispose()


async def test_no_increment_is_lost(do):
    async def increment():
        for _ in range(5):
            async with do.session() as session:
                await do(hold, session, do.lock, "k")
                (await do(session.get, Counter, 1)).value += 1
                await do(session.commit)

    async with do.session() as session:
        session.add(Counter(id=1))
        await do(session.commit)
        await asyncio.gather(*(increment() for _ in range(4)))
        assert (await do(session.get, Counter, 1)).value == 20


@pytest.mark.parametrize("end", ["commit", "rollback", "close", "invalidate"])
@pytest.mark.parametrize("writes", [False, True])
async def test_the_key_is_free_when_the_transaction_ends_and_not_before(do, end, writes):
    async with do.session() as session:
        seen = []
        for name in "commit", "rollback":
            engine = getattr(do.engine, "sync_engine", do.engine)
            event.listen(engine, name, lambda connection: seen.append(do.lock.is_active("k")))
        for number in range(2):  # The session can be used again.
            await do(hold, session, do.lock, "k")
            if writes:
                session.add(Counter(id=number))
                await do(session.flush)
            assert await do.is_held()
            await do(getattr(session, end))
            assert not do.lock.active_keys
        assert all(seen)
        assert len(seen) == 2 * writes or end == "invalidate"


async def test_a_savepoint_frees_nothing(do):
    async with do.session() as session:
        for end in "commit", "rollback":
            savepoint = await do(session.begin_nested)
            await do(hold, session, do.lock, end)
            await do(getattr(savepoint, end))
        assert do.lock.active_keys == {"commit", "rollback"}
    assert not do.lock.active_keys


async def test_a_commit_that_fails_frees_the_key_at_the_rollback(do):
    async with do.session() as session:
        await do(hold, session, do.lock, "k")
        session.add_all([Counter(id=1), Counter(id=1)])
        with pytest.raises(IntegrityError):
            await do(session.commit)
        await do(session.rollback)
        assert not await do.is_held()


@pytest.mark.postgres
@pytest.mark.parametrize("urls", ["postgres"], indirect=True)
async def test_a_dead_connection_frees_the_key(do, postgres):
    async with do.session() as session:
        await do(hold, session, do.lock, "k")
        pid = await do(session.scalar, text("SELECT pg_backend_pid()"))
        postgres.sql("SELECT pg_terminate_backend(%s, 5000)", pid)
        with pytest.raises(DBAPIError):
            await do(session.commit)
    assert not await do.is_held()


async def test_a_session_that_is_dropped_frees_the_key(do):
    sessions = [do.new_session()]
    await do(lambda: hold(sessions.pop(), do.lock, "k"))
    await eventually(lambda: gc.collect() >= 0 and not do.lock.active_keys)


async def test_only_the_same_transaction_enters_again(do):
    slots = do.module.Semaphore(3)
    async with do.session() as session, do.session() as other:
        first = await do(hold, session, do.lock, "k")
        scoped = (async_scoped_session if do.is_async else scoped_session)(lambda: session, lambda: 1)
        assert await do(hold, scoped, do.lock, "k") is first
        with pytest.raises(AcquireTimeout):
            await do(hold, other, do.lock, "k", timeout=0)
        await do(first.release)
        assert await do(hold, session, do.lock, "k") is not first
        assert await do.is_held()
        for weight in 1, 1, 2, 1:
            await do(hold, session, slots, "k", weight=weight, timeout=0)
        assert sorted(holder.weight for holder in (await do(slots.status, "k")).holders) == [1, 2]


@pytest.mark.parametrize("is_flushed", [False, True])
async def test_a_lost_hold_refuses_the_commit(do, is_flushed):
    async with do.session() as session:
        session.add(Counter(id=1))
        if is_flushed:
            await do(session.flush)
        held = await do(hold, session, do.module.KeyedLock(max_hold=0.01), "k")
        await eventually(lambda: held.lost)
        for _ in range(2):
            with pytest.raises(HoldLost):
                await do(session.commit)
        await do(session.rollback)
        session.add(Counter(id=2))
        await do(session.commit)
    assert await do.committed() == 1


def test_a_hold_that_is_lost_during_the_last_flush_refuses_the_commit():
    engine, lock = create_engine("sqlite://"), blocking.KeyedLock(max_hold=0.2)
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        event.listen(session, "before_flush", lambda *args: eventually_sync(lambda: held.lost))
        with pytest.raises(HoldLost), session.begin():  # noqa: PT012
            held = hold(session, lock, "k")
            session.add(Counter(id=1))
        assert (session.get(Counter, 1), lock.active_keys) == (None, set())
    engine.dispose()


async def test_a_task_that_is_cancelled_frees_its_key_or_its_place(start):
    lock = keyedlock.KeyedLock()

    async def work():
        async with AsyncSession() as session, session.begin():
            await hold(session, lock, "k")
            await asyncio.Event().wait()

    async def one_waits():
        return (await lock.status("k")).waiting

    tasks = [start(work()), start(work())]
    await eventually(one_waits)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert not lock.active_keys


@pytest.mark.parametrize("end", ["commit", "rollback", "close"])
async def test_a_hold_that_waits_when_its_transaction_ends_raises_and_keeps_nothing(do, start, end):
    async def one_waits():
        return (await do(do.lock.status, "k")).waiting

    async with do.session() as session:
        other = await do(do.lock.acquire, "k")
        waiter = start(do(hold, session, do.lock, "k"))
        await eventually(one_waits)
        await do(getattr(session, end))
        await do(session.begin)  # The next transaction did not ask for the key.
        await do(other.release)
        with pytest.raises(HoldLost, match="transaction ended"):
            await waiter
        assert not await do.is_held()


@pytest.mark.parametrize("has_started", [False, True])
async def test_an_async_hold_stops_waiting_when_its_transaction_ends(start, has_started):
    lock, session = keyedlock.KeyedLock(), AsyncSession()
    async with lock.many("k"):
        waiter = hold(session, lock, "k", timeout=1)
        if has_started:
            waiter = start(waiter)
            await asyncio.sleep(0)
        await session.close()
        with pytest.raises(HoldLost, match="transaction ended"):
            await waiter
    assert (lock.active_keys, session.in_transaction()) == (set(), False)


@pytest.mark.parametrize(("slots", "timeout"), [(1, 0), (1, 1), (2, 1)])
async def test_concurrent_holds_of_one_transaction_get_the_same_hold(tmp_path, slots, timeout):
    async with SQLiteBackend(tmp_path / "locks") as backend, AsyncSession() as session:
        lock = keyedlock.Semaphore(slots, name="slots", backend=backend)
        holds = await asyncio.gather(*(hold(session, lock, "k", timeout=timeout) for _ in range(3)))
        assert holds[0] is holds[1] is holds[2]
        status = await lock.status("k")
        assert (len(status.holders), status.waiting) == (1, 0)
        await session.commit()
        assert not lock.active_keys


@pytest.mark.parametrize(
    ("session", "lock"),
    [
        (Session, keyedlock.KeyedLock),
        (AsyncSession, blocking.KeyedLock),
        (Session, blocking.Limiter),
        (object, keyedlock.KeyedLock),
    ],
)
def test_a_session_and_a_lock_that_do_not_match_are_refused(session, lock):
    with pytest.raises(TypeError, match="hold needs"):
        hold(session(), lock(), "k")
