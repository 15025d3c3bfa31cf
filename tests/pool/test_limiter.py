"""Pools with `limiter=`."""

import asyncio
import random

import pytest

from keyedlock import (
    Bucket,
    HoldLost,
    KeyedLock,
    KeyedPool,
    Limiter,
    MemoryBackend,
    QueueFull,
    Retry,
    Semaphore,
    Window,
)
from tests.pool.helpers import Log, echo, end_holds, fail
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


async def test_a_job_that_waits_for_the_limiter_takes_no_worker():
    limiter, log = Limiter(Window(1, per=10)), Log()
    async with KeyedPool(concurrency=1, limiter=limiter, limiter_key=lambda key: key[0]) as pool:
        for key in "a1", "a2", "a3", "b1":
            pool.submit(key, log.work, key)
    assert log.started == {"a1": 0, "b1": 1, "a2": 10, "a3": 20}
    assert not limiter.active_keys


async def test_a_semaphore_is_used_to_the_full_and_no_further():
    log = Log()
    await KeyedPool(limiter=Semaphore(10)).process(range(50), log.work, key=int)
    assert log.started == {number: number // 10 for number in range(50)}


async def test_the_oldest_go_first_so_a_hot_key_gets_its_share():
    choose, starts = random.Random(1), []
    keys = ["hot" if choose.random() < 0.3 else choose.randrange(1000) + 1 for _ in range(2000)]

    async def work(key):
        starts.append(key)
        await asyncio.sleep(0.004)

    await KeyedPool(limiter=Limiter(Bucket(200, per=1))).process(keys, work, key=lambda key: key)
    assert starts[:1000].count("hot") >= 0.9 * keys[:1000].count("hot")
    assert now() < 10.2


async def test_grants_do_not_pile_up_while_the_workers_are_busy():
    log = Log()
    async with KeyedPool(
        concurrency=1, limiter=Limiter(Window(1, per=1)), limiter_key=lambda key: key[0]
    ) as pool:
        for number in range(20):
            pool.submit(f"a{number}", log.work, number, 0)
        pool.submit("b", asyncio.sleep, 100)
    assert sum(100 <= time < 101 for time in log.started.values()) <= 3


async def test_each_attempt_is_admitted_anew_and_holds_nothing_in_between():
    limiter, attempts = Limiter(Window(1, per=10), concurrency=1), []
    pool = KeyedPool(limiter=limiter, retry=Retry(3, delay=2))
    future = pool.submit("k", lambda: attempts.append(now()) or fail(OSError()))
    await asyncio.sleep(1)
    assert not limiter.active_keys
    with pytest.raises(OSError):  # noqa: PT011
        await future
    assert attempts == [0, 10, 20]


async def test_a_job_can_read_its_holds():
    lock, limiter = KeyedLock(), Semaphore(1)

    async def job():
        return lock.current_hold().key, limiter.current_hold().key

    assert await KeyedPool(lock=lock, limiter=limiter, limiter_key=str.upper).submit("k", job) == ("k", "K")


@pytest.mark.parametrize("on_lost", ["cancel", "continue"])
async def test_a_job_whose_lock_is_lost_while_it_waits_for_the_limiter_takes_it_again(on_lost):
    backend = MemoryBackend()
    lock, limiter = KeyedLock(name="n", backend=backend, on_lost=on_lost), Semaphore(1)
    asyncio.get_running_loop().call_later(2, end_holds, backend)

    async def job():
        return now(), lock.current_hold().lost

    limiter.submit("k", asyncio.sleep, 5)
    assert await KeyedPool(lock=lock, limiter=limiter, limiter_key=str).submit("k", job) == (5, False)


@pytest.mark.parametrize(
    ("on_lost", "blocks_for_5_seconds"),
    [("cancel", (Log().stubborn, "x", 3)), ("continue", (asyncio.sleep, 5))],
)
async def test_a_grant_that_is_lost_while_waiting_for_a_worker_is_asked_for_again(
    on_lost, blocks_for_5_seconds
):
    backend = MemoryBackend()
    limiter = Semaphore(1, name="n", backend=backend, on_lost=on_lost)
    asyncio.get_running_loop().call_later(2, end_holds, backend)

    async def job():
        return now(), limiter.current_hold().lost

    limiter.submit("k", asyncio.sleep, 1)
    async with KeyedPool(concurrency=1, limiter=limiter, limiter_key=str) as pool:
        future = pool.submit("k", job)
        blocker = pool.submit("other", *blocks_for_5_seconds)
    blocker.exception()
    assert future.result() == (5, False)


@pytest.mark.parametrize("turns", range(6))
async def test_cancelling_jobs_as_their_turns_come_leaves_the_rest_running(turns):
    limiter = Semaphore(1)
    async with KeyedPool(concurrency=2, limiter=limiter) as pool:
        async with limiter():
            futures = [pool.submit(number, echo, number) for number in range(6)]
            await until_blocked()
        await until_blocked(turns)
        for future in futures[:4]:
            future.cancel()
    assert [future.result() for future in futures[4:]] == [4, 5]
    assert not limiter.active_keys


@pytest.mark.parametrize(("limiter_key", "kind"), [(str, QueueFull), (int, ValueError), (list, TypeError)])
async def test_a_job_that_cannot_be_admitted_fails_and_is_not_retried(limiter_key, kind):
    limiter = Semaphore(1, max_waiters=0)
    pool = KeyedPool(limiter=limiter, limiter_key=limiter_key, retry=Retry(3, delay=1))
    async with limiter("k"):
        with pytest.raises(kind):
            await pool.submit("k", echo, 1)
    assert now() == 0


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"limiter": KeyedLock()}, TypeError),
        ({"limiter_key": str}, ValueError),
        ({"limiter_key": "tenant", "limiter": Semaphore(1)}, TypeError),
    ],
)
async def test_bad_arguments_are_refused_by_name(options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        KeyedPool(**options)


@pytest.mark.parametrize(("on_lost", "kind", "end"), [("cancel", HoldLost, 1), ("continue", OSError, 4)])
async def test_a_job_that_a_lost_hold_interrupts_is_not_retried(on_lost, kind, end):
    async def job():
        await asyncio.sleep(2)
        raise OSError

    pool = KeyedPool(limiter=Semaphore(1, max_hold=1, on_lost=on_lost), retry=Retry(2, delay=0))
    with pytest.raises(kind):
        await pool.submit("k", job)
    assert now() == end


@pytest.mark.parametrize("way", ["directly", "further out", "by name", "both within"])
async def test_a_lock_and_a_limiter_that_would_take_one_limit_twice_are_refused(way):
    backend = MemoryBackend()
    shared, twin = (Semaphore(2, name="db", backend=backend) for _ in range(2))
    outer, limiter = {
        "directly": (shared, shared),
        "further out": (Limiter(within=shared), shared),
        "by name": (twin, shared),
        "both within": (shared, Limiter(within=shared)),
    }[way]
    with pytest.raises(ValueError, match="would take Semaphore 'db' twice"):
        KeyedPool(lock=KeyedLock(within=outer), limiter=limiter)


async def test_a_lock_may_be_within_another_limit():
    log = Log()
    await KeyedPool(lock=KeyedLock(within=Semaphore(2)), limiter=Semaphore(3)).process(
        range(1, 5), log.work, key=int
    )
    assert log.started == {1: 0, 2: 0, 3: 1, 4: 1}


async def test_a_lock_and_a_limiter_may_be_within_different_keys_of_one_limit():
    shared = Semaphore(1)
    lock, limiter = KeyedLock(within=shared, outer_key=lambda key: "rows"), Limiter(within=shared)
    assert await KeyedPool(lock=lock, limiter=limiter).submit("k", echo, 1) == 1
