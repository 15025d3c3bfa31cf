"""The file as it is on the disk, apart from what a connection has cached and from what is in the log.

Only SQLite may open it: closing any other descriptor would drop this process's locks on it.
"""

import contextlib
import os
import sqlite3
from pathlib import Path
from typing import NamedTuple

from keyedlock._loop.threads import unpatched
from keyedlock._loop.timers import real_monotonic

_MOMENT = 0.002


class Refusal(Exception):
    """Says what is wrong with the file."""


class Stat(NamedTuple):
    """`inodes` are those of the file, its log and its index. `stamp` changes when the file is written to."""

    inodes: str = ""
    stamp: tuple[int, ...] = ()
    log_size: int = 0


class Watch:
    """Unless thorough, it looks at the log only if the file has changed or a moment has passed."""

    def __init__(self, path: str, real_path: str) -> None:
        self._path, self._real_path = path, real_path
        self._last, self._fresh_until = Stat(), 0.0

    def stat(self, *, is_thorough: bool = True) -> Stat:
        try:
            file = os.stat(self._path)
            stamp, now = (file.st_ino, file.st_ctime_ns, file.st_size), real_monotonic()
            if is_thorough or stamp != self._last.stamp or now > self._fresh_until:
                log, index = os.stat(f"{self._real_path}-wal"), os.stat(f"{self._real_path}-shm")
                self._last = Stat(f"{file.st_ino}-{log.st_ino}-{index.st_ino}", stamp, log.st_size)
                self._fresh_until = now + _MOMENT
        except OSError:
            self._last = Stat()
        return self._last


def check_access(path: str, *, is_read_only: bool) -> None:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise Refusal(f"the folder {folder} does not exist, or this user may not enter it")
    if os.path.isdir(path):
        raise Refusal("it is a folder. Give the path of a file in it")
    if os.path.exists(path) and os.stat(path).st_nlink > 1:
        raise Refusal("it has several hard links, and each name would get a log of its own. Keep only one")
    # SQLite would open it for reading, and could leave a log that no other user may write to.
    for each in () if is_read_only else (folder, path):
        as_now = os.access in os.supports_effective_ids
        if os.path.exists(each) and not os.access(each, os.W_OK, effective_ids=as_now):
            raise Refusal(f"{each} is read-only for this user")


def connect(path: str, query: str) -> sqlite3.Connection:
    uri = f"{Path(path).as_uri()}?{query}"
    return sqlite3.connect(
        uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=256
    )


def last_checkpoint(path: str, file_id: int) -> int:
    """Return the time of the last commit that is in the file itself, or 0 if it has no tables yet."""
    with contextlib.closing(connect(path, "immutable=1")) as file:  # That ignores the log.
        file.execute("PRAGMA writable_schema = ON")  # Or a checkpoint under way would look like damage.
        try:
            [(now, its_id)] = file.execute("SELECT now, file_id FROM clock")
        except (sqlite3.DatabaseError, ValueError):
            return 0
    return int(now) if its_id == file_id else -1


def last_write(path: str) -> int:
    """Return when the log was last written to, or 0 if there is none."""
    try:
        return os.stat(f"{path}-wal").st_mtime_ns
    except OSError:
        return 0


def sync_log(path: str) -> None:
    """SQLite's own setting for this would keep everybody else waiting for the disk too."""
    log = os.open(f"{path}-wal", os.O_RDWR)
    try:
        os.fsync(log)
    finally:
        unpatched("os", "close")(log)


def close_keeping_log(database: sqlite3.Connection, path: str) -> None:
    """Close, and leave the file and its log as they are.

    SQLite moves the log into the file and deletes it, if no other process has a lock on the file. But the log
    may not be this file's, and a process that has copied the file has lost its lock. A connection that can
    only read cannot do that, so one of those closes last.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(sqlite3.Error):
            stack.enter_context(contextlib.closing(last := connect(path, "mode=ro")))
            last.execute("PRAGMA user_version")
        database.close()


def put_log_away(path: str) -> None:
    """Have SQLite move the log into the file and delete it, unless somebody has the file open."""
    with contextlib.suppress(sqlite3.Error), contextlib.closing(connect(path, "mode=rw")) as database:
        database.execute("PRAGMA user_version")
