"""Locks and rates on Redis, beside redis-py's `Lock`, `limits` and `throttled-py` on the same server.

We run with default options. Each peer gets a connection for every task, and connects before the clock starts.
"""

import asyncio
import contextlib
import functools
import statistics
import time
import uuid

import limits
import limits.aio.storage
import limits.aio.strategies
import pytest
import throttled.asyncio as throttled
from redis.asyncio import ConnectionPool, Redis

from keyedlock import Bucket, KeyedLock, Limiter, Window
from keyedlock.redis import RedisBackend
from tests.support import children

POOL_SIZE = 1_024
# A limit that no task reaches, so that every decision is an admission.
PER_MINUTE = 1_000_000


def fresh_name():
    return uuid.uuid4().hex[:8]


@contextlib.asynccontextmanager
async def our_lock(url):
    async with RedisBackend(url) as backend:
        yield KeyedLock(name="bench", backend=backend)


@contextlib.asynccontextmanager
async def redis_py_lock(url, sleep=0.1):
    """`timeout` matches our default lease: without one, a dead holder would keep its key for ever."""
    async with Redis.from_url(url, max_connections=POOL_SIZE) as client:
        yield functools.partial(client.lock, timeout=15, sleep=sleep, thread_local=False)


@contextlib.asynccontextmanager
async def cycling(opener):
    async with opener as primitive:

        async def cycle(key):
            async with primitive(key):
                pass

        yield cycle


@contextlib.asynccontextmanager
async def our_limiter(url, rate):
    async with RedisBackend(url) as backend:
        yield Limiter(rate, name="bench", backend=backend)


@contextlib.asynccontextmanager
async def limits_moving_window(url):
    pool = ConnectionPool.from_url(url, max_connections=POOL_SIZE)
    storage = limits.aio.storage.RedisStorage(f"async+{url}", implementation="redispy", connection_pool=pool)
    limiter = limits.aio.strategies.MovingWindowRateLimiter(storage)
    item = limits.RateLimitItemPerMinute(PER_MINUTE)

    async def decide(key):
        assert await limiter.hit(item, key)

    yield decide
    await pool.aclose()


@contextlib.asynccontextmanager
async def throttled_py(url, algorithm):
    store = throttled.RedisStore(url, options={"CONNECTION_POOL_KWARGS": {"max_connections": POOL_SIZE}})
    limiter = throttled.Throttled(using=algorithm, quota=throttled.per_min(PER_MINUTE), store=store)

    async def decide(key):
        assert not (await limiter.limit(key)).limited

    yield decide
    await store._backend.get_client().connection_pool.aclose()  # It has no public way to disconnect.


def per_second(opener, tasks, seconds):
    """Return how often `tasks` tasks, each on a key of its own, get through what `opener` yields."""

    async def repeat(operation, key, until):
        count = 0
        while time.perf_counter() < until:
            await operation(key)
            count += 1
        return count

    async def measure():
        name = fresh_name()
        keys = [f"{name}-{number}" for number in range(tasks)]
        async with opener as operation:
            await asyncio.gather(*map(operation, keys))
            began = time.perf_counter()
            counts = await asyncio.gather(*(repeat(operation, key, began + seconds) for key in keys))
            return sum(counts) / (time.perf_counter() - began)

    return asyncio.run(measure())


@pytest.mark.parametrize(
    ("tasks", "work", "goals"),
    [(256, "256 tasks, each cycling its own key", (4, 10)), (1, "one task cycling one key", (0.7, 1))],
    ids=["256_tasks", "one_task"],
)
def test_own_keys(compare, own_redis, tasks, work, goals):
    """Nobody waits here, so redis-py never polls."""
    rates = compare.run(
        rounds=7,
        ours=lambda: per_second(cycling(our_lock(own_redis.url)), tasks, 1),
        theirs=lambda: per_second(cycling(redis_py_lock(own_redis.url)), tasks, 1),
    )
    for goal in goals:
        label = f"Redis, {work}: against redis-py's Lock"
        compare.ratio(label, rates["ours"], rates["theirs"], unit="cycles/s", at_least=goal)


