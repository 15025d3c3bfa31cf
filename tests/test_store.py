"""The optional parts of `Store`, each added to the docs' example. tests/test_docs.py runs its contract."""

import asyncio
import contextlib
import dataclasses
import queue
import threading

import pytest

from keyedlock import BackendError, BackendUnavailable, KeyedLock, Limiter, Reservoir, UniqueJobs, Window
from keyedlock.backend import RECHECK, Connection, StoreBackend
from tests.support.calls import echo
from tests.support.docs import ROOT, python_blocks
from tests.support.remote import NO_RENEWAL, hand_over, soon, until_waiting
from tests.support.waiting import eventually

EXAMPLE = {"__name__": "example"}
exec(python_blocks(ROOT / "docs" / "backends.md")[0].partition("class Test")[0], EXAMPLE)
FileStore, FileConnection = EXAMPLE["FileStore"], EXAMPLE["FileConnection"]


@pytest.fixture
async def connect(tmp_path):
    """`connect(kind)` gives another process's backend, whose connections are of that class."""
    async with contextlib.AsyncExitStack() as stack:

        def connect(kind=FileConnection, **options):
            class Store(FileStore):
                def connection(self, options):
                    return kind(self.path, options)

            backend = StoreBackend(Store(tmp_path / "locks.db"), **{"lease": NO_RENEWAL} | options)
            stack.push_async_callback(backend.aclose)
            return backend

        yield connect


class Deaf(FileConnection):
    listen = Connection.listen


@pytest.mark.parametrize("kind", [FileConnection, Deaf], ids=["listening", "polling"])
async def test_a_key_passes_between_processes(connect, kind, caplog):
    first, second = (KeyedLock(name="n", backend=connect(kind)) for _ in range(2))
    await hand_over(first, second)
    await hand_over(second, first)
    assert not caplog.records


async def test_a_store_that_knows_of_a_death_frees_the_key_before_the_lease_ends(connect):
    channels, dead, news, is_live = [], set(), queue.SimpleQueue(), threading.Event()

    class Dying(FileConnection):
        def open(self):
            channels.append(self.options.channel)
            super().open()

    class Watching(FileConnection):
        def select(self, read):
            rows = super().select(read)
            if read.table.name != "sessions":
                return rows
            return [(*row[:4], 0, *row[5:]) if row[3] in dead else row for row in rows]

        def listen(self, channel):
            for message in super().listen(channel):
                yield message if message or news.empty() else news.get()
                if message:
                    is_live.set()

    events = []
    heir = KeyedLock(name="n", backend=connect(Watching), on_event=events.append)
    hold = await KeyedLock(name="n", backend=connect(Dying), on_lost="continue").acquire("k")
    waiter = asyncio.ensure_future(heir.run("k", echo))
    await eventually(is_live.is_set)
    await until_waiting(heir, 1)
    await heir.status("k")  # Behind the batch that catches up once it listens.
    dead.update(channels)
    news.put(RECHECK)
    await soon(waiter)
    assert "reaped" in [event.kind for event in events]
    await hold.release()


async def test_a_commit_that_is_cut_off_before_its_messages_still_wakes_the_waiter(connect):
    is_live, lost = threading.Event(), []

    class CutOff(FileConnection):
        def write(self, changes, now):
            if is_live.is_set() and changes.messages and not lost:
                lost.append(changes.messages)
                super().write(dataclasses.replace(changes, messages=[]), now)
                self.db.execute("COMMIT")
                raise ConnectionResetError
            super().write(changes, now)

    class Listening(FileConnection):
        def listen(self, channel):
            for message in super().listen(channel):
                yield message
                if message:
                    is_live.set()

    hold = await KeyedLock(name="n", backend=connect(CutOff)).acquire("k")
    heir = KeyedLock(name="n", backend=connect(Listening))
    waiter = asyncio.ensure_future(heir.run("k", echo))
    await eventually(is_live.is_set)
    await until_waiting(heir, 1)
    await heir.status("k")
    await hold.release()
    await soon(waiter, 5)
    assert lost


async def test_only_credit_and_claims_must_be_durable(connect):
    flags = []

    class Noting(FileConnection):
        def write(self, changes, now):
            flags.append(changes.is_durable)
            super().write(changes, now)

    async def is_durable(call):
        flags.clear()
        await call
        return flags[-1]

    backend = connect(Noting)
    credit, unique = Limiter(Reservoir(5), name="c", backend=backend), UniqueJobs(name="u", backend=backend)
    assert not await is_durable(KeyedLock(name="l", backend=backend).run("k", echo))
    assert not await is_durable(Limiter(Window(5, per=9), name="w", backend=backend).run("k", echo))
    assert await is_durable(credit.add("k", 1))
    assert await is_durable(credit.run("k", echo))
    assert await is_durable(unique.claim("k", "job"))
    assert await is_durable(unique.release("k", "job"))


async def test_an_os_error_is_ridden_out_and_any_other_is_raised(connect):
    errors = [ConnectionResetError(), OSError(), KeyError("bug")]

    class Failing(FileConnection):
        def write(self, changes, now):
            if errors:
                raise errors.pop(0)
            super().write(changes, now)

    lock = KeyedLock(name="n", backend=connect(Failing))
    with pytest.raises(BackendError, match=r"locks.db refused \(KeyError: 'bug'\)"):
        await lock.acquire("k")
    assert await soon(lock.run("k", echo, 1)) == 1


async def test_a_silent_store_is_aborted_and_tried_again(connect):
    aborted = threading.Event()

    class Silent(FileConnection):
        def transact(self, transaction):
            if not aborted.is_set():
                aborted.wait(20)
                raise BackendUnavailable("aborted")
            super().transact(transaction)

        def abort(self):
            aborted.set()

    assert await soon(KeyedLock(name="n", backend=connect(Silent, lease=1)).run("k", echo, 1), 10) == 1


@pytest.mark.parametrize("store", ["locks.db", FileStore, None])
def test_what_is_no_store_is_refused(store):
    with pytest.raises(TypeError, match="StoreBackend: store must be an instance of a subclass of Store"):
        StoreBackend(store)
