"""A server that forgets, refuses or fills up."""

import asyncio

import pytest

from keyedlock import (
    BackendError,
    BackendUnavailable,
    Bucket,
    HoldLost,
    KeyedLock,
    Limiter,
    Semaphore,
    Window,
)
from keyedlock.backend import Limits, Terms
from keyedlock.redis._queues.codec import BATCH_SCRIPT
from tests.support.calls import echo
from tests.support.redis_servers import HOST, RedisServer
from tests.support.remote import LEASE, NO_RENEWAL, hand_over, kinds, soon, until_free, until_waiting
from tests.support.waiting import eventually


def evict(part):
    return lambda server: server.call("DEL", *server.call("KEYS", f"*:{part}"))


AMNESIAS = {
    "restart": RedisServer.restart,
    "flush": lambda server: server.call("FLUSHALL"),
    **{f"{part} evicted": evict(part) for part in ("state", "order", "leases")},
}


@pytest.mark.parametrize("forget", AMNESIAS.values(), ids=AMNESIAS)
async def test_when_redis_forgets_holders_learn_of_it_and_waiters_go_on(new_lock, own_redis, forget):
    holder, lock = (new_lock(own_redis.url, lease=3) for _ in range(2))
    tokens = {}

    async def job(number):
        tokens[number] = lock.current_hold().fencing_token

    hold = await holder.acquire("k")
    jobs = [lock.submit("k", job, number) for number in range(5)]
    await until_waiting(holder, 5)
    await asyncio.to_thread(forget, own_redis)
    await soon(asyncio.gather(*jobs))
    await eventually(lambda: hold.lost)
    assert list(tokens) == list(range(5))
    assert min(tokens.values()) > hold.fencing_token
    await hand_over(holder, lock)


async def test_a_release_that_redis_has_forgotten_reports_the_loss(new_lock, own_redis):
    events = []
    lock = new_lock(own_redis.url, lease=NO_RENEWAL, on_event=events.append)
    async with lock("k"):
        own_redis.call("FLUSHALL")
    await eventually(lambda: "lost" in kinds(events))


@pytest.mark.parametrize(
    "upset", [RedisServer.restart, lambda server: server.call("SCRIPT", "FLUSH")], ids=["restart", "scripts"]
)
async def test_holds_survive_whatever_keeps_the_data(new_lock, upset):
    with RedisServer(appendonly=True) as server:
        lock = new_lock(server.url)
        holds = [await lock.acquire(key) for key in range(20)]
        jobs = [lock.submit(key, echo, key) for key in range(20)]
        await asyncio.gather(*map(lock.status, range(20)))
        await asyncio.to_thread(upset, server)
        await asyncio.gather(*(hold.release() for hold in holds))
        assert await soon(asyncio.gather(*jobs)) == list(range(20))
        assert not any(hold.lost for hold in holds)
        await lock.wait_all()


async def test_a_forgotten_script_is_sent_once_for_all_shards(new_lock, own_redis):
    lock = new_lock(own_redis.url, lease=NO_RENEWAL)
    holds = await asyncio.gather(*map(lock.acquire, range(100)))
    own_redis.call("SCRIPT", "FLUSH")
    own_redis.call("CONFIG", "RESETSTAT")
    await asyncio.gather(*(hold.release() for hold in holds))
    await lock.wait_all()
    assert own_redis.call("INFO", "stats")["total_net_input_bytes"] // len(BATCH_SCRIPT.body) == 1


async def test_a_full_server_that_forgot_its_scripts_answers_every_shard(new_lock, own_redis):
    """It refuses the usual form without keeping it, so no shard can count on another's copy."""
    lock = new_lock(own_redis.url, lease=NO_RENEWAL)
    holds = await asyncio.gather(*map(lock.acquire, range(100)))
    own_redis.call("SCRIPT", "FLUSH")
    own_redis.call("CONFIG", "SET", "maxmemory", 1)
    statuses = await asyncio.gather(*map(lock.status, range(100)))
    assert [len(status.holders) for status in statuses] == [1] * 100
    await asyncio.gather(*(hold.release() for hold in holds))


async def test_a_server_that_stood_still_past_the_lease_is_used_again(new_lock, own_redis):
    lock = new_lock(own_redis.url, lease=LEASE, unavailable_after=60)
    hold = await lock.acquire("k")
    waiter = lock.submit("k", echo)
    own_redis.suspend()
    await eventually(lambda: hold.lost)
    assert not waiter.done()
    own_redis.resume()
    await soon(waiter)
    await until_free(lock)


