"""What the backend leaves in Redis, and what it costs while nothing happens."""

import asyncio

import pytest

from keyedlock import Bucket, KeyedLock, Limiter, Reservoir, Window
from tests.redis.helpers import until_subscribed
from tests.support import programs
from tests.support.calls import echo
from tests.support.remote import LEASE, NO_RENEWAL, SLACK, until_waiting
from tests.support.waiting import eventually


def stored(server, prefix):
    """Return what is stored apart from the shards' counters, having checked that all of it will expire."""
    found = {}
    with server.client(decode_responses=True) as client:
        for key in client.keys(f"{prefix}:*"):
            if key.endswith(":kept"):
                assert client.hkeys(key) == ["token"]
            else:
                assert client.pttl(key) != -1, key
                found[key] = client.hkeys(key) if key.endswith(":state") else client.zrange(key, 0, -1)
    return found


async def use_everything(backend, keys):
    rates = Window(3, per=0.1), Bucket(100, per=1, burst=2), Reservoir(5, every=0.1)
    limiter = Limiter(*rates, concurrency=2, name="used", backend=backend, max_hold=60)
    for key in keys:
        await limiter.pause(key, 0.02)
    await asyncio.gather(*(limiter.run(key, echo, job_id=job) for key in keys for job in range(7)))
    for key in keys:
        await limiter.pause(key, 0.3)


async def test_idle_keys_leave_only_the_counters(connect, redis_server, prefix):
    await use_everything(connect(lease=2 * LEASE), range(20))
    assert stored(redis_server, prefix)
    await eventually(lambda: not stored(redis_server, prefix), 4 * LEASE + SLACK, interval=0.1)


async def test_a_first_fill_keeps_one_meter_whatever_its_periods(connect, redis_server, prefix):
    plan = {}
    limiter = Limiter(plan.get, name="n", backend=connect())

    def kept():
        with redis_server.client(decode_responses=True) as client:
            return {field for key in client.keys(f"{prefix}:*:kept") for field in client.hkeys(key)}

    for every in range(100, 110):
        plan["k"] = Reservoir(5, refill=1, every=every)
        await limiter.try_acquire("k")
    assert kept() == {"token", "f('n','k')", "rr109.0 ('n','k')"}
    plan["k"] = Reservoir(5, every=109)
    await limiter.add("k", 1)
    assert kept() == {"token"}


async def test_a_dead_process_leaves_only_the_counters_with_nobody_to_sweep(spawn, redis_server, prefix):
    child = spawn(programs.occupy, redis_server.url, prefix, LEASE, slots=3, requests=300)
    await child.receive()
    child.kill()
    assert stored(redis_server, prefix)
    await eventually(lambda: not stored(redis_server, prefix), 2 * LEASE + SLACK, interval=0.1)


async def test_a_shard_that_stays_in_use_keeps_nothing_of_the_rest(spawn, connect, redis_server, prefix):
    # `stored` blocks the loop, on a busy machine for long enough to lose a short lease.
    keeper = KeyedLock(name="keeper", backend=connect(lease=NO_RENEWAL))
    await asyncio.gather(*map(keeper.acquire, range(100)))
    before = stored(redis_server, prefix)
    assert sum(key.endswith(":state") for key in before) == 16
    child = spawn(programs.occupy, redis_server.url, prefix, LEASE, slots=3, requests=300)
    await use_everything(connect(lease=2 * LEASE), range(20))
    await child.receive()
    child.kill()

    def contents(found):
        return {key: sorted(members) for key, members in found.items()}

    async def is_swept():
        await asyncio.gather(*map(keeper.status, range(100)))  # Each batch sweeps its shard.
        return contents(stored(redis_server, prefix)) == contents(before)

    await eventually(is_swept, interval=0.2)


@pytest.mark.parametrize("rate", [Window(1, per=60), Bucket(1, per=60), Reservoir(1, every=60), None])
async def test_a_rate_or_a_pause_outlives_the_lease_of_whoever_used_it(connect, redis_server, prefix, rate):
    limiter = Limiter(*filter(None, [rate]), name="n", backend=connect(lease=2 * LEASE))
    await (limiter.run("k", echo) if rate else limiter.pause("k", 60))
    assert all(50 < redis_server.call("TTL", key) < 70 for key in stored(redis_server, prefix))
    assert await Limiter(*filter(None, [rate]), name="n", backend=connect()).try_acquire("k") is None


@pytest.mark.parametrize("keys", [1, 1000])
async def test_a_thousand_idle_waiters_take_two_connections_and_only_renew(new_lock, own_redis, prefix, keys):
    # The holder never renews meanwhile, so that every command is the waiters'.
    holder, lease = new_lock(own_redis.url, lease=600), 6
    lock = new_lock(f"{own_redis.url}?client_name=waiters", lease=lease)
    await asyncio.gather(*map(holder.acquire, range(keys)))
    jobs = [lock.submit(number % keys, echo) for number in range(1000)]
    await until_waiting(lock, 1000 // keys, keys - 1)
    await until_subscribed(own_redis, prefix)
    own_redis.call("CONFIG", "RESETSTAT")
    began = asyncio.get_running_loop().time()
    await asyncio.sleep(lease / 3 + 0.5)
    calls = own_redis.call("INFO", "commandstats")
    renewals = (asyncio.get_running_loop().time() - began) // (lease / 3) + 1
    # Each third of a lease, one command for each shard in use and for the subscription; and a catching up.
    sent = sum(
        calls.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in ("evalsha", "eval", "subscribe")
    )
    assert 0 < sent <= (renewals + 1) * (min(keys, 16) + 1)
    assert sum(client["name"] == "waiters" for client in own_redis.call("CLIENT LIST")) == 2
    for job in jobs:
        job.cancel()


async def test_a_refusal_reads_no_holders(new_lock, own_redis):
    holder, lock = (new_lock(own_redis.url, lease=NO_RENEWAL) for _ in range(2))
    await lock.status("k")
    async with holder("k"):
        with own_redis.client(decode_responses=True) as client, client.monitor() as monitor:
            assert await lock.try_acquire("k") is None
            own_redis.call("ECHO", "done")
            commands = list(iter(lambda: monitor.next_command()["command"], "ECHO done"))
    assert any(":state" in command for command in commands)
    assert not [command for command in commands if ":order [h" in command]
