"""A file that cannot be used, or that changes under its processes."""

import asyncio
import contextlib
import os
import pickle
import shutil
import sqlite3
import tempfile
import threading
import types
from pathlib import Path

import pytest

from keyedlock import BackendError, HoldLost, KeyedLock, Limiter, Reservoir, UniqueJobs, Window
from keyedlock._remote.server.codec import BatchRequestCodec
from keyedlock.commands import CommandQueue
from keyedlock.sqlite import SQLiteBackend, _connection
from keyedlock.sqlite._connection import SQLiteConnection
from keyedlock.sqlite._peers import Peers
from tests.sqlite import programs
from tests.sqlite.helpers import until_listening
from tests.support.calls import echo
from tests.support.clock import until_blocked
from tests.support.remote import LEASE, NO_RENEWAL, hand_over, soon
from tests.support.waiting import eventually


def a_database_of_the_application(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE orders (id)")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.parent.rmdir(), "the folder .* does not exist"),
        (Path.mkdir, "it is a folder"),
        (lambda path: path.write_text("Dear diary, " * 100), "not a database"),
        (a_database_of_the_application, "needs a file of its own"),
    ],
)
async def test_a_file_that_will_not_do_is_named_and_left_alone(new_lock, path, spoil, words):
    def contents():
        return {file: file.is_file() and file.read_bytes() for file in path.parent.glob("*")}

    spoil(path)
    before = contents()
    with pytest.raises(BackendError, match=f"{path}: .*{words}"):
        await soon(new_lock().acquire("k"), 5)
    assert contents() == before


async def test_it_works_once_the_folder_is_made(new_lock, path):
    lock = new_lock()
    path.parent.rmdir()
    with pytest.raises(BackendError):
        await lock.acquire("k")
    path.parent.mkdir()
    await lock.run("k", echo)


@pytest.mark.parametrize("what", ["folder", "file"])
async def test_a_read_only_place(spawn, what):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "locks.db")).touch(0o444)
        os.chmod(folder, 0o555 if what == "folder" else 0o777)
        error = await spawn(programs.try_once, str(path), 60001 if os.geteuid() == 0 else None).result()
        assert error.startswith("BackendError")
        assert f"{folder if what == 'folder' else path} is read-only" in error
        assert os.listdir(folder) == ["locks.db"]


async def test_a_full_disk_is_an_outage(spawn, path):
    error = await spawn(programs.fill_the_disk, str(path)).result()
    assert error.startswith("BackendUnavailable")
    assert "the disk is full" in error


def delete_all(path):
    for suffix in "", "-wal", "-shm":
        os.unlink(f"{path}{suffix}")


def replace_with_another(path):
    async def make():
        await KeyedLock(name="n", backend=SQLiteBackend(path.with_name("other.db"))).run("k", echo)

    (thread := threading.Thread(target=asyncio.run, args=[make()])).start()
    thread.join()
    path.with_name("other.db").rename(path)


def delete_with_pipes(path, suffixes=("", "-wal", "-shm")):
    shutil.rmtree(f"{path}-peers")
    for suffix in suffixes:
        os.unlink(f"{path}{suffix}")


def make_folder_anew(path):
    shutil.rmtree(path.parent)
    path.parent.mkdir()


MISHAPS = {
    "deleted": os.unlink,
    "deleted with its log": delete_all,
    "only its log deleted": lambda path: os.unlink(f"{path}-wal"),
    "replaced": replace_with_another,
    "deleted with its pipes": delete_with_pipes,
    "all but it deleted": lambda path: delete_with_pipes(path, ["-wal", "-shm"]),
    "its folder made anew": make_folder_anew,
}


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
async def test_nobody_uses_a_new_file_while_a_holder_has_the_old_one(spawn, new_lock, path, mishap):
    child = spawn(programs.hold, str(path))
    await child.receive()
    mishap(path)
    with pytest.raises(BackendError, match=r"deleted or replaced while in use.* Restart that process"):
        await new_lock().acquire("k")


@pytest.mark.parametrize("mishap", ["a folder above is swapped", "a link is switched"])
async def test_nor_one_in_another_folder_until_the_holder_has_gone(spawn, new_lock, tmp_path, mishap):
    for name in "old", "new":
        (tmp_path / name / "run").mkdir(parents=True)
    (current := tmp_path / "current").symlink_to("old")
    child = spawn(programs.hold, str(path := current / "run" / "locks.db"))
    await child.receive()
    await new_lock(path.with_name("unrelated.db")).run("k", echo)
    if mishap == "a link is switched":
        current.unlink()
        current.symlink_to("new")
    else:
        (tmp_path / "old").rename(tmp_path / "older")
        (tmp_path / "new").rename(tmp_path / "old")
    lock = new_lock(path)
    with pytest.raises(BackendError, match="Restart that process"):
        await lock.acquire("k")
    child.kill()
    await child.exit_code()
    await lock.run("k", echo)


