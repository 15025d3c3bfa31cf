import asyncio
import contextlib

import pytest

from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend


@pytest.fixture
async def stack(servers_first):
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def on_redis(stack, redis_url, prefix):
    """`on_redis(target, **options)` gives the queue "q" on a backend of its own, as a replica has it."""

    def on_redis(target=redis_url, *, name="q", lease=600, unavailable_after=10, **options):
        # With a lease this long, whatever is not pushed does not arrive before the test gives up.
        backend = RedisBackend(target, prefix=prefix, lease=lease, unavailable_after=unavailable_after)
        stack.push_async_callback(backend.aclose)
        return CommandQueue(name=name, backend=backend, **options)

    return on_redis


@pytest.fixture(params=["memory", "redis", "resp2-decoded", "resp3-cluster"])
def store_kind(request):
    """PostgreSQL has no command queue."""
    return request.param


@pytest.fixture
def replica(store, stack):
    """`replica(**options)` gives another replica's view of one queue, on each kind of backend."""

    def replica(name="q", **options):
        return CommandQueue(name=name, backend=store.connect(stack, lease=600), **options)

    return replica


@pytest.fixture
async def serve(stack):
    """`serve(queue, **options)` gives a task that serves until the test ends."""
    serving = []

    def serve(queue, **options):
        serving.append((queue, asyncio.create_task(queue.serve(**options))))
        return serving[-1][1]

    yield serve
    for queue, task in serving:
        with contextlib.suppress(TimeoutError):
            await queue.aclose(timeout=0)
        if not task.done():
            await task
