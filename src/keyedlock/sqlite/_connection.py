"""One thread's connection to the file: opening it, its transactions, and letting go of it after a fork."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from keyedlock._api.events import logger
from keyedlock._loop.threads import unpatched
from keyedlock._loop.timers import real_monotonic
from keyedlock._remote.server.store import RECHECK, Changes, Connection, ConnectionOptions, Read, Transaction
from keyedlock._remote.server.tables import SESSIONS, Row
from keyedlock.sqlite import _clock, _tables
from keyedlock.sqlite._forks import ForkGuard
from keyedlock.sqlite._peers import Peers, Pipe, is_stale

T = TypeVar("T")

_LONGEST_LOG = 4 << 20
# Microseconds. A checkpoint waits a little for readers, and a backup must not make every commit do that.
_CHECKPOINT_GAP = 100_000
_SURVEY_EVERY = 0.25
_REPLACED = "it, or its log, was deleted or replaced while in use"

BUSY = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL


class Refusal(Exception):
    """Says what is wrong with the file."""


def code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class SQLiteConnection(Connection):
    """See `Connection`. Every transaction takes SQLite's one write lock, so none ever conflicts."""

    # Counted by the process's listeners, so that its other connections do not go by an older survey.
    _deaths_heard = 0

    def __init__(self, path: str, options: ConnectionOptions) -> None:
        self._path = path
        self._options = options
        self._guard = ForkGuard(self._let_go)
        self._opened: sqlite3.Connection | None = None
        self._pipe: Pipe | None = None
        self._real_path = self._inodes = ""
        self._peers = Peers("")
        self._dead: set[str] = set()
        self._surveyed = -math.inf, 0
        self._is_aborted = False

    def open(self) -> None:
        if self._opened is None:
            self._guard.register()
            try:
                self._once_unlocked(self._open)
            except Exception:
                self.close()
                raise

    def reset(self) -> None:
        """Keep the file open, and our pipe with it: they keep others from taking keys that we still hold."""

    def close(self) -> None:
        with self._guard.lock:
            pipe, self._pipe = self._pipe, None
            if pipe is not None:
                pipe.close()
            self._let_go()

    def transact(self, transaction: Transaction) -> None:
        changes = self._once_unlocked(lambda: self._attempt(transaction))
        if changes is not None:
            for channel, message in changes.messages:
                self._peers.send(channel, message)
            if changes.is_durable:
                # Not by SQLite's own setting, which would keep everybody else waiting for the disk too.
                log = os.open(f"{self._real_path}-wal", os.O_RDWR)
                try:
                    os.fsync(log)
                finally:
                    unpatched("os", "close")(log)

    def read(self, reads: Sequence[Read]) -> list[list[Row]]:
        answers = [_tables.select(self._database, read) for read in reads]
        for read, rows in zip(reads, answers, strict=True) if self._dead else ():
            if read.table is SESSIONS:  # A dead process's lease ended long ago.
                rows[:] = [(*row[:4], 0, *row[5:]) if row[3] in self._dead else row for row in rows]
        return answers

    def listen(self, channel: str) -> Iterator[str | None]:
        if not hasattr(os, "mkfifo"):
            return
        self._is_aborted = False
        self._guard.register()
        self._peers = Peers(os.path.realpath(self._path))
        with self._guard.lock:
            self._pipe = self._peers.open_inbox(channel)
        yield None
        for message in self._peers.listen(self._pipe):
            if self._is_aborted:
                break
            SQLiteConnection._deaths_heard += message == RECHECK
            yield message
        raise OSError("its pipe was removed")

    def abort(self) -> None:
        self._is_aborted = True
        # Only a listener can be blocked for long. Do not wait for the others, as this is an event loop.
        if self._opened is None and self._guard.lock.acquire(blocking=False):
            with contextlib.suppress(OSError):
                if self._pipe is not None:
                    os.write(self._pipe.descriptor, b"\n")
            self._guard.lock.release()

    def scan_keys(self, shard: int, prefixes: Sequence[str], after: str, limit: int) -> list[Row]:
        def scan() -> list[Row]:
            now, _ = self._tell_time(writes=False)
            return _tables.scan_keys(self._database, shard, prefixes, after, limit, now)

        return self._once_unlocked(scan)

    def claim_names(self) -> list[str]:
        return self._once_unlocked(lambda: _tables.claim_names(self._database))

    @property
    def _database(self) -> sqlite3.Connection:
        assert self._opened is not None
        return self._opened

    def _once_unlocked(self, attempt: Callable[[], T]) -> T:
        # SQLite's own wait sleeps for many times as long as a transaction takes, and would hold up a fork.
        began = real_monotonic()
        while True:
            try:
                with self._guard.lock:
                    return attempt()
            except sqlite3.OperationalError as error:
                waited = real_monotonic() - began
                if code_of(error) not in BUSY or waited > self._options.lock_timeout:
                    raise
            unpatched("time", "sleep")(min(0.00005 + waited / 16, 0.005))

    def _open(self) -> None:
        self.close()
        self._real_path = path = os.path.realpath(self._path)
        self._peers, is_read_only = Peers(path), self._options.is_read_only
        self._check_access()
        self._refuse_strangers()  # Before the first read, which would use their log.
        # Only SQLite may open the file: closing any other descriptor would drop this process's locks on it.
        uri = f"{Path(path).as_uri()}?mode={'rw' if is_read_only else 'rwc'}"
        self._opened = sqlite3.connect(
            uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=256
        )
        inode = os.stat(path).st_ino
        if problem := _tables.prepare(self._opened, _LONGEST_LOG, is_read_only=is_read_only):
            raise Refusal(problem)
        self._inodes, _ = self._stat()
        if not self._inodes.startswith(f"{inode}-"):
            raise Refusal(_REPLACED)
        self._show_presence()
        self._refuse_strangers()

    def _check_access(self) -> None:
        path, folder = self._real_path, os.path.dirname(self._real_path)
        if not os.path.isdir(folder):
            raise Refusal(f"the folder {folder} does not exist, or this user may not enter it")
        if os.path.isdir(path):
            raise Refusal("it is a folder. Give the path of a file in it")
        # SQLite would open it for reading, and could leave a log that no other user may write to.
        for each in () if self._options.is_read_only else (folder, path):
            as_now = os.access in os.supports_effective_ids
            if os.path.exists(each) and not os.access(each, os.W_OK, effective_ids=as_now):
                raise Refusal(f"{each} is read-only for this user")

    def _refuse_strangers(self) -> None:
        (alive, _), (inodes, _) = self._peers.survey(), self._stat()
        strangers = {peer for peer in alive if peer.inodes != inodes}
        # Look again, as the last process to leave takes the log with it.
        if strangers and strangers.intersection(self._peers.survey()[0]):
            raise Refusal(
                f"{_REPLACED}, and another process still has the old one open. Restart that process"
            )

    def _show_presence(self) -> None:
        """Touch our pipe, or make it anew. Without one, we are taken for alive until our lease ends."""
        if self._options.is_read_only or not hasattr(os, "mkfifo"):
            return
        with contextlib.suppress(OSError):
            if self._pipe is not None and not self._pipe.touch():
                pipe, self._pipe = self._pipe, None
                pipe.close()
            if self._pipe is None:
                self._pipe = self._peers.announce(self._options.channel, self._inodes, self._options.lease)

    def _stat(self) -> tuple[str, int]:
        """Return the inodes of what is at the paths of the database and its log, and the log's size."""
        try:
            log, index = os.stat(f"{self._real_path}-wal"), os.stat(f"{self._real_path}-shm")
            return f"{os.stat(self._path).st_ino}-{log.st_ino}-{index.st_ino}", log.st_size
        except FileNotFoundError:
            return "", 0

    def _attempt(self, transaction: Transaction) -> Changes | None:
        database, writes = self._database, not transaction.is_read_only
        inodes, log_size = self._stat()
        if inodes != self._inodes:
            self._leave_replaced_file()
            raise Refusal(_REPLACED)
        self._survey()
        database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        try:
            now, last_checkpoint = self._tell_time(writes)
            is_checkpoint = writes and log_size > _LONGEST_LOG and now >= last_checkpoint + _CHECKPOINT_GAP
            if is_checkpoint:
                # One copy of this goes to the file, and the other is in the log with every later commit. So
                # they differ if the file is overwritten with an older one.
                database.execute("UPDATE clock SET checkpoint = now")
                database.execute("UPDATE checkpoint SET at = ?", (now,))
            if (changes := transaction.decide(now, self.read(transaction.reads))) is not None:
                _tables.write(database, changes, now)
            database.execute("COMMIT")
        except BaseException:
            database.rollback()
            raise
        if is_checkpoint:
            self._checkpoint("FULL")
        return changes

    def _tell_time(self, writes: bool) -> tuple[int, int]:
        """Return the file's time, and that of its last checkpoint."""
        database = self._database
        [(*last, checkpoint, its_copy)] = database.execute("SELECT * FROM clock, checkpoint")
        if checkpoint != its_copy:
            raise Refusal("it was overwritten while in use. Stop its processes, and delete it and its log")
        reading, leap = _clock.advance(_clock.Reading(*last))
        if not writes:
            return reading.now - leap, checkpoint  # The leases have not leapt yet.
        database.execute("UPDATE clock SET now = ?, monotonic = ?, wall = ?", reading)
        if leap:
            _tables.extend_leases(database, leap)
        return reading.now, checkpoint

    def _survey(self) -> None:
        (at, deaths), now = self._surveyed, real_monotonic()
        if now > at + _SURVEY_EVERY or deaths != self._deaths_heard:
            self._surveyed = now, self._deaths_heard
            self._show_presence()
            _, self._dead = self._peers.survey(tidies=not self._options.is_read_only)

    def _checkpoint(self, mode: str) -> None:
        """Move the log into the file. SQLite's own way lets writers go on, and so may never catch up."""
        with contextlib.suppress(sqlite3.Error):  # A later transaction tries again.
            self._database.executescript(
                f"PRAGMA busy_timeout = 3; PRAGMA wal_checkpoint({mode}); PRAGMA busy_timeout = 0"
            )

    def _leave_replaced_file(self) -> None:
        """Close the old file, but only once our holds have ended. Until then our pipe keeps others out."""
        if self._pipe is None or is_stale(self._pipe.path, self._options.lease):
            logger.error("Closed the SQLite file %s, as %s. What it held is lost.", self._path, _REPLACED)
            self._checkpoint("TRUNCATE")  # Or the log would be applied to the new file.
            self.close()

    def _let_go(self) -> None:
        """Close our descriptors. In a forked child, that leaves the parent's as they were."""
        opened, pipe, self._opened, self._pipe = self._opened, self._pipe, None, None
        if pipe is not None:
            pipe.disown()
        if opened is not None:
            opened.close()
