"""Which kind of server a URL is for. PostgreSQL's client is imported only if it is needed."""

from contextlib import AbstractAsyncContextManager

from keyedlock._remote.inspection.inspector import Inspector
from keyedlock.cli._errors import Misuse
from keyedlock.redis import RedisBackend
from keyedlock.redis._inspect import inspector as on_redis


def is_postgres(url: str) -> bool:
    return url.startswith(("postgresql://", "postgres://"))


def check_settings(url: str, prefix: str) -> None:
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
        raise Misuse(str(error)) from None
    return schema_sql(schema)
