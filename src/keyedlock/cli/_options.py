"""The options that several commands share, and the server that they select.

PostgreSQL's client is imported only if it is needed.
"""

import json
from contextlib import AbstractAsyncContextManager
from typing import Annotated

import typer

from keyedlock._remote.inspect.inspector import Inspector
from keyedlock.cli._errors import UsageError
from keyedlock.cli._words import refuse_url
from keyedlock.redis import RedisBackend
from keyedlock.redis._inspect import inspector as on_redis

Url = Annotated[
    str,
    typer.Option(
        "--url",
        envvar="KEYEDLOCK_URL",
        metavar="URL",
        show_default=False,
        help="Redis, any node of a cluster, or PostgreSQL. The variable keeps a password out of ps.",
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
    try:
        _check_settings(url, "keyedlock")
    except ValueError:
        raise UsageError(
            "Cannot use that URL. It starts with redis://, rediss://, unix:// or postgresql://, has only its "
            "client's options in its query, and odd characters in a password are percent-encoded."
        ) from None
    try:
        _check_settings(url, prefix)
    except ValueError as error:
        # The message opens with the backend's class, and then names the option.
        raise UsageError(f"--{str(error).partition(': ')[2]}") from None


def check_redis_target(url: str, prefix: str) -> None:
    if is_postgres(url):
        raise UsageError("Commands are kept only on Redis, and that URL is PostgreSQL's.")
    check_target(url, prefix)


def print_json(report: object) -> None:
    print(json.dumps(report), flush=True)


def is_postgres(url: str) -> bool:
    return url.startswith(("postgresql://", "postgres://"))


def _check_settings(url: str, prefix: str) -> None:
    """Raise `ValueError` as the backend would. On PostgreSQL, `prefix` is the schema."""
    if not is_postgres(url):
        RedisBackend(url, prefix=prefix)
        return
    from keyedlock.postgres import PostgresBackend

    PostgresBackend(url, schema=prefix)


def inspect(url: str, prefix: str) -> AbstractAsyncContextManager[Inspector]:
    if not is_postgres(url):
        return on_redis.inspect(url, prefix)
    from keyedlock.postgres import _inspect as on_postgres

    return on_postgres.inspect(url, prefix)


def postgres_schema(schema: str) -> str:
    """Return the SQL that makes or updates the schema."""
    from keyedlock.postgres._schema import check_schema, schema_sql

    try:
        check_schema("--schema", schema)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return schema_sql(schema)