async def test_an_error_reaches_every_queued_request(new_lock, own_redis):
    lock = new_lock(own_redis.url)
    hold = await lock.acquire("k")
    jobs = [lock.submit("k", echo) for _ in range(100)]
    await until_waiting(lock, 100)
    own_redis.call("ACL", "SETUSER", "default", "-evalsha")
    with pytest.raises(BackendError):
        await lock.status("k")
    outcomes = await soon(asyncio.gather(*jobs, return_exceptions=True))
    assert {type(outcome) for outcome in outcomes} == {BackendError}
    own_redis.call("ACL", "SETUSER", "default", "+evalsha")
    await hold.release()
    await until_free(new_lock(own_redis.url))


async def test_a_server_that_lacks_replicas_is_waited_for(new_lock, own_redis):
    own_redis.call("CONFIG", "SET", "min-replicas-to-write", 1)
    job = new_lock(own_redis.url).submit("k", echo)
    await eventually(lambda: "errorstat_NOREPLICAS" in own_redis.call("INFO", "errorstats"))
    own_redis.call("CONFIG", "SET", "min-replicas-to-write", 0)
    await soon(job)


async def test_holds_are_renewed_and_released_when_memory_is_full(new_lock, own_redis):
    holder, lock = (new_lock(own_redis.url, lease=2 * LEASE) for _ in range(2))
    async with holder("k") as hold:
        waiter = lock.submit("k", echo)
        own_redis.call("CONFIG", "SET", "maxmemory", 1)
        await asyncio.sleep(2.2 * LEASE)
        assert not waiter.done()
    await soon(waiter)
    assert not hold.lost


async def test_a_replica_admits_nobody_until_it_is_promoted(new_lock, own_redis):
    with RedisServer(replicaof=f"{HOST} {own_redis.port}") as replica:
        await asyncio.to_thread(own_redis.wait_for_replica, replica)
        lock = new_lock(replica.url, unavailable_after=1)
        with pytest.raises(BackendUnavailable, match=r"(?i)read.?only"):
            await lock.acquire("k")
        replica.call("REPLICAOF", "NO", "ONE")
        await lock.run("k", echo)


@pytest.mark.parametrize("part", ["state", "order", "leases", "idle", "kept"])
async def test_a_foreign_value_under_our_prefix_is_refused_and_left_alone(
    new_lock, redis_server, prefix, part
):
    foreign = {f"{prefix}:v1:{{{shard}}}:{part}" for shard in range(16)}
    redis_server.call("MSET", *(item for key in foreign for item in (key, "theirs")))
    with pytest.raises(BackendError, match="WRONGTYPE"):
        await new_lock().acquire("k")
    assert {*redis_server.call("KEYS", f"{prefix}:*")} == foreign


async def test_the_longest_duration_breaks_nothing(connect):
    backend, forever = connect(), 100 * 365 * 86_400
    lock = KeyedLock(name="n", backend=backend, max_hold=forever)
    await hand_over(lock, KeyedLock(name="n", backend=connect(), max_hold=forever))
    limiter = Limiter(Window(1, per=forever), name="rate", backend=backend)
    await limiter.run("k", echo)
    await limiter.pause("paused", forever)
    for key in ("k", "paused"):
        with pytest.raises(TimeoutError):
            await limiter.acquire(key, timeout=0.05)
        await until_free(limiter, key)


async def test_a_late_refund_does_not_give_a_bucket_a_second_burst(connect):
    limiter = Limiter(Bucket(1000, per=20, burst=1000), name="n", backend=connect())
    first = await limiter.acquire("k", cost=100)
    await asyncio.sleep(1)  # Half of that cost comes back by itself.
    second = await limiter.acquire("k", cost=900)
    await first.settle(0)
    # Had the first been free, the bucket would have been full for the second: 100 are left, not 150.
    third = await limiter.acquire("k", cost=150)
    assert (third.fencing_token - second.fencing_token) / 1e6 > 0.99


async def test_a_ticket_that_raises_does_not_keep_others_from_being_told(connect, own_redis, caplog):
    class Broken:
        key, terms, started, receipt = "k", Terms(Limits(2, {}, None)), True, None

        def grant(self, fencing_token, expired=None):
            pass

        def lose(self, reason):
            raise RuntimeError("broken")

    backend = connect(own_redis.url, lease=LEASE)
    backend.keyspace("n", print).enter(Broken())

    async def lose_everything():
        own_redis.call("FLUSHALL")
        await asyncio.Event().wait()

    with pytest.raises(HoldLost):
        await soon(Semaphore(2, name="n", backend=backend).run("k", lose_everything), 5)
    assert "RuntimeError: broken" in caplog.text
