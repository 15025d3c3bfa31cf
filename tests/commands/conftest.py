import asyncio
import contextlib

import pytest
import redis.asyncio

from keyedlock import MemoryBackend
from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend


@pytest.fixture
def servers_first(request):
    """Start the test's servers before its backends, so that they are still there when those close."""
    for name in {"proxy", "own_redis"}.intersection(request.fixturenames):
        request.getfixturevalue(name)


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


@pytest.fixture(params=["memory", "redis", "resp2-decoded", "cluster"])
def replica(request, stack, on_redis, redis_url):
    """`replica(**options)` gives another replica's view of one queue, on each kind of backend."""
    shared = MemoryBackend()
    cluster_url = request.getfixturevalue("redis_cluster").url if request.param == "cluster" else None

    def replica(name="q", **options):
        if request.param == "memory":
            return CommandQueue(name=name, backend=shared, **options)
        if request.param == "redis":
            return on_redis(name=name, **options)
        if request.param == "cluster":
            client = redis.asyncio.RedisCluster.from_url(cluster_url, protocol=3, decode_responses=True)
        else:
            client = redis.asyncio.Redis.from_url(redis_url, protocol=2, decode_responses=True)
        stack.push_async_callback(client.aclose)
        return on_redis(client, name=name, **options)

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
