"""Sentinel and Cluster, as their masters change."""

import asyncio
import contextlib

import pytest
import redis.asyncio

from keyedlock import KeyedLock
from keyedlock.redis import RedisBackend
from tests.support.calls import echo
from tests.support.redis_servers import RedisCluster, RedisSentinel
from tests.support.remote import hand_over, soon, until_replicated, until_waiting
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def lock_on(servers, prefix, **options):
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(servers, RedisSentinel):
            manager = redis.asyncio.Sentinel(servers.addresses)
            for each in manager.sentinels:
                stack.push_async_callback(each.aclose)
            client = manager.master_for(servers.service)
        else:
            client = redis.asyncio.RedisCluster.from_url(servers.url)
        stack.push_async_callback(client.aclose)
        backend = await stack.enter_async_context(RedisBackend(client, prefix=prefix, **options))
        yield KeyedLock(name="n", backend=backend)


@contextlib.asynccontextmanager
async def queue_on(servers, prefix, **options):
    """Yield a hold and the two locks, with five waiters of the second behind it. In the end, all must run."""
    async with (
        lock_on(servers, prefix, **options) as holder,
        lock_on(servers, prefix, **options) as lock,
    ):
        tokens = {}

        async def job(number):
            tokens[number] = lock.current_hold().fencing_token

        hold = await holder.acquire("k")
        jobs = [lock.submit("k", job, number) for number in range(5)]
        await until_waiting(holder, 5)
        yield hold, holder, lock
        await hold.release()
        await soon(asyncio.gather(*jobs), 30)
        assert list(tokens) == list(range(5))
        assert min(tokens.values()) > hold.fencing_token
        await hand_over(holder, lock)


def slot_in_use(cluster, prefix):
    (key,) = [key for node in cluster.masters for key in node.call("KEYS", f"{prefix}:*:state")]
    return cluster.slot_of(key)


async def test_a_hold_survives_the_death_of_a_master_that_had_replicated_it(sentinel, prefix):
    replica = sentinel.replica
    replica.suspend()  # So it misses the first brief wait for it, as on a busy machine.
    async with queue_on(sentinel, prefix, lease=60, unavailable_after=60) as (hold, holder, lock):
        replica.resume()
        await eventually(lambda: sentinel.master.call("PUBSUB", "CHANNELS", f"{prefix}:*"))
        await lock.status("k")
        await until_replicated(holder, sentinel.master, replica)
        await asyncio.to_thread(sentinel.failover)
        assert (await holder.status("k")).waiting == 5
        assert not hold.lost


async def test_waiters_follow_a_graceful_failover(sentinel, prefix):
    async with queue_on(sentinel, prefix, lease=3, unavailable_after=60):
        await asyncio.to_thread(sentinel.failover, graceful=True)


async def test_a_holder_learns_that_a_failover_lost_its_hold(sentinel, prefix):
    sentinel.master.cut_replication()
    async with queue_on(sentinel, prefix, lease=5, unavailable_after=60) as (hold, holder, _):
        await asyncio.to_thread(sentinel.failover)
        await holder.status("k")
        assert hold.lost


async def test_waiters_leave_a_master_that_went_silent(sentinel, prefix):
    async with queue_on(sentinel, prefix, lease=3, unavailable_after=60):
        sentinel.master.suspend()
        await eventually(lambda: sentinel.master is sentinel.nodes[1], interval=0.1)


@pytest.mark.parametrize("fault", ["kill", "suspend"])
async def test_one_sentinel_that_is_down_is_no_outage(prefix, fault):
    with RedisSentinel(sentinels=2) as sentinel:
        getattr(sentinel.sentinels[0], fault)()
        async with lock_on(sentinel, prefix, lease=3, unavailable_after=5) as lock:
            assert await lock.run("k", echo, "ran") == "ran"


@pytest.mark.parametrize("fault", ["kill", "suspend"])
@pytest.mark.slow
async def test_waiters_follow_a_cluster_failover(prefix, fault):
    with RedisCluster(replicas=True) as cluster:
        async with queue_on(cluster, prefix, lease=3, unavailable_after=60):
            master = cluster.owner(slot_in_use(cluster, prefix))
            heir = cluster.replica_of(master)
            getattr(master, fault)()
            await eventually(lambda: heir.call("ROLE")[0] == "master", interval=0.1)


async def test_holds_and_places_move_with_their_slot(redis_cluster, prefix):
    async with queue_on(redis_cluster, prefix) as (hold, holder, _):
        await asyncio.to_thread(redis_cluster.move_slot, slot_in_use(redis_cluster, prefix))
        assert (await holder.status("k")).waiting == 5
        assert not hold.lost


@pytest.mark.parametrize("moved", [0, 2, 5])
async def test_a_request_waits_for_a_slot_that_is_half_moved(redis_cluster, prefix, moved):
    async with queue_on(redis_cluster, prefix) as (hold, holder, _):
        with redis_cluster.moving_slot(slot_in_use(redis_cluster, prefix)) as move_keys:
            move_keys(moved)
            status = asyncio.ensure_future(holder.status("k"))
            await asyncio.sleep(0.3)
        assert (await soon(status)).waiting == 5
        assert not hold.lost


async def test_a_subscription_that_fails_sends_no_lease_to_another_node(redis_cluster, prefix):
    """Connecting to that one could take a slow loop longer than the lease."""

    def count(code):
        errors = [node.call("INFO", "errorstats") for node in redis_cluster.nodes]
        return sum(each.get(f"errorstat_{code}", {}).get("count", 0) for each in errors)

    def subscribers():
        return [node for node in redis_cluster.nodes if node.call("PUBSUB", "CHANNELS", f"{prefix}:*")]

    async with RedisBackend(redis_cluster.url, prefix=prefix) as backend:
        lock = KeyedLock(name="n", backend=backend)
        holds = await asyncio.gather(*map(lock.acquire, range(100)))
        waiter = lock.submit(0, asyncio.sleep, 0)
        await eventually(subscribers)
        redirections = count("MOVED")
        for _ in redis_cluster.nodes:
            subscribers()[0].call("CLIENT", "KILL", "TYPE", "pubsub")
            await eventually(subscribers)
        await asyncio.gather(*(hold.release() for hold in holds), waiter)
        assert count("MOVED") == redirections
