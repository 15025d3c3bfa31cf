"""A pool whose lock or limiter is slow to answer."""

import asyncio
import random

import pytest

from keyedlock import Bucket, KeyedLock, KeyedPool, Limiter, Semaphore
from tests.support.backends import on_servers
from tests.support.clock import until_blocked
from tests.support.waiting import eventually


def guarded_by(guards, backend):
    options = {
        "lock": KeyedLock(name="jobs", backend=backend),
        "limiter": Semaphore(5, name="calls", backend=backend),
    }
    return {name: options[name] for name in guards.split()}


@pytest.mark.parametrize("guards", ["lock", "limiter", "lock limiter"])
@pytest.mark.parametrize("fails", [False, True], ids=["returns", "raises"])
@on_servers
async def test_closing_keeps_the_outcome_of_a_job_whose_release_is_unconfirmed(store, proxy, guards, fails):
    ended, failure = asyncio.Event(), OSError()

    async def job():
        proxy.hold()
        ended.set()
        if fails:
            raise failure
        return "done"

    async with store.backend(proxy.url) as backend:
        pool = KeyedPool(**guarded_by(guards, backend))
        future = pool.submit("k", job)
        await ended.wait()
        await until_blocked()
        assert not future.done()  # Whoever awaits it may count on the key being free.
        try:
            await pool.aclose(timeout=0)
        finally:
            proxy.deliver()
            proxy.heal(cut_damaged=False)
    assert (future.exception() or future.result()) == (failure if fails else "done")


@on_servers
async def test_a_lock_that_runs_out_after_the_job_has_returned_does_not_fail_it(store, proxy):
    async def job():
        proxy.delay(0.5)
        return "done"

    async with store.backend(proxy.url) as backend:
        limiter = Semaphore(1, name="calls", backend=backend)
        await limiter.run("connect first", asyncio.sleep, 0)
        assert await KeyedPool(lock=KeyedLock(max_hold=0.5), limiter=limiter).submit("k", job) == "done"
        proxy.heal(cut_damaged=False)


async def test_a_job_that_returned_in_this_turn_of_the_loop_is_not_cancelled():
    go = asyncio.Event()

    async def close():
        await go.wait()
        await pool.__aexit__(asyncio.CancelledError, None, None)

    pool = KeyedPool()
    future, closing = pool.submit("k", go.wait), asyncio.create_task(close())
    await until_blocked()
    go.set()
    await closing
    assert future.result() is True


@pytest.mark.slow
@pytest.mark.parametrize("confirm_release", [True, False])
@pytest.mark.parametrize("slow_from", [0, 20], ids=["slow", "turns slow"])
@pytest.mark.parametrize("store_kind", ["redis"])  # tests/postgres/test_slow_links.py has a store's.
async def test_a_slow_link_does_not_lower_the_rate(store, proxy, slow_from, confirm_release):
    clock, starts = asyncio.get_running_loop().time, []

    async def work(_):
        if len(starts) == slow_from:
            proxy.delay(0.05)
        starts.append(clock())

    async with store.backend(proxy.url, confirm_release=confirm_release) as backend:
        limiter = Limiter(Bucket(100, per=1), name="calls", backend=backend)
        async with asyncio.timeout(12):
            await KeyedPool(limiter=limiter).process(range(300), work, key=int)
    assert 150 / (starts[-1] - starts[-151]) > 70


@on_servers
async def test_a_hot_key_gets_its_share_of_a_limiter_that_is_near(store):
    choose, starts = random.Random(1), []
    keys = ["hot" if choose.random() < 0.2 else choose.randrange(1000) + 1 for _ in range(300)]

    async def work(key):
        starts.append(key)

    async with store.backend() as backend:
        limiter = Limiter(Bucket(50, per=1), name="calls", backend=backend)
        pool = KeyedPool(limiter=limiter)
        batch = asyncio.create_task(pool.process(keys, work, key=lambda key: key))
        await eventually(lambda: len(starts) >= 120)
        batch.cancel()
        await asyncio.wait([batch])
    assert starts[:120].count("hot") >= 0.7 * keys[:120].count("hot")
