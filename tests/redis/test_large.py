"""More work than one script call may do. Running out of budget is never passed off as an answer."""

import asyncio
from functools import partial

import pytest

from keyedlock import AcquireTimeout, KeyedLock, Limiter, Semaphore, Window
from keyedlock.redis import RedisBackend
from tests.support import children
from tests.support.waiting import eventually

MANY = 2000


async def fill_and_wait(url, prefix, slots):
    semaphore = Semaphore(slots, name="n", backend=RedisBackend(url, prefix=prefix, lease=3))
    for _ in range(MANY):
        semaphore.submit("k", asyncio.Event().wait)
    await semaphore.status("k")
    children.send("queued")
    await children.receive()


@pytest.mark.parametrize("slots", [1, MANY], ids=["waiters", "holders"])
@pytest.mark.parametrize("question", ["try_acquire", "status"])
@pytest.mark.slow
async def test_a_dead_crowd_is_gone_for_the_first_to_ask(spawn, connect, redis_url, prefix, slots, question):
    # This long lease keeps the shard from expiring, and sends nothing that would sweep it.
    semaphore = Semaphore(slots, name="n", backend=connect(lease=600))
    await (await semaphore.acquire("k")).release()
    child = spawn(fill_and_wait, redis_url, prefix, slots)
    await child.receive()
    child.kill()
    await asyncio.sleep(3.1)
    if question == "status":
        status = await semaphore.status("k")
        assert (len(status.holders), status.waiting) == (0, 0)
    else:
        await (await semaphore.try_acquire("k", weight=slots)).release()


async def leave_expired_log(limiter, entries, redis_server, prefix):
    """Give the key "k" two admissions that count, and `entries - 1` that have expired."""
    await (await limiter.acquire("k")).release()
    # Making the log a request at a time could take longer than the window.
    await (await limiter.acquire("k")).release()
    with redis_server.client() as client:
        [order] = client.scan_iter(f"{prefix}:*:order")
        [entry] = client.zrange(order, "[w", "(x", bylex=True)
        log, at = entry[:13].decode(), int(entry[13:29]) - 10**8
        client.zadd(order, {f"{log}{at + number:016d}1": 0 for number in range(entries - 1)})
        grow = "local k = cmsgpack.unpack(redis.call('HGET', KEYS[1], ARGV[1])) "
        grow += "for _, m in pairs(k.meters) do m.used = m.used + ARGV[2] end "
        grow += "redis.call('HSET', KEYS[1], ARGV[1], cmsgpack.pack(k))"
        client.eval(grow, 1, order.replace(b":order", b":state"), "k('n','k')", entries - 1)


async def test_a_long_log_that_has_expired_refuses_nobody(connect, redis_server, prefix):
    entries = 3500
    limiter = Limiter(Window(entries + 1, per=60), name="n", backend=connect())
    await leave_expired_log(limiter, entries, redis_server, prefix)
    await (await limiter.try_acquire("k", cost=entries - 1)).release()


@pytest.mark.parametrize("per", [60, 70], ids=["its own period", "an earlier period"])
async def test_usage_counts_none_of_a_long_log_that_has_expired(connect, redis_server, prefix, per):
    plan = {"k": Window(20_000, per=60)}
    limiter = Limiter(plan.get, name="n", backend=connect())
    await leave_expired_log(limiter, 10_000, redis_server, prefix)
    plan["k"] = Window(20_000, per=per)
    answers = await asyncio.gather(*(limiter.usage("k") for _ in range(3)))
    assert [usage.rates[0].remaining for usage in answers] == [19_998] * 3


@pytest.mark.parametrize("way", ["job id", "many"])
async def test_a_timeout_does_not_wait_for_its_own_cleanup(proxy, connect, way):
    backend = connect(proxy.url, lease=600, unavailable_after=600)
    kind = partial(Limiter, concurrency=1) if way == "job id" else KeyedLock
    lock = kind(name="n", backend=backend)
    await kind(name="n", backend=connect()).acquire("b")

    async def ask():
        if way == "job id":
            return await lock.run("b", asyncio.sleep, 0, job_id=1, timeout=1.5)
        async with lock.many("a", "b", timeout=1.5):
            return None

    request = asyncio.create_task(ask())
    await eventually(lambda: is_queued(lock))
    proxy.swallow()
    try:
        with pytest.raises(AcquireTimeout):
            await asyncio.wait_for(request, 20)
    finally:
        proxy.heal()


async def is_queued(lock):
    return (await lock.status("b")).waiting
