"""The backend contract on Redis: by URL on a single server, and through the user's client on a cluster."""

import pytest
from redis.asyncio import RedisCluster

from keyedlock.redis import RedisBackend
from keyedlock.testing import BackendContract


class TestSingleServer(BackendContract):
    @pytest.fixture
    async def backend(self, redis_url, prefix):
        async with RedisBackend(redis_url, prefix=prefix) as backend:
            yield backend


class TestCluster(BackendContract):
    @pytest.fixture
    async def backend(self, redis_cluster, prefix):
        async with (
            RedisCluster.from_url(redis_cluster.url) as client,
            RedisBackend(client, prefix=prefix) as backend,
        ):
            yield backend
