"""Accepted work in an outage, together with other features."""

import asyncio

import pytest

from keyedlock import (
    BackendUnavailable,
    Bucket,
    KeyedLock,
    KeyedPool,
    Limiter,
    NeverFits,
    Semaphore,
    Window,
)
from tests.combinations.flaky import FlakyBackend
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


async def note(log, value):
    log.append(value)


@pytest.mark.parametrize("on_lost", ["cancel", "continue"])
async def test_a_pools_job_whose_lock_is_lost_while_it_waits_for_the_limiter_still_runs(on_lost):
    backend, ran = FlakyBackend(), []
    lock = KeyedLock(name="jobs", backend=backend, on_lost=on_lost)
    async with KeyedPool(lock=lock, limiter=Limiter(Bucket(1, per=20))) as pool:
        jobs = [pool.submit("k", note, ran, number) for number in range(3)]
        await asyncio.sleep(1)
        backend.disconnect()
        await asyncio.sleep(10)
        backend.reconnect()
        await asyncio.gather(*jobs)
    assert ran == [0, 1, 2]


async def test_a_job_too_large_for_the_fallback_waits_for_the_backend_and_a_caller_is_told_why():
    backend, ran = FlakyBackend(), []
    limiter = Limiter(Window(1000, per=1), fallback=Limiter(Window(250, per=1)), name="api", backend=backend)
    backend.disconnect()
    job = limiter.submit("k", note, ran, "large", cost=400)
    with pytest.raises(NeverFits, match=r"'api'.*cannot be reached.*fallback"):
        await limiter.acquire("k", cost=400)
    await asyncio.sleep(10)
    backend.reconnect()
    await job
    assert ran == ["large"]


async def test_a_timeout_behind_a_request_that_is_stuck_in_an_outage_is_the_outages():
    backend = FlakyBackend(unavailable_after=10)
    lock = KeyedLock(within=Semaphore(5, name="provider", backend=backend))
    backend.disconnect()
    first = lock.submit("k", asyncio.sleep, 0)
    with pytest.raises(BackendUnavailable, match="provider"):
        await lock.acquire("k", timeout=3)
    backend.reconnect()
    await first


async def test_closing_in_an_outage_keeps_to_its_timeout():
    backend = FlakyBackend(unavailable_after=10)
    lock = KeyedLock(name="jobs", backend=backend)
    backend.disconnect()
    job = asyncio.gather(lock.submit("k", asyncio.sleep, 0), return_exceptions=True)
    with pytest.raises(TimeoutError):
        await lock.aclose(2)
    assert now() <= 2.5
    await job
