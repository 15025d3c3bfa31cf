"""What child processes run. This imports no pytest, so that they start quickly."""

import asyncio
import ctypes
import importlib
import os
import resource
import signal
import time
import warnings
from pathlib import Path

from keyedlock import KeyedLock, KeyedLockError, Limiter, Reservoir, UniqueJobs
from keyedlock.sqlite import SQLiteBackend, _tables
from tests.support import children
from tests.support.waiting import eventually_sync

NO_RENEWAL = 600

warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)


def _lock(path, lease=NO_RENEWAL, **options):
    return KeyedLock(name="n", backend=SQLiteBackend(path, lease=lease, **options))


def _become(user):
    if user is not None:
        importlib.import_module("queue")  # The user may be unable to read Python's own files.
        os.setgid(user)
        os.setuid(user)


def fork(runs_hooks=True):
    """Without the hooks, it is the fork of a server that is written in C."""
    if runs_hooks:
        return os.fork()
    # Only the hooks make the GIL anew. If a thread were waiting for it, the child's interpreter would hang.
    eventually_sync(_other_threads_sleep, interval=0.001)
    return ctypes.PyDLL(None).fork()


def _other_threads_sleep():
    """Reading a file lets go of the GIL, so a thread that wants it shows as running."""
    others = [each for each in Path("/proc/self/task").iterdir() if int(each.name) != os.getpid()]
    return all("State:\tS" in (each / "status").read_text() for each in others)


async def _count(lock, counter, turns):
    for _ in range(turns):
        async with lock("k"):
            value = int(Path(counter).read_text())
            await asyncio.sleep(0.001)
            Path(counter).write_text(str(value + 1))


def _in_fork(work, runs_hooks=True):
    if not (pid := fork(runs_hooks)):
        try:
            if loop := asyncio._get_running_loop():  # Since Python 3.12, only a hook of the fork ends these.
                asyncio._leave_task(loop, asyncio.current_task())
                asyncio._set_running_loop(None)
            asyncio.run(work())
            os._exit(0)
        except BaseException as error:
            print(repr(error))
        os._exit(1)
    return pid


async def count_in_processes(path, counter, processes, turns):
    """Have them all start at the same moment, and return their exit statuses."""
    lock, (gate, opener) = _lock(path), os.pipe()

    async def count():
        os.read(gate, 1)
        await _count(lock, counter, turns)

    pids = [_in_fork(count) for _ in range(processes)]
    os.write(opener, b"." * processes)
    return [os.waitpid(pid, 0)[1] for pid in pids]


async def fork_while_busy(path, counter, forks):
    """Fork while our own transactions go on, and return the children's exit statuses."""
    lock, statuses = _lock(path), []

    async def keep_busy(key):
        while True:
            async with lock(key):
                pass

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_busy(key)) for key in range(50)]
        for _ in range(forks):
            await asyncio.sleep(0.003)
            pid = _in_fork(lambda: _count(lock, counter, 1))
            statuses.append((await asyncio.to_thread(os.waitpid, pid, 0))[1])
        for task in tasks:
            task.cancel()
    return statuses


async def leave_it_to_a_fork(path, runs_hooks):
    """Use the file, fork, and close it once the fork holds "k". The fork then takes "later" too."""
    backend = SQLiteBackend(path, lease=NO_RENEWAL)
    lock, (done, say_done), (go, say_go) = KeyedLock(name="n", backend=backend), os.pipe(), os.pipe()

    async def hold():
        async with lock("k"):
            os.write(say_done, b".")
            os.read(go, 1)
            async with lock("later"):
                os.write(say_done, b".")
                time.sleep(NO_RENEWAL)

    await lock.status("k")
    _in_fork(hold, runs_hooks)
    os.close(say_done)
    assert os.read(done, 1)
    await backend.aclose()
    os.write(say_go, b".")
    assert os.read(done, 1)
    children.send("closed")
    await children.receive()


async def hold(path, lease=NO_RENEWAL, *, user=None, forks=False, reads_the_files=False):
    """Take "k", and release it when told to."""
    _become(user)
    async with _lock(path, lease)("k"):
        if forks and not fork():
            time.sleep(NO_RENEWAL)
        if reads_the_files:  # As a backup would. That drops the process's POSIX locks on them.
            for file in filter(Path.is_file, Path(path).parent.iterdir()):
                file.read_bytes()
        children.send("holding")
        await children.receive()


async def try_once(path, user=None):
    """Return the error that a request gets, if any."""
    _become(user)
    try:
        async with _lock(path, unavailable_after=0.2)("k"):
            return None
    except KeyedLockError as error:
        return f"{type(error).__name__}: {error}"


async def fill_the_disk(path):
    """Return the error of a request for which there is no room. Then make room, and ask again."""
    lock = _lock(path, unavailable_after=0.2)
    await lock.status("k")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.stat(f"{path}-wal").st_size, limits[1]))
    try:
        await lock.acquire("k")
    except KeyedLockError as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await asyncio.sleep(0.6)
        async with lock("k", timeout=20):
            return f"{type(error).__name__}: {error}"


async def stop_in_a_write(path):
    write = _tables.write

    def stop_once(*arguments):
        _tables.write = write
        write(*arguments)
        children.send("stopping")
        signal.raise_signal(signal.SIGSTOP)

    _tables.write = stop_once
    async with _lock(path)("k") as hold:
        return hold.fencing_token


async def buy_and_claim(path):
    backend = SQLiteBackend(path)
    await Limiter(Reservoir(0), name="credit", backend=backend).add("k", 7)
    await UniqueJobs(name="jobs", backend=backend).claim("k", "first")
    signal.raise_signal(signal.SIGKILL)
