"""A pytest plugin that runs a test on every backend: in memory, on Redis, on PostgreSQL and on SQLite.

A test does so by asking for `store`, or for a fixture here that is built on it. `on_servers` leaves memory
out. A folder chooses other kinds by overriding `store_kind`. The cases on PostgreSQL and on SQLite are marked
`postgres` and `sqlite`, which is what noxfile.py selects by. No network leads to SQLite, so a test
that needs `proxy` has no case on it.
"""

import contextlib
import functools
import sqlite3

import pytest
from redis.asyncio import Redis, RedisCluster

from keyedlock import KeyedLock, MemoryBackend, blocking
from keyedlock.redis import RedisBackend
from keyedlock.sqlite import SQLiteBackend
from tests.support.postgres_conditions import as_in_use
from tests.support.programs import schema_of
from tests.support.proxy import Proxy
from tests.support.redis_servers import HOST

SERVERS = ["redis", "postgres", "sqlite"]
EVERY_KIND = ["memory", *SERVERS]
# Further kinds, which reach Redis through a client of the user's: the server's fixture, and the client.
CLIENTS = {
    "resp2-decoded": ("redis_server", functools.partial(Redis.from_url, protocol=2)),
    "cluster": ("redis_cluster", RedisCluster.from_url),
    "resp3-cluster": ("redis_cluster", functools.partial(RedisCluster.from_url, protocol=3)),
}

on_servers = pytest.mark.parametrize("store_kind", SERVERS)
on_redis = pytest.mark.parametrize("store_kind", ["redis"])


class Store:
    """Where one test's keys are kept. Every backend that it makes sees the same ones."""

    def backend(self, *target, **options):
        """Return a backend for the caller to close. To a server, each is a process of its own."""
        raise NotImplementedError

    def connect(self, stack, *target, **options):
        """Return a backend that closes with `stack`."""
        backend = self.backend(*target, **options)
        stack.push_async_callback(backend.aclose)
        return backend


class MemoryStore(Store):
    """There is one process, and neither a lease nor an outage, so options mean nothing here."""

    def __init__(self):
        self._backend = MemoryBackend()

    def backend(self, **options):
        return self._backend

    def connect(self, stack, **options):
        return self._backend


class RedisStore(Store):
    def __init__(self, server, prefix):
        self.server = server
        self._prefix = prefix

    def backend(self, target=None, **options):
        return RedisBackend(self.server.url if target is None else target, prefix=self._prefix, **options)

    def url_at(self, port):
        return f"redis://{HOST}:{port}/0"


class RedisStoreByClient(RedisStore):
    def __init__(self, server, prefix, make_client):
        super().__init__(server, prefix)
        self._make_client = make_client

    def connect(self, stack, **options):
        client = self._make_client(self.server.url, decode_responses=True)
        stack.push_async_callback(client.aclose)
        return super().connect(stack, client, **options)


class PostgresStore(Store):
    def __init__(self, server, schema):
        self.server = server
        self._schema = schema

    def backend(self, url=None, **options):
        from keyedlock.postgres import PostgresBackend  # Not every session can import psycopg.

        return PostgresBackend(self.server.url if url is None else url, **{"schema": self._schema} | options)

    def url_at(self, port):
        return f"postgresql://postgres@{HOST}:{port}/postgres?sslmode=disable&gssencmode=disable"


class SQLiteStore(Store):
    """It stands for its own server, too."""

    def __init__(self, path):
        self.path = path
        self.url = f"sqlite:///{path}"
        self.server = self

    def backend(self, url=None, **options):
        return SQLiteBackend(url or self.path, **options)

    def sql(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.path, timeout=20, isolation_level=None)) as database:
            return database.execute(statement, values).fetchall()


def _kind_of(item):
    return item.callspec.params.get("store_kind") if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if _kind_of(item) != "sqlite" or "proxy" not in item.fixturenames]
    for item in items:
        for kind in "postgres", "sqlite":
            if _kind_of(item) == kind or item.path.is_relative_to(config.rootpath / "tests" / kind):
                item.add_marker(kind)


@pytest.fixture(scope="session")
def postgres():
    """The shared `PostgresServer`. Keep to your `schema` on it."""
    from tests.support.postgres_servers import PostgresServer  # Not every session can import psycopg.

    with PostgresServer() as server, as_in_use(server):
        yield server


@pytest.fixture
def schema(prefix):
    return schema_of(prefix)


@pytest.fixture(params=EVERY_KIND)
def store_kind(request):
    return request.param


@pytest.fixture
def store(request, store_kind, prefix, schema, tmp_path_factory):
    """The test's `Store`. Only the server that it needs is started."""
    if store_kind == "memory":
        return MemoryStore()
    if store_kind == "redis":
        return RedisStore(request.getfixturevalue("redis_server"), prefix)
    if store_kind == "postgres":
        return PostgresStore(request.getfixturevalue("postgres"), schema)
    if store_kind == "sqlite":
        return SQLiteStore(tmp_path_factory.mktemp("sqlite") / "locks.db")
    server, make_client = CLIENTS[store_kind]
    return RedisStoreByClient(request.getfixturevalue(server), prefix, make_client)


@pytest.fixture
def url(store):
    """The URL of the store's server. A child process gives it, with `prefix`, to `programs.backend_at`."""
    return store.server.url


@pytest.fixture
def proxy(request):
    """A `Proxy` in front of the store's server, or of the shared Redis for a test that has no store.

    A backend on `proxy.url` has the outages that the test causes, and the store's other backends do not.
    """
    if "store" in request.fixturenames:
        store = request.getfixturevalue("store")
    else:
        store = RedisStore(request.getfixturevalue("redis_server"), prefix=None)
    with Proxy(store.server.port) as proxy:
        proxy.url = store.url_at(proxy.port)
        yield proxy


@pytest.fixture
def servers_first(request):
    """Start the test's servers before its backends, so that they are still there when those close."""
    for name in {"proxy", "own_redis", "own_postgres", "bouncer", "pair"}.intersection(request.fixturenames):
        request.getfixturevalue(name)


@pytest.fixture
async def connect(store, servers_first):
    """`connect(url, **options)` gives another process's backend, which closes when the test ends."""
    async with contextlib.AsyncExitStack() as stack:
        yield functools.partial(store.connect, stack)


@pytest.fixture
def backend(connect):
    return connect()


@pytest.fixture
def new_lock(connect):
    """`new_lock(url, **options)` gives the lock named "n", on a backend of its own."""
    return lambda *url, on_event=None, **options: KeyedLock(
        name="n", backend=connect(*url, **options), on_event=on_event
    )


@pytest.fixture
def blocking_backend(store):
    """`connect` for sync code. A backend that is left in an outage would go on dialling in later tests."""
    with contextlib.ExitStack() as stack:

        def make(*target, **options):
            backend = store.backend(*target, **options)
            stack.callback(blocking.close, backend)
            return backend

        yield make


@pytest.fixture
def where(store_kind, blocking_backend):
    """The options that put a blocking primitive on the store. In memory, it has a private backend."""
    if store_kind == "memory":
        return {"name": "users"}
    return {"name": "users", "backend": blocking_backend()}
