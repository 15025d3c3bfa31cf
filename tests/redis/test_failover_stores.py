"""Claims and commands follow a failover by themselves, with no lock traffic to lead the way."""

import asyncio
import contextlib

import pytest
from redis.asyncio import RedisCluster as ClusterClient
from redis.asyncio import Sentinel

from keyedlock import UniqueJobs
from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend
from tests.support.redis_servers import RedisCluster, RedisSentinel
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def through_sentinel(sentinel, prefix):
    manager = Sentinel(sentinel.addresses, sentinel_kwargs={"protocol": 2})
    async with (
        manager.master_for(sentinel.service) as client,
        RedisBackend(client, prefix=prefix, lease=3, unavailable_after=8) as backend,
    ):
        yield backend
    for each in manager.sentinels:
        await each.aclose()


async def use_both(backend, job_id):
    queue = CommandQueue(name="q", backend=backend)
    await UniqueJobs(name="u", backend=backend).claim(job_id, job_id)
    assert await queue.state(await queue.enqueue("render", id=job_id)) == "queued"


async def test_they_get_past_a_silent_sentinel(prefix):
    with RedisSentinel(sentinels=2) as sentinel:
        sentinel.sentinels[0].suspend()
        async with through_sentinel(sentinel, prefix) as backend:
            await use_both(backend, "a")


@pytest.mark.parametrize("fault", ["silent", "replaced"])
async def test_they_leave_the_old_master(sentinel, prefix, fault):
    async with through_sentinel(sentinel, prefix) as backend:
        await use_both(backend, "before")
        if fault == "silent":
            sentinel.master.suspend()
        else:
            sentinel.sentinels[0].call("SENTINEL", "FAILOVER", sentinel.service)
        await eventually(lambda: sentinel.master is sentinel.nodes[1], interval=0.1)
        await asyncio.sleep(1)  # How long the master's address is trusted.
        await use_both(backend, "after")
        assert any("after" in key for key in sentinel.nodes[1].call("KEYS", "*"))


@pytest.mark.slow
async def test_commands_leave_a_silent_cluster_master(prefix):
    with RedisCluster(replicas=True) as cluster:
        async with (
            ClusterClient.from_url(cluster.url) as client,
            RedisBackend(client, prefix=prefix, lease=3, unavailable_after=8) as backend,
        ):
            queue = CommandQueue(name="q", backend=backend)
            await queue.enqueue("render")
            [key] = [key for node in cluster.masters for key in node.call("KEYS", "*:pending")]
            master = cluster.owner(cluster.slot_of(key))
            heir = cluster.replica_of(master)
            master.suspend()
            await eventually(lambda: heir.call("ROLE")[0] == "master", interval=0.1)
            assert await queue.state(await queue.enqueue("render")) == "queued"
