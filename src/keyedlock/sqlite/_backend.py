"""`SQLiteBackend`, and the `Store` that it stands on."""

import functools
import os
import re
import sqlite3
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from keyedlock._api.checks import Duration, refuse_stray_characters
from keyedlock._api.errors import BackendError, BackendUnavailable
from keyedlock._api.protocols import Ticket
from keyedlock._remote.server.backend import StoreBackend
from keyedlock._remote.server.store import ConnectionOptions, Store
from keyedlock.sqlite._connection import BUSY, SQLiteConnection, code_of
from keyedlock.sqlite._file import Refusal

_URL = re.compile(r"sqlite3?(\+\w+)?://", re.IGNORECASE)


class SQLiteStore(Store):
    """See `Store`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"SQLiteBackend needs a path or a URL, not {type(path).__name__}.")
        text = os.fsdecode(path)
        refuse_stray_characters(text, "SQLiteBackend cannot use that URL or path")
        if scheme := _URL.match(text):
            if not re.fullmatch(r"(/[^?]*)?", rest := text[scheme.end() :]):
                raise ValueError(
                    "SQLiteBackend cannot use that URL. It takes sqlite:///relative/path or "
                    "sqlite:////absolute/path, with no host and no query."
                )
            text = unquote(rest[1:])
            refuse_stray_characters(text, "SQLiteBackend cannot use that URL's path")
        if text in ("", ":memory:") or re.match(r"file:|\w\w+(\+\w+)?://", text):
            raise ValueError(
                "SQLiteBackend needs the path of a file. For keys in one process, use a MemoryBackend."
            )
        # Now, so that a later change of the working directory does not split the processes.
        self.path = text if os.path.isabs(text) else os.path.join(os.getcwd(), text)

    def __str__(self) -> str:
        return f"the SQLite file {self.path}"

    def connection(self, options: ConnectionOptions) -> SQLiteConnection:
        return SQLiteConnection(self.path, options)

    def translate(self, error: Exception) -> BackendUnavailable | BackendError:
        if code_of(error) in BUSY:
            return BackendUnavailable(f"{self} is not available (another process keeps it locked)")
        if code_of(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return BackendUnavailable(f"{self} is not available (the disk is full or failing: {error})")
        if isinstance(error, Refusal | sqlite3.Error):
            return BackendError(f"cannot use {self}: {error}")
        return super().translate(error)


class SQLiteBackend(StoreBackend):
    """Keeps the queues in a file, for every process on this machine that uses the same one.

    It makes the file on first use, and may be made at import time, also before a fork. Make one for the
    process and share it. It serves everything but `CommandQueue`.

    Args:
        path: A file of its own on a local disk, in a folder that exists. A `sqlite:///` URL will do too.
        lease: How long a stalled process blocks the others, from 0.1 s to a day. One that has died is usually
            noticed at once. It does not limit the work, as live holds renew themselves; but a process that
            stalls for over half of it may lose its holds.
        unavailable_after: How long a request rides out a locked file or a full disk before it gets
            `BackendUnavailable`.
        confirm_release: Whether an exit waits for its release to be committed. If not, another process may
            find the key still held for that long. `aclose` waits in any case. A hold that only spends fixed
            rates has nothing to free, and never waits.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        lease: Duration = 15,
        unavailable_after: Duration = 10,
        confirm_release: bool = True,
    ) -> None:
        store = SQLiteStore(path)
        super().__init__(
            store, lease=lease, unavailable_after=unavailable_after, confirm_release=confirm_release
        )
        self._path = store.path

    def __repr__(self) -> str:
        return f"<SQLiteBackend {self._path!r}>"

    def _confirms_release(self, ticket: Ticket) -> bool:
        # Such a release frees nothing. Not waited for, it can share a transaction with the next request.
        is_spent = ticket.started and ticket.terms.only_spends and ticket.terms.limits.answered_at is None
        return not is_spent and super()._confirms_release(ticket)

    def _constructor(self) -> Callable[..., Any]:
        return functools.partial(SQLiteBackend, self._path)