def test_rate_decisions(compare, own_redis):
    """Ours is a whole `async with`. Of throttled-py's algorithms, these are its default and its cheapest."""
    url = own_redis.url
    openers = {
        "Window": lambda: cycling(our_limiter(url, Window(PER_MINUTE, per=60))),
        "Bucket": lambda: cycling(our_limiter(url, Bucket(PER_MINUTE, per=60, burst=PER_MINUTE))),
        "limits": lambda: limits_moving_window(url),
        "token_bucket": lambda: throttled_py(url, "token_bucket"),
        "fixed_window": lambda: throttled_py(url, "fixed_window"),
    }

    def contender(opener):
        def run():
            own_redis.call("FLUSHALL")  # Or one contender would sweep up after another.
            return per_second(opener(), 256, 0.7)

        return run

    rates = compare.run(**{name: contender(opener) for name, opener in openers.items()})
    work = "Redis, 256 tasks on their own rate-limited keys"
    label = f"{work}, Window: against limits (moving window)"
    compare.ratio(label, rates["Window"], rates["limits"], unit="decisions/s", at_least=1.5)
    peers = {
        "limits": "limits (moving window)",
        "token_bucket": "throttled-py (token bucket)",
        "fixed_window": "throttled-py (fixed window)",
    }
    fastest = max(peers, key=lambda name: statistics.median(rates[name]))
    for ours in "Window", "Bucket":
        label = f"{work}, {ours}: against the fastest peer, {peers[fastest]}"
        compare.ratio(label, rates[ours], rates[fastest], unit="decisions/s", at_least=3)


async def contend(url):
    """In a child: for each order, have 16 tasks take turns on one key, and send back every wait."""

    async def take_turns(lock, key, until, waits):
        while (asked_at := time.monotonic()) < until:
            async with lock(key):
                waits.append(time.monotonic() - asked_at)
                await asyncio.sleep(0.001)

    while True:
        key, sleep = await children.receive()
        async with our_lock(url) if sleep is None else redis_py_lock(url, sleep) as lock:
            warm_up = time.monotonic() + 0.05
            await asyncio.gather(*(take_turns(lock, f"{key}-{n // 2}", warm_up, []) for n in range(16)))
            children.send("ready")
            begin, until = await children.receive()
            await asyncio.sleep(begin - time.monotonic())
            waits = []
            await asyncio.gather(*(take_turns(lock, key, until, waits) for _ in range(16)))
            children.send([waits, time.monotonic()])


@pytest.mark.parametrize("sleep", [0.1, 0.001])
def test_hot_key(compare, own_redis, spawn, sleep):
    """The goals are against redis-py's default `sleep` of 100 ms, which is what its users get.

    A `sleep` as short as the hold is how they would tune it for this work, so that is shown too. A wait that
    is under way when time is up runs to its end and counts, or starving a task would look good.
    """
    workers = [spawn(contend, own_redis.url) for _ in range(2)]

    async def measure(sleep):
        key = fresh_name()
        for worker in workers:
            worker.send([key, sleep])
        for worker in workers:
            await worker.receive()
        begin = time.monotonic() + 0.05
        for worker in workers:
            worker.send([begin, begin + 3])
        await asyncio.sleep(3)  # `receive` polls, which would take time from the workers.
        reports = [await worker.receive() for worker in workers]
        waits = [wait for some, _ in reports for wait in some]
        elapsed = max(ended for _, ended in reports) - begin
        # redis-py's stragglers idle for whole sleeps at the end, which is no part of its rate.
        return len(waits) / (elapsed if sleep is None else 3), statistics.quantiles(waits, n=100)[98] * 1000

    figures = compare.run(
        rounds=3, ours=lambda: asyncio.run(measure(None)), theirs=lambda: asyncio.run(measure(sleep))
    )
    our_rates, our_waits = zip(*figures["ours"], strict=True)
    their_rates, their_waits = zip(*figures["theirs"], strict=True)
    work = f"Redis, one key, 2 processes x 16 tasks, 1 ms holds, against redis-py with sleep={sleep}"
    for least_rate, most_wait in [(0.8, 1 / 10), (1, 1 / 30)] if sleep == 0.1 else [(None, None)]:
        compare.ratio(f"{work}: rate", our_rates, their_rates, unit="holds/s", at_least=least_rate)
        compare.ratio(f"{work}: 99th-percentile wait", our_waits, their_waits, unit="ms", at_most=most_wait)
