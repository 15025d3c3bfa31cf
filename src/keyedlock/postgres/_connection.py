"""One blocking connection to PostgreSQL: its statements, and what its earlier ones left on the server."""

import contextlib
import json
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
from psycopg import errors, pq

from keyedlock._admission.stored import to_json
from keyedlock._loop.threads import unpatched
from keyedlock.postgres._address import Address


class BlockingConnection:
    """Each `run` is one message, so the server never waits for us between the statements in it.

    To connect again, `open` the same object: it keeps what earlier connections left from piling up.

    Attributes:
        on_answer: Called on its thread whenever the server has answered.
        lock_timeout_ms: How long any statement may wait for a lock.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self.on_answer: Callable[[], None] = lambda: None
        self.lock_timeout_ms = 2000
        self._leftovers = Leftovers()
        self._comment = ""
        self._opened: psycopg.Connection[Any] | None = None
        # A duplicate of the socket for `abort`, because libpq may close its own while another thread uses it.
        self._socket: socket.socket | None = None
        self._socket_lock = unpatched("_thread", "allocate_lock")()
        self._warning: str | None = None

    def open(self) -> None:
        opened = self._opened = psycopg.connect(autocommit=True, **self.address.with_defaults())
        opened.add_notice_handler(self._on_notice)
        self._socket = unpatched("socket", "socket")(fileno=socket.dup(opened.fileno()))
        self.on_answer()
        was_open, self._comment = bool(self._comment), self._leftovers.comment(opened.pgconn.backend_pid)
        if was_open:
            try:
                self._leftovers.clear(self.run)
            except psycopg.Error:
                self.close()
                raise

    def close(self) -> None:
        with self._socket_lock:
            if self._socket is not None:
                self._socket.close()
            self._socket = None
        if self._opened is not None:
            self._opened.close()
        self._opened = None

    def abort(self) -> None:
        """Make whatever waits for the server fail now. Any thread may call this."""
        with self._socket_lock, contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)

    def literal(self, value: object) -> str:
        """Return SQL for a value. A list or a dict becomes JSON."""
        if value is None:
            return "NULL"
        text = value if isinstance(value, str) else to_json(value)
        return pq.Escaping(self._psycopg.pgconn).escape_literal(text.encode()).decode()

    def run(self, statements: str) -> Any:
        """Return the JSON that the last statement selects, if any. A failed transaction is first undone."""
        message = f"{self._comment} {self._preamble()}{statements}"
        self._warning = None
        # One call into libpq, because every call has to win the GIL back from a busy event loop.
        result = self._psycopg.pgconn.exec_(message.encode())
        if result.status == pq.ExecStatus.FATAL_ERROR:
            error = errors.error_from_result(result)
            if not error.sqlstate:
                raise psycopg.OperationalError(str(error).partition("\n")[0])
            self.on_answer()  # A lock timeout or a conflict also shows that the server is there.
            raise error
        if self._warning is not None:
            raise psycopg.OperationalError(self._warning)
        self.on_answer()
        value = result.get_value(0, 0) if result.ntuples else None
        return json.loads(value) if value else None

    def is_pooled(self) -> bool:
        """Say whether a pooler is in between. A pooler gives its clients a made-up process id."""
        return bool(self.run("SELECT pg_catalog.pg_backend_pid()") != self._psycopg.pgconn.backend_pid)

    def messages(self, seconds: float) -> Iterator[str]:
        """Yield what is sent on the channels that it listens to, for that long."""
        return (each.payload for each in self._psycopg.notifies(timeout=seconds))

    @property
    def _psycopg(self) -> psycopg.Connection[Any]:
        assert self._opened is not None
        return self._opened

    def _preamble(self) -> str:
        status = self._psycopg.pgconn.transaction_status
        if status == pq.TransactionStatus.INTRANS:
            return ""
        undo = "ROLLBACK; " if status == pq.TransactionStatus.INERROR else ""
        # LOCAL, because a pooler passes the session on to other clients. `_on_notice` needs the warnings.
        return (
            f"{undo}SET LOCAL lock_timeout TO {self.lock_timeout_ms}; "
            "SET LOCAL client_min_messages TO warning; "
        )

    def _on_notice(self, notice: errors.Diagnostic) -> None:
        # A commit whose wait for the standby is cancelled succeeds with this warning, and could yet be lost.
        if notice.source_function == "SyncRepWaitForLSN":
            self._warning = notice.message_primary


class Leftovers:
    """The server processes of one client's earlier connections, found by a comment that starts every message.

    Closing a socket does not end a process that is blocked, or that never hears of it. Each takes one of the
    server's few connections, so a client that only connected again would soon use them all up.

    A process that waits for its client is ended. A busy one never is: its commit would take effect before the
    standby has it. The client waits for those instead, and sends nothing more that could block.
    """

    def __init__(self) -> None:
        self._opening = f"/* keyedlock {secrets.token_hex(8)} "

    def comment(self, announced_pid: int) -> str:
        """Return the comment for a connection. A pooler announces a made-up process id."""
        # As a statement of its own, it stays out of pg_stat_statements.
        return f"{self._opening}{announced_pid} */;"

    def clear(self, run: Callable[[str], Any]) -> None:
        """End those that can be ended, and raise if the rest show that another statement would block too."""
        ours = (
            "FROM pg_catalog.pg_stat_activity WHERE pid <> pg_catalog.pg_backend_pid() "
            f"AND query ^@ '{self._opening}'"
        )
        # A pooler's process may be serving another client by now, so it is not ours to end.
        is_direct = f"query ^@ pg_catalog.concat('{self._opening}', pid, ' ')"
        with contextlib.suppress(errors.InsufficientPrivilege):
            run(
                f"SELECT pg_catalog.count(pg_catalog.pg_terminate_backend(pid)) {ours} "
                f"AND {is_direct} AND wait_event_type = 'Client'"
            )
        busy = []
        with contextlib.suppress(errors.InsufficientPrivilege):
            busy = run(
                f"SELECT coalesce(pg_catalog.json_agg(wait_event), '[]') {ours} "
                "AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'"
            )
        if "SyncRep" in busy:
            raise psycopg.OperationalError("an earlier commit still waits for the synchronous standby")
        # One process may be stuck alone, and must not stop the shards that it has not locked.
        if len(busy) > 1:
            raise psycopg.OperationalError("it is still running earlier statements that were given up on")
