"""One thread's connection to the file: opening it, its transactions, and letting go of it after a fork."""

import contextlib
import math
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from keyedlock._api.events import logger
from keyedlock._loop.threads import unpatched
from keyedlock._loop.timers import real_monotonic
from keyedlock._remote.server.store import (
    RECHECK,
    SESSIONS,
    SHARDS,
    Changes,
    Connection,
    ConnectionOptions,
    Read,
    Row,
    StoreChanged,
    Transaction,
)
from keyedlock.sqlite import _clock, _file, _tables
from keyedlock.sqlite._file import Refusal
from keyedlock.sqlite._forks import ForkGuard
from keyedlock.sqlite._marks import Marks, is_mark_of
from keyedlock.sqlite._peers import Peers, Pipe

T = TypeVar("T")

_LONGEST_LOG = 4 << 20
# Microseconds. A checkpoint waits a little for readers, and a backup must not make every commit do that.
_CHECKPOINT_GAP = 100_000
_SURVEY_EVERY = 0.25
_TIME_TO_STOP = 1.0  # For work whose lease has ended.
_REPLACED = (
    "it, or its log, was deleted or replaced while in use (another SQLite program deletes the log, "
    "if a process that uses the file has also read or copied it)"
)
_STRANGERS = f"{_REPLACED}, and another process still has the old one open. Restart that process"
_PASSED_OVER = 0.1  # Seconds.
_GONE_BACK = "an older copy was restored over it while in use. Restart its processes"
_OVERWRITTEN = (
    "it was overwritten, and the log beside it is of the file that was there before. "
    "Stop its processes, and delete only its -wal and -shm files"
)

