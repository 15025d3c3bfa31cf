"""The server processes that outlive the connections that gave up on them.

Closing a socket does not end a process that is blocked, or that never hears of it. Each takes one of the
server's few connections, so a client that only connected again would soon use them all up.

A process that waits for its client is ended. A busy one never is: its commit would take effect before the
standby has it. The client waits for those instead, and sends nothing more that could block.
"""

import contextlib
import secrets
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import errors


class Leftovers:
    """Finds the processes of one client's earlier connections, by a comment that starts every message."""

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
