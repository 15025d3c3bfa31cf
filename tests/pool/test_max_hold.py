"""In a pool, `max_hold` bounds each call of the function, and none of the waits around it."""

import asyncio

import pytest

from keyedlock import HoldLost, KeyedLock, KeyedPool, Limiter, Retry, Semaphore
from tests.pool.helpers import Log
from tests.support.clock import now, until_blocked
from tests.support.distant import DownBackend
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


@pytest.fixture(params=["plain", "reentrant", "inner", "outer"])
def lock(request):
    """A lock with a `max_hold` of 10, at one of its levels."""
    if request.param == "outer":
        return KeyedLock(within=Semaphore(5, max_hold=10))
    within = Semaphore(5) if request.param == "inner" else None
    return KeyedLock(max_hold=10, reentrant=request.param == "reentrant", within=within)


async def test_each_attempt_has_all_of_max_hold_and_the_key_is_kept_in_between(lock, caplog):
    ends = []

    async def job():
        await asyncio.sleep(9)
        ends.append(now())
        if len(ends) < 3:
            raise OSError

    future = KeyedPool(lock=lock, retry=Retry(3, delay=20)).submit("k", job)
    await until_blocked()
    async with lock("k"):
        assert ends == [9, 38, 67]
    await future
    assert "lost" not in caplog.text


async def test_a_later_attempt_that_hangs_is_ended(lock):
    async def job():
        if not now():
            raise OSError
        await asyncio.Event().wait()

    with pytest.raises(HoldLost, match="max_hold"):
        await KeyedPool(lock=lock, retry=Retry(3, delay=7)).submit("k", job)
    assert now() == 17
    assert not lock.active_keys


async def test_the_wait_for_the_limiter_does_not_count(lock):
    limiter, log = Semaphore(1), Log()
    limiter.submit("k", asyncio.sleep, 8)
    await KeyedPool(lock=lock, limiter=limiter, limiter_key=str).submit("k", log.work, "job", 9)
    assert log.ended == {"job": 17}


@pytest.mark.parametrize("option", ["lock", "limiter"])
async def test_the_wait_for_a_worker_does_not_count(option):
    shared, log = KeyedLock(max_hold=10) if option == "lock" else Semaphore(1, max_hold=10), Log()
    options = {"lock": shared} if option == "lock" else {"limiter": shared, "limiter_key": str}
    shared.submit("k", asyncio.sleep, 1)
    async with KeyedPool(concurrency=1, **options) as pool:
        future = pool.submit("k", log.work, "job", 9)
        pool.submit("has the only worker", asyncio.sleep, 5)
    assert (future.result(), log.ended) == ("job", {"job": 14})


async def test_a_limiter_with_no_slots_still_interrupts_at_its_max_hold():
    with pytest.raises(HoldLost, match="max_hold"):
        await KeyedPool(limiter=Limiter(max_hold=1)).submit("k", asyncio.sleep, 2)


@pytest.fixture(params=["lock", "limiter", "outer"])
def in_an_outage(request):
    """A pool's options, with a primitive whose backend is down, and its fallback with a `max_hold` of 10."""
    fallback = Semaphore(1, max_hold=10)
    shared = Semaphore(1, name="n", backend=DownBackend(), fallback=fallback)
    if request.param == "lock":
        return {"lock": KeyedLock(within=shared, outer_key=str)}, fallback
    limiter = shared if request.param == "limiter" else Limiter(within=shared, outer_key=str)
    return {"limiter": limiter, "limiter_key": str}, fallback


async def test_the_wait_for_a_worker_does_not_count_toward_a_fallbacks_max_hold(in_an_outage):
    (options, fallback), log = in_an_outage, Log()
    fallback.submit("k", asyncio.sleep, 1)
    async with KeyedPool(concurrency=1, **options) as pool:
        future = pool.submit("k", log.work, "job", 9)
        await asyncio.sleep(0.5)
        pool.submit("has the only worker", asyncio.sleep, 5)
    assert (future.result(), log.ended) == ("job", {"job": 14.5})


async def test_a_fallbacks_max_hold_ends_a_job_that_hangs(in_an_outage):
    with pytest.raises(HoldLost, match="max_hold"):
        await KeyedPool(**in_an_outage[0]).submit("k", asyncio.sleep, 100)
    assert now() == 10
