"""A blocking connection, which one thread uses and any other may cut."""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
from psycopg import errors, pq

from keyedlock._loop.threads import unpatched
from keyedlock.postgres._connection.settings import Address

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class BlockingConnection:
    """Each `run` is one message, so the server never waits for us between the statements in it.

    Attributes:
        is_waiting: Whether its thread is waiting for the server.
    """

    def __init__(self, address: Address, on_answer: Callable[[], None] = lambda: None) -> None:
        self.address = address
        self.is_waiting = False
        self._on_answer = on_answer
        self._opened: psycopg.Connection[Any] | None = None
        # A second handle on the socket, as libpq may close its own while another thread cuts it.
        self._socket: socket.socket | None = None
        self._socket_lock = unpatched("_thread", "allocate_lock")()
        self._warning: str | None = None

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    def open(self) -> None:
        self.is_waiting = True
        try:
            opened = self._opened = psycopg.connect(autocommit=True, **self.address.parameters)
        finally:
            self.is_waiting = False
        opened.add_notice_handler(self._on_notice)
        self._socket = unpatched("socket", "socket")(fileno=socket.dup(opened.fileno()))
        self._on_answer()

    def close(self) -> None:
        with self._socket_lock:
            if self._socket is not None:
                self._socket.close()
            self._socket = None
        if self._opened is not None:
            self._opened.close()
        self._opened = None

    def cut(self) -> None:
        """Make whatever waits for the server fail now. Any thread may call this."""
        with self._socket_lock, contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)

    def literal(self, value: object) -> str:
        """Return SQL for a value. A list or a dict becomes JSON."""
        text = value if isinstance(value, str) else to_json(value)
        return pq.Escaping(self._psycopg.pgconn).escape_literal(text.encode()).decode()

    def run(self, statements: str) -> Any:
        """Return the JSON that the last statement selects, if any."""
        self._warning, self.is_waiting = None, True
        try:
            # One call into libpq, because every call has to win the GIL back from a busy event loop.
            result = self._psycopg.pgconn.exec_(statements.encode())
        finally:
            self.is_waiting = False
        if result.status == pq.ExecStatus.FATAL_ERROR:
            error = errors.error_from_result(result)
            raise error if error.sqlstate else psycopg.OperationalError(str(error).partition("\n")[0])
        if self._warning is not None:
            raise psycopg.OperationalError(self._warning)
        self._on_answer()
        value = result.get_value(0, 0) if result.ntuples else None
        return json.loads(value) if value else None

    def is_pooled(self) -> bool:
        """Say whether a pooler is in between. It greets its clients with a process id that it makes up."""
        return bool(self.run("SELECT pg_catalog.pg_backend_pid()") != self._psycopg.pgconn.backend_pid)

    def messages(self, seconds: float) -> Iterator[str]:
        """Yield what is sent on the channels that it listens to, for that long."""
        return (each.payload for each in self._psycopg.notifies(timeout=seconds))

    @property
    def _psycopg(self) -> psycopg.Connection[Any]:
        assert self._opened is not None
        return self._opened

    def _on_notice(self, notice: errors.Diagnostic) -> None:
        # A commit whose wait for the standby is cancelled succeeds with this warning, and could yet be lost.
        if notice.source_function == "SyncRepWaitForLSN":
            self._warning = notice.message_primary