async def test_a_process_that_is_told_of_one_key_still_guards_its_others(spawn, new_lock, path):
    lock = new_lock(lease=NO_RENEWAL)
    told, other = await lock.acquire("told"), await lock.acquire("k")
    make_folder_anew(path)
    with pytest.raises(BackendError, match="deleted or replaced"):
        await lock.status("told")
    assert told.lost
    assert not other.lost  # It is on another shard.
    assert "Restart that process" in str(await spawn(programs.try_once, str(path)).result())


@pytest.mark.parametrize("mishap", [os.unlink, replace_with_another, make_folder_anew])
async def test_a_holder_is_told_before_it_lets_anybody_use_the_new_file(new_lock, path, mishap, caplog):
    lock, rival = new_lock(lease=LEASE / 2), new_lock()
    hold = await lock.acquire("k")
    mishap(path)
    with pytest.raises(BackendError, match="deleted or replaced while in use"):
        await lock.acquire("other")

    async def take_over():
        for each in lock, rival:
            with contextlib.suppress(BackendError):
                await each.status("k")
        with contextlib.suppress(BackendError):
            return await rival.try_acquire("k")

    successor = await eventually(take_over, interval=0.05)
    assert hold.lost
    assert "What it held is lost" in caplog.text
    await successor.release()
    await hand_over(lock, rival)


async def test_a_holder_is_told_when_the_whole_folder_is_made_anew(new_lock, path):
    async def hold():
        async with new_lock(lease=LEASE)("k"):
            make_folder_anew(path)
            await asyncio.Event().wait()

    with pytest.raises(HoldLost, match=f"{path}: .*deleted or replaced while in use"):
        await soon(hold())


def back_up(source, target):
    with contextlib.closing(sqlite3.connect(source)) as a, contextlib.closing(sqlite3.connect(target)) as b:
        a.backup(b)
    return target


async def cp(source, target):
    assert await (await asyncio.create_subprocess_exec("cp", source, target)).wait() == 0


@pytest.mark.parametrize("commits_since", [0, 1])
async def test_a_file_that_is_overwritten_confirms_nothing_and_is_not_damaged(
    spawn, store, path, commits_since
):
    async with store.backend() as backend:
        credit = Limiter(Reservoir(0), name="credit", backend=backend)
        await credit.add("k", 100)
        copy = back_up(path, path.with_name("copy.db"))
        await credit.add("k", 1)
        store.sql("PRAGMA wal_checkpoint(FULL)")
        for _ in range(commits_since):
            await credit.add("k", 1)
        await cp(copy, path)
        with pytest.raises(BackendError, match=r"overwritten|older copy"):
            await credit.add("k", 50)
        assert "BackendError" in await spawn(programs.try_once, str(path)).result()
    assert path.read_bytes() == copy.read_bytes()


async def test_a_restored_file_is_not_damaged_by_an_old_log_and_the_advice_works(spawn, path):
    assert await spawn(programs.try_once, str(path)).result() is None
    copy = path.read_bytes()
    assert await spawn(programs.try_once, str(path)).result() is None
    await spawn(programs.buy_and_claim, str(path)).exit_code()
    path.write_bytes(copy)
    assert "delete only its -wal and -shm" in str(await spawn(programs.try_once, str(path)).result())
    assert path.read_bytes() == copy
    for suffix in "-wal", "-shm":
        os.unlink(f"{path}{suffix}")
    assert await spawn(programs.try_once, str(path)).result() is None


async def test_a_live_restore_admits_no_second_holder(spawn, new_lock, path):
    lock = new_lock(lease=NO_RENEWAL)
    await lock.status("k")
    copy = back_up(path, path.with_name("copy.db"))
    hold = await lock.acquire("k")
    back_up(copy, path)
    assert "an older copy was restored" in str(await spawn(programs.try_once, str(path)).result())
    with pytest.raises(BackendError, match="an older copy was restored"):
        await lock.try_acquire("k")
    assert hold.lost


async def test_touching_every_file_is_harmless(spawn, new_lock, path):
    _hold = await new_lock().acquire("mine")
    await asyncio.sleep(0.02)  # The system dates files by a coarse clock.
    for each in path.parent.rglob("*"):
        os.utime(each)
    assert await spawn(programs.try_once, str(path)).result() is None


async def test_a_hard_link_is_refused(spawn, new_lock, path):
    _hold = await new_lock().acquire("k")
    os.link(path, link := path.with_name("link.db"))
    assert "several hard links" in str(await spawn(programs.try_once, str(link)).result())


@pytest.mark.parametrize("mishap", ["all is deleted", "a link is switched"])
async def test_a_holder_is_told_by_its_next_batch(new_lock, tmp_path, mishap):
    for name in "old", "new":
        (tmp_path / name).mkdir()
    (current := tmp_path / "current").symlink_to("old")
    lock = new_lock(current / "locks.db", lease=NO_RENEWAL)
    hold = await lock.acquire("k")
    if mishap == "all is deleted":
        shutil.rmtree(tmp_path / "old")
    else:
        current.unlink()
        current.symlink_to("new")
    with contextlib.suppress(BackendError):
        await lock.status("k")
    assert hold.lost


