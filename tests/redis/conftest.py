import contextlib

import pytest

from keyedlock import KeyedLock
from keyedlock.redis import RedisBackend


@pytest.fixture
def servers_first(request):
    """Start the test's servers before its backends, so that they are still there when those close."""
    for name in {"proxy", "own_redis"}.intersection(request.fixturenames):
        request.getfixturevalue(name)


@pytest.fixture
async def connect(servers_first, redis_url, prefix):
    """`connect(target, **options)` gives a backend with the test's prefix. To Redis, each is a process."""
    async with contextlib.AsyncExitStack() as stack:

        def connect(target=redis_url, **options):
            backend = RedisBackend(target, prefix=prefix, **options)
            stack.push_async_callback(backend.aclose)
            return backend

        yield connect


@pytest.fixture
def new_lock(connect):
    """`new_lock(target, **options)` gives the lock named "n", on a backend of its own."""
    return lambda *target, on_event=None, **options: KeyedLock(
        name="n", backend=connect(*target, **options), on_event=on_event
    )
