"""Our schema, as one thread sees it through its connection.

A transaction reads, decides here, and writes. The write is a compare-and-swap on its shards' revisions: it
fails if any of them has changed since the read. It commits in the same message, so the server never waits for
a client that holds a row lock.

A transaction first takes its shards' advisory locks, which only saves busy processes from retrying. If that
times out, the locks' holder has stalled, and the transaction takes the shards' spare locks instead. Without
those, all who were held up would race, and the one on the slowest link would lose until its lease ran out. If
the spare locks time out too, it goes ahead with none.

A server process that stalls in a write keeps its shards' rows locked, and nothing can go ahead of that. Those
shards are then refused at once, for as long as it lasts.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import errors

from keyedlock._api.events import logger
from keyedlock._remote.server.store import ConnectionOptions, ShardsLocked
from keyedlock.postgres._connection import BlockingConnection
from keyedlock.postgres._failures import Refusal
from keyedlock.postgres._schema import (
    EDITION,
    FIRST_ROWS,
    SETUP_SHARD,
    SHARD_ROWS,
    STORED_EDITION,
    VERSION,
    quoted,
    schema_sql,
)

_MADE_BY_ANOTHER = (
    errors.UniqueViolation,
    errors.DuplicateSchema,
    errors.DuplicateTable,
    errors.DuplicateObject,
)
_LOCK_FAILURES = (errors.LockNotAvailable, errors.DeadlockDetected, errors.QueryCanceled)
# Added to a shard's number, this gives its spare advisory lock.
_SPARE = 1000
_HAS_STANDBY = "pg_catalog.current_setting('synchronous_standby_names') <> ''"


def _locks_of(shards: list[int], timeouts: int) -> list[int]:
    """Return the advisory locks to take, after that many waits for them have timed out."""
    return sorted(shard + timeouts * _SPARE for shard in shards) if timeouts < 2 else []


class Database:
    """The schema's functions and transactions. Call `open` before anything else."""

    def __init__(self, connection: BlockingConnection, schema: str, options: ConnectionOptions) -> None:
        self.connection = connection
        self.schema = quoted(schema)
        self._schema_name = schema
        self._is_read_only = options.is_read_only
        self._conflict_timeout = options.silence_timeout
        self._stall_after = options.lock_timeout / 4
        idle_timeout = max(1.0, options.lease / 15)
        connection.lock_timeout_ms = round(options.lock_timeout * 1000)
        self._timeouts = f"'{connection.lock_timeout_ms}', '{round(idle_timeout * 1000)}'"
        self._path = ""
        self._stalled: set[tuple[int, str]] = set()

    def open(self) -> None:
        """Connect, make the tables if there are none, and update the functions if they are out of date."""
        self.connection.open()
        self._path = self.connection.literal(f"{self.schema}, pg_temp")
        has_schema, has_tables = self._find_tables()
        if not has_tables:
            self._make_tables(has_schema)
        # In one round trip, as leases run out while we reconnect.
        version, shards, edition = self.connection.run(
            f"SET LOCAL search_path TO {self.schema}, pg_temp; SELECT pg_catalog.json_build_array("
            f"(SELECT max(version) FROM {self.schema}.keyedlock_version), "
            f"(SELECT count(*) FROM keyedlock_shards WHERE shard < {SHARD_ROWS}), ({STORED_EDITION}))"
        )
        if version not in (VERSION, None):
            raise Refusal(
                f"the schema {self._schema_name!r} has version {version}, and this keyedlock knows only "
                f"version {VERSION}. Upgrade keyedlock"
            )
        if self._is_read_only:
            return
        if version is None or shards < SHARD_ROWS:
            # The tables were emptied, or restored without their data.
            self.connection.run(
                f"BEGIN ISOLATION LEVEL READ COMMITTED; {self.begin([SETUP_SHARD])}; {FIRST_ROWS}; COMMIT"
            )
        if edition < EDITION:
            self._update_functions()

    def expression(self, function: str, **arguments: object) -> str:
        """Return the SQL of a call of one of the schema's functions."""
        listed = ", ".join(f"{name} => {self.connection.literal(value)}" for name, value in arguments.items())
        return f"{self.schema}.keyedlock_{function}({listed})"

    def select(self, function: str, **arguments: object) -> str:
        return f"SELECT {self.expression(function, **arguments)}"

    def call_together(self, expressions: list[str]) -> list[Any]:
        """Evaluate the expressions in one round trip, within a transaction. An empty list sends nothing."""
        if not expressions:
            return []
        return list(self.connection.run(f"SELECT pg_catalog.to_json(ARRAY[{', '.join(expressions)}])"))

    def call(self, function: str, **arguments: object) -> Any:
        """Call a function within a transaction."""
        return self.connection.run(self.select(function, **arguments))

    def call_alone(self, function: str, **arguments: object) -> Any:
        """Call a function that concerns no shard. The one message is one transaction."""
        return self.connection.run(f"{self.begin([])}; {self.select(function, **arguments)}")

    def begin(self, locks: list[int]) -> str:
        """Return the first statement of a transaction, which takes those advisory locks."""
        arguments = f"{VERSION}, ARRAY{locks}::integer[], {self._path}, {self._timeouts}"
        return f"SELECT {self.schema}.keyedlock_begin({arguments})"

    def transact(
        self,
        shards: list[int],
        read: str,
        decide: Callable[[Any, bool], tuple[str, Sequence[Sequence[str]]] | None],
    ) -> None:
        """Evaluate `read`, pass its rows to `decide`, and commit the statement that `decide` returns.

        `decide` is also told whether the commit waits for a standby, and also returns the messages to publish
        after the commit. It returns `None` to write nothing. It may read more, and is called again if another
        transaction commits in between.
        """
        read = f"SELECT pg_catalog.json_build_array({read}, {_HAS_STANDBY})"
        run, give_up_at = self.connection.run, time.monotonic() + self._conflict_timeout
        timeouts = 0
        if any(shard in shards for shard, _ in self._stalled):
            self._refuse_stalled(shards)
        while True:
            to_lock, has_read = _locks_of(shards, timeouts), False
            try:
                rows = run(f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._begin_with_locks(to_lock)}; {read}")
                has_read = True
                if (write := decide(*rows)) is None:
                    run("ROLLBACK")
                else:
                    self._commit(*write)
                return
            except errors.NotNullViolation:
                # The compare-and-swap failed. Another transaction made progress, so the server is not stuck.
                # It did not have our locks, so start again at the first ones, where all meet.
                timeouts, give_up_at = 0, time.monotonic() + self._conflict_timeout
            except _LOCK_FAILURES as failure:
                if timeouts or has_read or not to_lock:  # At first it is likelier that a client has stalled.
                    self._refuse_stalled(shards)
                if to_lock and not has_read:
                    timeouts += 1
                elif isinstance(failure, errors.QueryCanceled):
                    raise
                elif time.monotonic() > give_up_at:
                    raise psycopg.OperationalError("other transactions keep its rows locked") from failure

    def _refuse_stalled(self, shards: list[int]) -> None:
        """Raise `ShardsLocked` if a writer is known to have stalled on any, or now stays for a while."""
        writers, until = self._writers_of(shards), time.monotonic() + self._stall_after
        while writers and writers.isdisjoint(self._stalled) and time.monotonic() < until:
            time.sleep(self._stall_after / 10)
            writers &= self._writers_of(shards)
        stalled = writers & self._stalled or writers
        self._stalled = {each for each in self._stalled if each[0] not in shards} | stalled
        if stalled:
            raise ShardsLocked([shard for shard, _ in stalled])

    def _writers_of(self, shards: list[int]) -> set[tuple[int, str]]:
        """Return each shard whose row a transaction has locked, with that one's id. This takes no lock."""
        rows = self.connection.run(
            "SELECT pg_catalog.json_agg(pg_catalog.json_build_array(shard, xmax)) "
            f"FROM {self.schema}.keyedlock_shards WHERE shard = ANY (ARRAY{shards}::integer[]) "
            "AND xmax IN (SELECT transactionid FROM pg_catalog.pg_locks WHERE granted)"
        )
        return {(shard, writer) for shard, writer in rows or ()}

    def _commit(self, write: str, messages: Sequence[Sequence[str]]) -> None:
        run = self.connection.run
        if not messages:
            run(f"{write}; COMMIT")
            return
        listed = f"pg_catalog.json_array_elements({self.connection.literal(messages)})"
        notify = f"SELECT pg_catalog.count(pg_catalog.pg_notify(e->>0, e->>1)) FROM {listed} e"
        if not write:
            run(f"{notify}; COMMIT")
            return
        run(f"{write}; COMMIT")
        with contextlib.suppress(*_LOCK_FAILURES):  # The notices are stored too, for the next renewal.
            run(notify)

    def _begin_with_locks(self, locks: list[int]) -> str:
        if len(locks) < 2:
            return self.begin(locks)
        # Bound the whole statement, because PostgreSQL's own `lock_timeout` starts anew for each lock.
        bound = "SET LOCAL statement_timeout TO"
        return f"{bound} {self.connection.lock_timeout_ms}; {self.begin(locks)}; {bound} DEFAULT"

    def _find_tables(self) -> tuple[bool, bool]:
        found = self.connection.run(
            "SELECT pg_catalog.to_json(c.oid IS NOT NULL) FROM pg_catalog.pg_namespace n "
            "LEFT JOIN pg_catalog.pg_class c ON c.relnamespace = n.oid AND c.relname = 'keyedlock_version' "
            f"WHERE n.nspname = {self.connection.literal(self._schema_name)}"
        )
        return found is not None, bool(found)

    def _make_tables(self, has_schema: bool) -> None:
        if self._is_read_only:
            raise Refusal(f"the schema {self._schema_name!r} has no tables of keyedlock's")
        try:
            # "IF NOT EXISTS" needs the right to make a schema even when there is one.
            self.connection.run(schema_sql(self._schema_name, makes_schema=not has_schema))
        except errors.InsufficientPrivilege as error:
            _, has_tables = self._find_tables()
            if has_tables:  # Another role has just made them, and owns the functions.
                return
            raise Refusal(
                f"this role may not make the tables in the schema {self._schema_name!r}: "
                f"{error.diag.message_primary}. Have an owner run the SQL that `keyedlock schema` prints"
            ) from None
        except _MADE_BY_ANOTHER:
            has_schema_now, has_tables = self._find_tables()
            if not has_tables and has_schema_now == has_schema:
                raise
            if not has_tables:
                self._make_tables(has_schema_now)

    def _stored_edition(self) -> int:
        return int(self.connection.run(f"{self.begin([])}; {STORED_EDITION}"))

    def _update_functions(self) -> None:
        """The old functions give the same answers, so failing to replace them must not stop any work."""
        try:
            self.connection.run(schema_sql(self._schema_name, makes_schema=False))
        except psycopg.Error as error:
            if not error.sqlstate:  # The connection has failed.
                raise
            if self._stored_edition() < EDITION:
                _warn_once(
                    f"The functions in the schema {self._schema_name!r} of {self.connection.address.name} "
                    f"are out of date, and could not be replaced: {error.diag.message_primary}. They work, "
                    "but can be so slow that holds are lost. Have their owner run the SQL that "
                    "`keyedlock schema` prints."
                )


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
