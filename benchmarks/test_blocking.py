"""The blocking lock on Redis beside redis-py's sync `Lock`, and the cost of reaching the background loop."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from anyio.from_thread import start_blocking_portal

import keyedlock
from keyedlock import blocking
from keyedlock.redis import RedisBackend


def rate(threads, holds, hold):
    """Return the holds per second of `threads` threads, which share `holds` calls of `hold(thread)`."""

    def work(thread):
        for _ in range(holds // threads):
            hold(thread)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(hold, range(threads)))
        began = time.perf_counter()
        list(pool.map(work, range(threads)))
        return holds / (time.perf_counter() - began)


@pytest.mark.parametrize(
    ("threads", "keys", "holds", "goal"), [(1, 1, 1600, None), (32, 32, 6400, 1), (32, 1, 1600, None)]
)
def test_against_redis_pys_lock(compare, redis_url, prefix, threads, keys, holds, goal):
    lock = blocking.KeyedLock(name="bench", backend=RedisBackend(redis_url, prefix=prefix))

    def ours(thread):
        with lock(thread % keys):
            pass

    with redis.Redis.from_url(redis_url) as client:
        # Made once, as making one hashes its scripts.
        locks = [client.lock(f"{prefix}:{thread % keys}", timeout=15) for thread in range(threads)]

        def theirs(thread):
            with locks[thread]:
                pass

        figures = compare.run(
            ours=lambda: rate(threads, holds, ours), theirs=lambda: rate(threads, holds, theirs)
        )
    work = f"blocking lock on Redis, threads={threads}, keys={keys}, against redis-py's Lock"
    compare.ratio(work, figures["ours"], figures["theirs"], unit="holds/s", at_least=goal)


def test_against_a_portal_call_for_each_step(compare):
    lock, async_lock = blocking.KeyedLock(), keyedlock.KeyedLock()

    def ours(thread):
        lock.acquire(thread).release()

    with start_blocking_portal() as portal:

        def theirs(thread):
            portal.call(portal.call(async_lock.acquire, thread).release)

        figures = compare.run(ours=lambda: rate(32, 3200, ours), theirs=lambda: rate(32, 3200, theirs))
    work = "blocking lock in memory, threads=32, against anyio's portal.call"
    compare.ratio(work, figures["ours"], figures["theirs"], unit="holds/s")
