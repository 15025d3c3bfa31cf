"""Accepted work in an outage, together with other features."""

import asyncio

import pytest

from keyedlock import (
    AcquireTimeout,
    BackendUnavailable,
    Bucket,
    KeyedLock,
    KeyedPool,
    Limiter,
    NeverFits,
    Retry,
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


@pytest.mark.parametrize("is_minimal", [False, True])
@pytest.mark.parametrize("is_within", [False, True])
@pytest.mark.parametrize("arrival", ["before the outage", "during it"])
async def test_a_job_too_large_for_the_fallback_keeps_its_turn_among_those_that_wait_there(
    is_minimal, is_within, arrival
):
    backend, ran = FlakyBackend(is_minimal=is_minimal, lease=60), []
    fallback, outer = Semaphore(1), Limiter() if is_within else None
    semaphore = Semaphore(2, fallback=fallback, within=outer, name="api", backend=backend)
    async with fallback("k"):
        hold = await semaphore.acquire("k", weight=2)
        if arrival == "during it":
            backend.disconnect()
            await asyncio.sleep(1)
        for number, weight in enumerate([1, 2, 1, 2, 1]):
            semaphore.submit("k", note, ran, number, weight=weight)
        if arrival == "before the outage":
            backend.disconnect()
        await hold.release()
        await asyncio.sleep(5.03)
        backend.reconnect()
        await semaphore.aclose()
    assert ran == [0, 1, 2, 3, 4]


async def test_a_job_too_large_for_the_fallback_keeps_its_place_at_the_backend():
    backend, ran = FlakyBackend(lease=60), []
    semaphore = Semaphore(2, fallback=Semaphore(1), name="api", backend=backend)
    other = Semaphore(2, name="api", backend=backend.memory)
    async with other("k"):
        jobs = [await semaphore.enqueue("k", note, ran, "first", weight=2)]
        backend.disconnect()
        jobs.append(other.submit("k", note, ran, "second", weight=2))
        await semaphore.run("k", note, ran, "at the fallback")
        backend.reconnect()
        await asyncio.sleep(1)
    await asyncio.gather(*jobs)
    assert ran == ["at the fallback", "first", "second"]


@pytest.mark.parametrize("is_minimal", [False, True])
@pytest.mark.parametrize("share", [1, 3])
@pytest.mark.parametrize("full_level", ["inner", "outer"])
async def test_a_backlog_does_not_overtake_those_that_move_to_a_fallback(full_level, share, is_minimal):
    backend, ran = FlakyBackend(is_minimal=is_minimal, lease=60), []

    def level(name, **options):
        rate = Window(2 if name == full_level else 100, per=30)
        return Limiter(rate, fallback=Limiter(), name=name, backend=backend, **options)

    inner = level("inner", within=level("outer"), share=share)
    jobs = [inner.submit("k", note, ran, number) for number in range(30)]
    await asyncio.sleep(1)
    backend.disconnect()
    await asyncio.gather(*jobs)
    assert ran == list(range(30))


async def test_a_newcomer_that_finds_the_backend_back_stays_behind_in_the_next_outage():
    backend, ran = FlakyBackend(), []
    semaphore = Semaphore(1, fallback=(fallback := Semaphore(1)), name="api", backend=backend)
    backend.disconnect()
    async with fallback("k"):
        first = semaphore.submit("k", note, ran, "first")
        await asyncio.sleep(1.03)
        backend.reconnect()
        second = semaphore.submit("k", note, ran, "second")
        backend.disconnect()
        await asyncio.sleep(1)
    await asyncio.gather(first, second)
    assert ran == ["first", "second"]


async def test_waiters_move_to_a_fallback_by_priority():
    backend, ran = FlakyBackend(), []
    semaphore = Semaphore(1, fallback=Semaphore(1), name="api", backend=backend)
    backend.disconnect()
    await asyncio.gather(*(semaphore.submit("k", note, ran, each, priority=each) for each in (2, 0, 1)))
    assert ran == [0, 1, 2]


@pytest.mark.parametrize("delay", [0.1, 2], ids=["as the outage begins", "once it is down"])
async def test_the_retry_of_a_job_too_large_for_the_fallback_waits_for_the_backend(delay):
    backend, errors = FlakyBackend(), [OSError()]
    limiter = Limiter(Window(1000, per=1), fallback=Limiter(Window(250, per=1)), name="api", backend=backend)

    async def fail_once():
        if errors:
            backend.disconnect()
            raise errors.pop()
        return "done"

    job = limiter.submit("k", fail_once, cost=400, retry=Retry(2, delay=delay))
    await asyncio.sleep(10)
    backend.reconnect()
    assert await job == "done"


async def test_a_timeout_behind_a_request_that_is_stuck_in_an_outage_is_the_outages():
    backend = FlakyBackend(unavailable_after=10)
    lock = KeyedLock(within=Semaphore(5, name="provider", backend=backend))
    backend.disconnect()
    first = lock.submit("k", asyncio.sleep, 0)
    with pytest.raises(BackendUnavailable, match="provider"):
        await lock.acquire("k", timeout=3)
    backend.reconnect()
    await first


async def test_a_timeout_is_not_blamed_on_an_outage_that_a_fallback_covers():
    backend = FlakyBackend(unavailable_after=10)
    outer = Limiter(Window(1, per=60), fallback=Limiter(), name="provider", backend=backend)
    inner = Semaphore(4, within=outer, name="tenants", backend=FlakyBackend(delay=0.01))
    await inner.run("k", asyncio.sleep, 0)
    jobs = [inner.submit("k", asyncio.sleep, 0) for _ in range(2)]
    await asyncio.sleep(1)
    backend.disconnect()
    with pytest.raises(AcquireTimeout) as caught:
        await inner.acquire("k", timeout=1)
    assert not isinstance(caught.value, BackendUnavailable)
    await asyncio.gather(*jobs)


@pytest.mark.parametrize("covered", ["inner", "outer"])
async def test_one_levels_fallback_does_not_stand_in_for_the_other_level(covered):
    backend, ran = FlakyBackend(), []

    def level(name, **options):
        return Limiter(fallback=Limiter() if name == covered else None, name=name, backend=backend, **options)

    inner = level("inner", within=level("outer"))
    backend.disconnect()
    job = inner.submit("k", note, ran, "job")
    for key in "k", "another":
        with pytest.raises(BackendUnavailable):
            await inner.acquire(key)
    await asyncio.sleep(10)
    assert ran == []
    backend.reconnect()
    await job
    assert ran == ["job"]


async def test_closing_in_an_outage_keeps_to_its_timeout():
    backend = FlakyBackend(unavailable_after=10)
    lock = KeyedLock(name="jobs", backend=backend)
    backend.disconnect()
    job = asyncio.gather(lock.submit("k", asyncio.sleep, 0), return_exceptions=True)
    with pytest.raises(TimeoutError):
        await lock.aclose(2)
    assert now() <= 2.5
    await job
