"""The options that several commands share, and the server that they select.

PostgreSQL's client is imported only if it is needed.
"""

import json
import os
from contextlib import AbstractAsyncContextManager
from typing import Annotated

import typer

from keyedlock._remote.inspect import stores
from keyedlock._remote.inspect.inspector import Inspector
from keyedlock._urls import backend_from_url, kind_of
from keyedlock.cli._errors import Failure, UsageError
from keyedlock.cli._words import refuse_url
from keyedlock.redis import _inspect as on_redis
from keyedlock.sqlite._backend import SQLiteStore

Url = Annotated[
    str,
    typer.Option(
        "--url",
        envvar="KEYEDLOCK_URL",
        metavar="URL",
        show_default=False,
        help="Redis, any node of a cluster, PostgreSQL or SQLite. The variable keeps a password out of ps.",
    ),
]
Prefix = Annotated[
    str,
    typer.Option(
        "--prefix",
        "--schema",
        envvar="KEYEDLOCK_PREFIX",
        metavar="TEXT",
        help="The backend's prefix= or schema=.",
    ),
]
RedisPrefix = Annotated[
    str, typer.Option("--prefix", envvar="KEYEDLOCK_PREFIX", metavar="TEXT", help="The backend's prefix=.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON.")]
Limit = Annotated[int, typer.Option("--limit", min=1, metavar="N", help="The most entries in each list.")]


def check_target(url: str, prefix: str) -> None:
    if not url:
        raise UsageError("Give the server's URL with --url, or in the variable KEYEDLOCK_URL.")
    refuse_url("--prefix", prefix)
    if (kind := kind_of(url)) == "memory":
        raise UsageError("Cannot use that URL. Keys in memory can be seen only by their own process.")
    try:
        backend_from_url(url)
    except ValueError as error:
        reason = (
            "It starts with sqlite:///, redis://, rediss://, unix:// or postgresql://, has only its client's "
            "options in its query, and odd characters in a password are percent-encoded."
        )
        raise UsageError(f"Cannot use that URL. {reason if kind in (None, 'redis') else error}") from None
    try:
        if kind != "sqlite":  # A file has one set of keys.
            backend_from_url(url, **{"prefix" if kind == "redis" else "schema": prefix})
    except ValueError as error:
        # The message opens with the backend's class, and then names the option.
        raise UsageError(f"--{str(error).partition(': ')[2]}") from None


def check_redis_target(url: str, prefix: str) -> None:
    if other := {"postgres": "PostgreSQL", "sqlite": "SQLite"}.get(kind_of(url) or ""):
        raise UsageError(f"Commands are kept only on Redis, and that URL is {other}'s.")
    check_target(url, prefix)


def print_json(report: object) -> None:
    print(json.dumps(report), flush=True)


def place_of(url: str, prefix: str) -> str:
    return f"in {SQLiteStore(url)}" if kind_of(url) == "sqlite" else f"under the prefix {prefix}"


def inspect(url: str, prefix: str) -> AbstractAsyncContextManager[Inspector]:
    if kind_of(url) == "redis":
        return on_redis.inspect(url, prefix)
    if kind_of(url) == "sqlite":
        if not os.path.exists((store := SQLiteStore(url)).path):  # Or a mistyped `release` would make it.
            raise Failure(f"Cannot use {store}: there is no such file.")
        return stores.inspect(store)
    from keyedlock.postgres._store import PostgresStore

    return stores.inspect(PostgresStore(url, prefix))


def postgres_schema(schema: str) -> str:
    """Return the SQL that makes or updates the schema."""
    from keyedlock.postgres._schema import check_schema, schema_sql

    try:
        check_schema("--schema", schema)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return schema_sql(schema)
