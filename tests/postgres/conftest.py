import contextlib

import pytest

from keyedlock import KeyedLock
from keyedlock.postgres import PostgresBackend
from tests.support.postgres_servers import PostgresServer
from tests.support.proxy import Proxy


@pytest.fixture(scope="session")
def postgres():
    """The shared server. Keep to your `schema` on it."""
    with PostgresServer() as server:
        yield server


@pytest.fixture
def own_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def schema(prefix):
    return prefix.replace("-", "_")


@pytest.fixture
def role_url(postgres, schema):
    """The URL of a role, named as the schema is, that has no rights."""
    postgres.sql(f"CREATE ROLE {schema} LOGIN")
    return postgres.url.replace("//postgres@", f"//{schema}@")


@pytest.fixture
def proxy(postgres):
    """A `Proxy` in front of the shared server."""
    with Proxy(postgres.port) as proxy:
        yield proxy


@pytest.fixture
def proxied_url(proxy):
    return f"postgresql://postgres@127.0.0.1:{proxy.port}/postgres?sslmode=disable&gssencmode=disable"


@pytest.fixture
def servers_first(request):
    """Start the test's servers before its backends, so that they are still there when those close."""
    for name in {"proxy", "own_postgres", "bouncer", "pair"}.intersection(request.fixturenames):
        request.getfixturevalue(name)


@pytest.fixture
async def connect(servers_first, postgres, schema):
    """`connect(url, **options)` gives a backend on the test's schema. To the server, each is a process."""
    async with contextlib.AsyncExitStack() as stack:

        def connect(url=postgres.url, **options):
            backend = PostgresBackend(url, **{"schema": schema} | options)
            stack.push_async_callback(backend.aclose)
            return backend

        yield connect


@pytest.fixture
def new_lock(connect):
    """`new_lock(url, **options)` gives the lock named "n", on a backend of its own."""
    return lambda *url, on_event=None, **options: KeyedLock(
        name="n", backend=connect(*url, **options), on_event=on_event
    )
