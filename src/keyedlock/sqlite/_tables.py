"""The file's format, and the SQL that reads and changes its rows."""

import functools
import itertools
import sqlite3
from collections.abc import Sequence

from keyedlock._remote.server.store import KEYS, PAGES, SHARDS, TABLES, Changes, Read, Row, Table

APPLICATION_ID = int.from_bytes(b"KeyL", "big")
VERSION = 1

_TYPES = {int: "INTEGER", bool: "INTEGER", float: "REAL", str: "TEXT"}
# Python lets go of the GIL for each statement, while other processes wait for us. So one takes many rows.
_ROWS_PER_STATEMENT = 64


def prepare(database: sqlite3.Cursor, longest_log: int, *, is_read_only: bool) -> str | None:
    """Set up a new connection, and make the tables in an empty file. Return why the file will not do."""
    [(application_id, version, tables)] = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    )
    if application_id != APPLICATION_ID and (tables or is_read_only):
        return "it is not a database of keyedlock's, which needs a file of its own"
    if tables and version != VERSION:
        return f"it has version {version}, and this keyedlock knows only version {VERSION}. Upgrade keyedlock"
    if not tables:
        # A commit changes a few small rows, and logs whole pages.
        database.execute("PRAGMA page_size = 1024")
    if not is_read_only and database.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
        return "its file system cannot keep a write-ahead log. Put it on a local disk"
    database.executescript(
        "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA secure_delete = OFF; "
        f"PRAGMA journal_size_limit = {longest_log}; PRAGMA query_only = {is_read_only}"
    )
    if not is_read_only:
        # Statistics that some tool took of almost empty tables would have statements read whole tables.
        database.execute("DROP TABLE IF EXISTS sqlite_stat1")
    # Either makes the log, which a restored backup has not had yet.
    database.executescript("SELECT * FROM clock" if tables else _schema())
    return None


def _schema() -> str:
    """Return the script that makes the tables. Several processes may run it."""
    statements = [
        f"PRAGMA application_id = {APPLICATION_ID}",
        f"PRAGMA user_version = {VERSION}",
        "CREATE TABLE IF NOT EXISTS clock AS "
        "SELECT 0 AS now, 0 AS monotonic, 0 AS wall, 0 AS checkpoint, 0 AS last_token, random() AS file_id",
    ]
    for table in TABLES:
        if table is SHARDS:  # Under one write lock they can share a token, which the clock's row has.
            continue
        columns = "".join(f"{name} {_TYPES[kind]}, " for name, kind in table.columns.items())
        key = f"PRIMARY KEY ({', '.join(table.primary_key)})"
        statements.append(f"CREATE TABLE IF NOT EXISTS {table.name} ({columns}{key}) WITHOUT ROWID")
        for index in table.indexes:
            where = " WHERE forget_at IS NOT NULL" if "forget_at" in index else ""
            name = f"{table.name}_by_{index[-1]}"
            statements.append(
                f"CREATE INDEX IF NOT EXISTS {name} ON {table.name} ({', '.join(index)}){where}"
            )
    return f"BEGIN IMMEDIATE; {'; '.join(statements)}; COMMIT"


def select(database: sqlite3.Cursor, read: Read) -> list[Row]:
    table, by, matches, after, limit, _ = read
    rows: list[Row] = []
    if not after and limit is None and matches and len(matches[0]) == len(by):
        for count, values in _in_groups(matches):
            rows += database.execute(_select_by_id(table, by, count), values)
        return rows
    for match in matches:
        most = -1 if limit is None else limit - len(rows)
        rows += database.execute(_select_range(table, by, len(match), bool(after)), (*match, *after, most))
    return rows


def write(database: sqlite3.Cursor, changes: Changes, now: int) -> None:
    for table, ids in changes.delete.items():
        _delete(database, table, ids)
    for table, rows in changes.put.items():
        for count, values in _in_groups(rows):
            database.execute(_put_statement(table, count), values)
    for table, shards in changes.forget.items():
        for shard, most in shards:
            if ids := database.execute(_select_due(table), (shard, now, most)).fetchall():
                _delete(database, table, ids)


def scan_keys(
    database: sqlite3.Cursor, shard: int, prefixes: Sequence[str], after: str, limit: int, now: int
) -> list[Row]:
    starts = " OR ".join(["instr(key, ?) = 1"] * len(prefixes))
    return database.execute(
        "SELECT key_id, key, holders, waiters FROM keys WHERE key_id > ? AND +shard = ? "
        f"AND coalesce(forget_at > ?, 1) AND ({starts}) ORDER BY key_id LIMIT ?",
        (after, shard, now, *prefixes, limit),
    ).fetchall()


def claim_names(database: sqlite3.Cursor) -> list[str]:
    return [name for (name,) in database.execute("SELECT name FROM claims GROUP BY name_id")]


def extend_leases(database: sqlite3.Cursor, by: int) -> None:
    """Put off the end of every session, and of every `max_hold`, which is its holder's rank."""
    database.execute("UPDATE sessions SET expires_at = expires_at + ?", (by,))
    database.execute(f"UPDATE tickets SET rank = rank + ? WHERE is_held AND rank < {2**62}", (by,))


def _delete(database: sqlite3.Cursor, table: Table, ids: Sequence[Row]) -> None:
    for width, alike in itertools.groupby(ids, len):
        for count, values in _in_groups(list(alike)):
            database.execute(_delete_statement(table, width, count), values)
    if table is KEYS:
        _delete(database, PAGES, ids)


def _in_groups(rows: Sequence[Row]) -> list[tuple[int, Row]]:
    """Return each group's size and values. Sizes are powers of two, so few statements are ever prepared."""
    if len(rows) == 1:
        return [(1, rows[0])]
    groups: list[tuple[int, Row]] = []
    start = 0
    while left := len(rows) - start:
        count = min(_ROWS_PER_STATEMENT, 1 << left.bit_length() - 1)
        groups.append((count, list(itertools.chain.from_iterable(rows[start : start + count]))))
        start += count
    return groups


@functools.cache
def _put_statement(table: Table, count: int) -> str:
    row = f"({', '.join('?' * len(table.columns))})"
    return f"REPLACE INTO {table.name} VALUES {', '.join([row] * count)}"


@functools.cache
def _delete_statement(table: Table, width: int, count: int) -> str:
    return f"DELETE FROM {table.name} WHERE {_any_of(table.primary_key[:width], count)}"


def _any_of(columns: tuple[str, ...], count: int) -> str:
    return " OR ".join([" AND ".join(f"{name} = ?" for name in columns)] * count)


@functools.cache
def _select_by_id(table: Table, index: tuple[str, ...], count: int) -> str:
    return f"SELECT * FROM {table.name} WHERE {_any_of(index, count)}"


@functools.cache
def _select_due(table: Table) -> str:
    return (
        f"SELECT {', '.join(table.primary_key)} FROM {table.name} WHERE shard = ? AND forget_at <= ? LIMIT ?"
    )


@functools.cache
def _select_range(table: Table, index: tuple[str, ...], matched: int, has_start: bool) -> str:
    rest = index[matched:]
    start = f" AND ({', '.join(rest)}) > ({', '.join('?' * len(rest))})" if has_start else ""
    where = _any_of(index[:matched], 1) + start
    return f"SELECT * FROM {table.name} WHERE {where} ORDER BY {', '.join(index)} LIMIT ?"