async def test_a_process_may_copy_its_own_file(spawn, new_lock, path):
    lock = new_lock(lease=NO_RENEWAL)
    _hold = await lock.acquire("mine")
    shutil.copy(path, path.with_name("copy.db"))
    assert await spawn(programs.try_once, str(path)).result() is None
    assert len((await lock.status("mine")).holders) == 1


async def test_the_log_leaves_room_on_a_small_disk(new_lock, path, monkeypatch):
    def log_size():
        return os.stat(f"{path}-wal").st_size

    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=400_000 - log_size()))
    lock = new_lock()
    for key in range(100):
        await lock.run(key, echo)
        assert log_size() < 400_000


async def test_only_credit_and_claims_wait_for_the_disk_and_not_on_the_loop(backend, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(threading.current_thread()))
    await Limiter(Window(5, per=60), concurrency=1, name="n", backend=backend).run("k", echo)
    assert not synced
    credit = Limiter(Reservoir(0), name="credit", backend=backend)
    unique = UniqueJobs(name="jobs", backend=backend)
    for call in credit.add("k", 5), credit.acquire("k"), unique.claim("k", "job"):
        before = len(synced)
        _kept = await call
        assert len(synced) > before
    assert threading.current_thread() not in synced


async def test_credit_whose_sync_fails_is_synced_when_it_is_sent_again(backend, monkeypatch):
    syncs = []

    def fail_once(descriptor):
        syncs.append(descriptor)
        if len(syncs) == 1:
            raise OSError("no space is left")

    monkeypatch.setattr(os, "fsync", fail_once)
    credit = Limiter(Reservoir(0), name="credit", backend=backend)
    await credit.add("k", 5)
    assert len(syncs) == 2
    assert (await credit.usage("k")).rates[0].remaining == 5


async def test_a_waiter_is_told_of_credit_only_once_that_is_on_the_disk(connect, monkeypatch):
    buyer, spender = (Limiter(Reservoir(0), name="credit", backend=connect()) for _ in range(2))
    job, steps, send = spender.submit("k", echo), [], Peers.send
    await until_listening(spender)
    monkeypatch.setattr(os, "fsync", lambda descriptor: steps.append("synced"))
    monkeypatch.setattr(Peers, "send", lambda *call: (steps.append(call[-1]), send(*call)))
    await buyer.add("k", 1)
    await soon(job)
    assert next(step for step in steps if step == "synced" or "granted" in step) == "synced"


async def test_idle_keys_leave_no_rows_and_closing_leaves_only_the_file(store, path):
    async with store.backend() as first, store.backend() as second:
        locks = [KeyedLock(name="n", backend=backend) for backend in (first, second)]
        await hand_over(*locks)
        await asyncio.gather(*(locks[0].run(key, echo) for key in range(500)))
        assert store.sql("SELECT 1 FROM keys UNION ALL SELECT 1 FROM tickets") == []
    await eventually(lambda: os.listdir(path.parent) == [path.name])


async def test_the_log_stays_short_while_several_write(new_lock, path, monkeypatch):
    monkeypatch.setattr(_connection, "_LONGEST_LOG", 200_000)
    monkeypatch.setattr(_connection, "_CHECKPOINT_GAP", 0)
    sizes = []

    async def keep_busy(lock, key):
        for _ in range(100):
            async with lock(key):
                sizes.append(os.stat(f"{path}-wal").st_size)

    await asyncio.gather(*(keep_busy(new_lock(), key) for key in range(3)))
    assert max(sizes) < 600_000


async def test_a_backup_that_keeps_the_log_from_being_emptied_holds_nobody_up(new_lock, path, monkeypatch):
    lock, checkpoints, real = new_lock(), [], SQLiteConnection._checkpoint
    monkeypatch.setattr(_connection, "_LONGEST_LOG", 0)
    monkeypatch.setattr(SQLiteConnection, "_checkpoint", lambda *call: checkpoints.append(real(*call)))
    await lock.status("k")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as backup:
        backup.executescript("BEGIN; SELECT * FROM keys")
        for _ in range(50):
            await lock.run("k", echo)
    assert 0 < len(checkpoints) < 50


async def test_a_relative_path_is_fixed_when_the_backend_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backend = SQLiteBackend("locks.db", lease=7)
    monkeypatch.chdir("/")
    async with pickle.loads(pickle.dumps(backend)) as copy:
        await KeyedLock(name="n", backend=copy).run("k", echo)
    assert (tmp_path / "locks.db").exists()


def test_commands_are_refused(store):
    with pytest.raises(TypeError, match=r"SQLiteBackend cannot store commands, as .* RedisBackend"):
        CommandQueue(name="n", backend=store.backend())


async def test_a_first_hold_is_not_followed_by_a_renewal(new_lock, monkeypatch):
    steps, encode = [], BatchRequestCodec.encode

    def noting(self, batch, *rest):
        steps.append(len((request := encode(self, batch, *rest)).payload.steps))
        return request

    monkeypatch.setattr(BatchRequestCodec, "encode", noting)
    async with new_lock(lease=NO_RENEWAL)("k"):
        await until_blocked()
    assert set(steps) == {1}
