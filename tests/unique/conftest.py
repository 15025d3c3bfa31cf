import pytest
from redis.asyncio import RedisCluster

from keyedlock import MemoryBackend, UniqueJobs
from keyedlock.redis import RedisBackend


@pytest.fixture(params=["memory", "redis", "cluster"])
async def backend(request, prefix):
    if request.param == "memory":
        yield MemoryBackend()
    elif request.param == "redis":
        async with RedisBackend(request.getfixturevalue("redis_url"), prefix=prefix) as backend:
            yield backend
    else:
        url = request.getfixturevalue("redis_cluster").url
        async with (
            RedisCluster.from_url(url, decode_responses=True) as client,
            RedisBackend(client, prefix=prefix) as backend,
        ):
            yield backend


@pytest.fixture
def events():
    return []


@pytest.fixture
def unique(backend, events):
    return UniqueJobs(name="reports", backend=backend, on_event=events.append)
