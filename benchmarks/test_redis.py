"""Locks and rates on Redis, beside redis-py's `Lock`, `limits` and `throttled-py` on the same server.

Each peer gets a connection for every task, and connects before the clock starts.
"""

import asyncio
import contextlib
import functools
import statistics
import time
import uuid

import hiredis
import limits
import limits.aio.storage
import limits.aio.strategies
import pytest
import throttled.asyncio as throttled
from redis.asyncio import ConnectionPool, Redis

from keyedlock import Bucket, KeyedLock, Limiter, UniqueJobs, Window
from keyedlock.redis import RedisBackend
from keyedlock.redis._connection.connection import Connection
from keyedlock.redis._connection.failures import ErrorReply
from tests.support import children
from tests.support.proxy import Proxy

POOL_SIZE = 1_024
# A limit that no task reaches, so that every decision is an admission.
PER_MINUTE = 1_000_000


def fresh_name():
    return uuid.uuid4().hex[:8]


@contextlib.asynccontextmanager
async def our_lock(url, *, confirm_release=True, max_hold=None, **options):
    async with RedisBackend(url, confirm_release=confirm_release) as backend:
        lock = KeyedLock(name="bench", backend=backend, max_hold=max_hold)
        yield functools.partial(lock, **options) if options else lock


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


OWN_KEYS = {
    "256_tasks": ("256 tasks on their own keys", 256, 0, {}, 10),
    "256_options": ("256 tasks, with max_hold and timeout", 256, 0, {"max_hold": 30, "timeout": 5}, 8),
    "one_task": ("one task", 1, 0, {}, 1),
    "unconfirmed": ("one task, confirm_release=False", 1, 0, {"confirm_release": False}, 1.3),
    "unconfirmed_far": (
        "one task, confirm_release=False, 2 ms away",
        1,
        0.002,
        {"confirm_release": False},
        1.7,
    ),
}


@contextlib.contextmanager
def at_a_distance(server, round_trip):
    """Yield a URL of `server` that adds that many seconds to each round trip."""
    if not round_trip:
        yield server.url
        return
    with Proxy(server.port) as proxy:
        proxy.delay(round_trip / 2)
        yield proxy.url


@pytest.mark.parametrize(("work", "tasks", "round_trip", "options", "goal"), OWN_KEYS.values(), ids=OWN_KEYS)
def test_own_keys(compare, own_redis, work, tasks, round_trip, options, goal):
    """Nobody waits here, so redis-py never polls."""
    with at_a_distance(own_redis, round_trip) as url:
        rates = compare.run(
            rounds=7,
            ours=lambda: per_second(cycling(our_lock(url, **options)), tasks, 0.7),
            theirs=lambda: per_second(cycling(redis_py_lock(url)), tasks, 0.7),
        )
    label = f"Redis, {work}: against redis-py's Lock"
    compare.ratio(label, rates["ours"], rates["theirs"], unit="cycles/s", at_least=goal)


def on_a_bare_socket(patch):
    """Once redis-py has logged in, write to its socket and parse the replies without it."""

    def start(self):
        self.watchdog.note_activity(expects_more=False)
        self._reader = hiredis.Reader(replyError=ErrorReply)

    def send(self, commands, callbacks):
        self._callbacks += callbacks
        self._transport.write(commands)
        self.watchdog.expect_reply()

    def on_data(self, feed, data):
        if self._reader is None:
            feed(data)
            return
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not False:
            self._deliver(reply)
        self._note_activity()

    def call_before_reading(self, callback):
        self._loop.call_soon(callback)

    for method in start, send, on_data, call_before_reading:
        patch.setattr(Connection, method.__name__, method)


def test_what_the_connection_costs_a_lone_task(compare, own_redis):
    def ours():
        with pytest.MonkeyPatch.context() as patch:
            on_a_bare_socket(patch)
            return per_second(cycling(our_lock(own_redis.url)), 1, 0.7)

    rates = compare.run(
        rounds=7, ours=ours, theirs=lambda: per_second(cycling(redis_py_lock(own_redis.url)), 1, 0.7)
    )
    label = "Redis, one task, if we bypassed redis-py's connection: against redis-py's Lock"
    compare.ratio(label, rates["ours"], rates["theirs"], unit="cycles/s", at_least=1)


def test_three_masters(compare, own_redis, redis_cluster):
    rates = compare.run(
        cluster=lambda: per_second(cycling(our_lock(redis_cluster.url)), 256, 0.7),
        single=lambda: per_second(cycling(our_lock(own_redis.url)), 256, 0.7),
    )
    label = "Redis Cluster of three masters, 256 tasks: against our rate on one server"
    compare.ratio(label, rates["cluster"], rates["single"], unit="cycles/s", at_least=0.7)


def test_a_burst_of_claims(compare, own_redis):
    async def at_once(count, kind):
        async with RedisBackend(own_redis.url) as backend:
            jobs, lock = UniqueJobs(name="bench", backend=backend), KeyedLock(name="bench", backend=backend)

            async def cycle(key, job_id):
                async with lock(key):
                    pass

            operation = jobs.claim if kind == "claims" else cycle
            began = time.perf_counter()
            await asyncio.gather(*(operation(key, "job") for key in range(count)))
            return count / (time.perf_counter() - began)

    def contender(count, kind):
        def run():
            own_redis.call("FLUSHALL")
            return asyncio.run(at_once(count, kind))

        return run

    rates = compare.run(
        rounds=3,
        claims=contender(25_000, "claims"),
        locks=contender(25_000, "locks"),
        many=contender(250_000, "claims"),
    )
    label = "Redis, 25,000 claims at once: against as many lock cycles"
    compare.ratio(label, rates["claims"], rates["locks"], unit="a second", at_least=1)
    label = "Redis, 250,000 claims at once: against the rate for 25,000"
    compare.ratio(label, rates["many"], rates["claims"], unit="a second", at_least=0.8)


@pytest.mark.parametrize(("n", "round_trip"), [(100, 0.05), (500, 0.02)])
def test_a_bucket_across_a_slow_link(compare, own_redis, n, round_trip):
    async def measure(url):
        starts = []

        async def job():
            starts.append(time.monotonic())

        async with our_limiter(url, Bucket(n, per=1)) as limiter:
            key = fresh_name()
            await asyncio.gather(*(limiter.submit(key, job) for _ in range(3 * n)))
        return 100 * (len(starts) - 1) / (starts[-1] - starts[0]) / n

    with at_a_distance(own_redis, round_trip) as url:
        shares = compare.run(rounds=3, ours=lambda: asyncio.run(measure(url)))["ours"]
    label = f"Redis, Bucket({n}, per=1) with a full queue, {round_trip * 1000:.0f} ms away"
    compare.figure(label, shares, unit="% of its rate", at_least=95)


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