BUSY = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL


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
        self._opened: sqlite3.Cursor | None = None  # One for all statements is quicker.
        self._pipe: Pipe | None = None
        self._real_path = self._inodes = ""
        self._peers = Peers("")
        self._marks = Marks()
        self._holds_end_by = -math.inf
        self._dead: set[str] = set()
        self._surveyed = -math.inf, 0
        self._room = 0  # On the disk, for the log.
        self._watch = _file.Watch(path, "")
        self._stamp: tuple[int, ...] = ()
        # These are on the file's clock.
        self._our_commit = self._their_commit = self._last_checkpoint = self._tried_checkpoint = 0
        self._last_token = 0  # Of all the shards, in this transaction.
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
        """Keep the file open, with our pipe and marks: they keep others from keys that we still hold."""

    def close(self) -> None:
        with self._guard.lock:
            is_sound = False
            if self._opened is not None and self._inodes:
                with contextlib.suppress(Refusal, sqlite3.Error, OSError):
                    is_sound = self._run(lambda now: True)
            pipe, self._pipe = self._pipe, None
            if pipe is not None:
                pipe.close()
            self._marks.remove()
            self._let_go()
            if is_sound and not self._peers.survey()[0]:
                _file.put_log_away(self._real_path)

    def transact(self, transaction: Transaction) -> None:
        try:
            changes = self._once_unlocked(lambda: self._attempt(transaction))
        except Refusal as refusal:
            with self._guard.lock:
                self._leave(refusal)
            raise StoreChanged(f"cannot use the SQLite file {self._path}: {refusal}") from refusal
        if changes is not None:
            if changes.is_durable:
                _file.sync_log(self._real_path)
            for channel, message in changes.messages:
                self._peers.send(channel, message)

    def read(self, reads: Sequence[Read]) -> list[list[Row]]:
        return list(map(self._select, reads))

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
        def scan(now: int) -> list[Row]:
            return _tables.scan_keys(self._database, shard, prefixes, after, limit, now)

        return self._once_unlocked(lambda: self._run(scan))

    def claim_names(self) -> list[str]:
        return self._once_unlocked(lambda: _tables.claim_names(self._database))

    @property
    def _database(self) -> sqlite3.Cursor:
        assert self._opened is not None
        return self._opened

    def _once_unlocked(self, attempt: Callable[[], T]) -> T:
        """Wait for the write lock. While others commit, the file is only busy, so that counts as progress."""
        # SQLite's own wait sleeps for many times as long as a transaction takes, and would hold up a fork.
        began = moved_at = real_monotonic()
        seen = None
        while True:
            try:
                with self._guard.lock:
                    return attempt()
            except sqlite3.OperationalError as error:
                now = real_monotonic()
                earlier, seen = seen, _file.last_write(self._real_path)
                if earlier is not None and seen != earlier:
                    moved_at = now
                    self._options.on_progress()
                gives_up_at = min(moved_at + self._options.lock_timeout, began + self._options.lease)
                if code_of(error) not in BUSY or now > gives_up_at:
                    raise
            # The lock has no queue. So one that has long been passed over asks as often as a newcomer does.
            waited = now - (began if now - began < _PASSED_OVER else moved_at)
            unpatched("time", "sleep")(min(0.00005 + waited / 16, 0.005))

    def _open(self) -> None:
        self.close()
        self._real_path = path = os.path.realpath(self._path)
        self._peers, is_read_only = Peers(path), self._options.is_read_only
        self._our_commit = self._their_commit = 0
        self._surveyed, self._stamp = (-math.inf, 0), ()
        self._watch = _file.Watch(self._path, path)
        _file.check_access(path, is_read_only=is_read_only)
        self._marks = Marks(self._path, path)
        # Before the first read, which would use their log. Twice, as the last to leave takes the log with it.
        if (strangers := self._strangers()) and strangers & self._strangers():
            raise Refusal(_STRANGERS)
        self._opened = _file.connect(path, "mode=rw" if is_read_only else "mode=rwc").cursor()
        inode = os.stat(path).st_ino
        try:
            problem = _tables.prepare(self._opened, _LONGEST_LOG, is_read_only=is_read_only)
        except sqlite3.DatabaseError as error:
            if code_of(error) == sqlite3.SQLITE_CORRUPT and self._watch.stat().log_size:
                raise Refusal(f"{error}. Perhaps {_OVERWRITTEN}") from error
            raise
        if problem:
            raise Refusal(problem)
        self._inodes = self._watch.stat().inodes
        if not self._inodes.startswith(f"{inode}-"):
            raise Refusal(_REPLACED)
        self._survey()
        if self._strangers():
            raise Refusal(_STRANGERS)
        if not is_read_only:
            self._marks.put(self._inodes)
        self._run(lambda now: None)

    def _strangers(self) -> set[object]:
        """Return the signs of connections that have another file, or another log, open under our path."""
        (alive, _), marks, inodes = self._peers.survey(), self._marks.find(), self._watch.stat().inodes
        others = (mark for mark in marks if not is_mark_of(inodes, mark))
        return {*others, *(peer for peer in alive if peer.inodes != inodes)}

    def _show_presence(self) -> None:
        """Make our pipe, if it is missing. Without one, we are taken for alive until our lease ends."""
        if self._options.is_read_only or not hasattr(os, "mkfifo"):
            return
        with contextlib.suppress(OSError):
            if self._pipe is not None and not os.path.exists(self._pipe.path):
                pipe, self._pipe = self._pipe, None
                pipe.close()
            if self._pipe is None:
                self._pipe = self._peers.announce(self._options.channel, self._inodes, self._options.lease)
                self._pipe.touch(self._our_commit)

    def _select(self, read: Read) -> list[Row]:
        if read.table is SHARDS:
            return [(shard, self._last_token) for (shard,) in read.matches]
        rows = _tables.select(self._database, read)
        if read.table is SESSIONS and self._dead:  # A dead process's lease ended long ago.
            return [(*row[:4], 0, *row[5:]) if row[3] in self._dead else row for row in rows]
        return rows

    def _attempt(self, transaction: Transaction) -> Changes | None:
        def work(now: int) -> Changes | None:
            if (changes := transaction.decide(now, self.read(transaction.reads))) is not None:
                for _, token in changes.put.pop(SHARDS, ()):
                    self._last_token = max(self._last_token, token)
                _tables.write(self._database, changes, now)
            return changes

        self._survey()
        return self._run(work, writes=not transaction.is_read_only)

    def _run(self, work: Callable[[int], T], *, writes: bool = False) -> T:
        """Call `work` with the file's time, in a transaction, if the file is still what it was."""
        database, (inodes, stamp, log_size) = self._database, self._watch.stat(is_thorough=not writes)
        if inodes != self._inodes:
            raise Refusal(_REPLACED)
        if stamp != self._stamp:
            database.execute("PRAGMA shrink_memory")  # Cached pages would hide what was written.
        database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        now = 0
        try:
            reading, leap = _clock.advance(self._check_history(stamp))
            if not writes:
                result = work(reading.now - leap)  # The leases have not leapt yet.
                database.execute("COMMIT")
                return result
            now = reading.now
            if leap:
                _tables.extend_leases(database, leap)
            result = work(now)
            database.execute(
                "UPDATE clock SET now = ?, monotonic = ?, wall = ?, checkpoint = ?, last_token = ?",
                (*reading, self._last_checkpoint, self._last_token),
            )
            database.execute("COMMIT")
            self._our_commit, self._holds_end_by = now, real_monotonic() + self._options.lease
            if self._pipe is not None:
                self._pipe.touch(now)
            return result
        except BaseException:
            database.connection.rollback()
            raise
        finally:
            if now:  # Also after a failure, as the log may have filled the disk.
                self._shorten_log(log_size, now)

    def _check_history(self, stamp: tuple[int, ...]) -> _clock.Reading:
        """Return the last commit's reading, unless the file has gone back to before what is known of it."""
        [row] = self._database.execute("SELECT * FROM clock")
        now, monotonic, wall, checkpoint, self._last_token, file_id = row
        if stamp != self._stamp or checkpoint > self._last_checkpoint:
            found = _file.last_checkpoint(self._real_path, file_id)
            if not checkpoint <= found <= now:
                raise Refusal(_OVERWRITTEN)
            self._stamp, self._last_checkpoint = stamp, found
        if now < max(self._our_commit, self._their_commit):
            raise Refusal(_GONE_BACK)
        return _clock.Reading(now, monotonic, wall)

    def _survey(self) -> None:
        (at, deaths), now = self._surveyed, real_monotonic()
        if now > at + _SURVEY_EVERY or deaths != self._deaths_heard:
            if (found := self._watch.stat()).inodes != self._inodes:
                raise Refusal(_REPLACED)
            self._surveyed = now, self._deaths_heard
            self._show_presence()
            alive, self._dead = self._peers.survey(tidies=not self._options.is_read_only)
            self._their_commit = self._peers.last_commit(alive)
            self._room = shutil.disk_usage(self._real_path).free + found.log_size

    def _shorten_log(self, size: int, now: int) -> None:
        if size > self._room / 4:  # The file needs room to take it in.
            self._checkpoint("TRUNCATE")
        elif (
            size > _LONGEST_LOG
            and now >= max(self._last_checkpoint, self._tried_checkpoint) + _CHECKPOINT_GAP
        ):
            self._tried_checkpoint = now
            self._checkpoint("FULL")

    def _checkpoint(self, mode: str) -> None:
        """Move the log into the file. SQLite's own way lets writers go on, and so may never catch up."""
        with contextlib.suppress(sqlite3.Error):  # A later transaction tries again.
            self._database.executescript(
                f"PRAGMA busy_timeout = 3; PRAGMA wal_checkpoint({mode}); PRAGMA busy_timeout = 0"
            )

    def _leave(self, refusal: Refusal) -> None:
        """Close a refused file, but only once our holds have ended. Until then we keep others out."""
        if real_monotonic() > self._holds_end_by + _TIME_TO_STOP:
            logger.error("Closed the SQLite file %s, as %s. What it held is lost.", self._path, refusal)
            if self._watch.stat().inodes != self._inodes:
                self._checkpoint("TRUNCATE")  # Or the log would be in the way of the new file.
            self.close()

    def _let_go(self) -> None:
        """Close our descriptors. In a forked child, that leaves the parent's as they were."""
        opened, pipe, self._opened, self._pipe = self._opened, self._pipe, None, None
        inodes, self._inodes = self._inodes, ""
        self._marks.disown()
        if pipe is not None:
            pipe.disown()
        if opened is not None and inodes in ("", self._watch.stat().inodes):
            _file.close_keeping_log(opened.connection, self._real_path)
        elif opened is not None:
            opened.connection.close()
