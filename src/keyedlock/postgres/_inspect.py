"""The inspector of a schema."""

from contextlib import AbstractAsyncContextManager

from keyedlock._remote.inspect import stores
from keyedlock._remote.inspect.inspector import Inspector
from keyedlock.postgres._store import PostgresStore


def inspect(url: str, schema: str) -> AbstractAsyncContextManager[Inspector]:
    return stores.inspect(PostgresStore(url, schema))
