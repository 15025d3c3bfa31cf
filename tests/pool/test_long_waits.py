"""Waits for a pool that get no `Deadlock`: those that a timer ends, and those that are logged."""

import asyncio
import contextlib

import pytest

from keyedlock import Deadlock, HoldLost, KeyedLock, KeyedPool, Limiter, Window
from tests.deadlock.helpers import TIME_LIMITS, kinds
from tests.pool.helpers import echo
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


@pytest.mark.parametrize("lacking", ["key", "worker", "worker for a batch", "room"])
async def test_a_job_that_gathers_work_which_cannot_start_is_logged_once(lacking, caplog):
    pool = KeyedPool(
        name="crawl", concurrency=1 if "worker" in lacking else 2, max_pending=1 if lacking == "room" else 9
    )

    async def parent():
        await asyncio.sleep(100)
        if lacking == "worker for a batch":
            await asyncio.gather(pool.process([1], echo, key=str))
        else:
            hand_in = pool.enqueue if lacking == "room" else pool.submit
            await asyncio.gather(hand_in("site" if lacking == "key" else "other", echo, 1))

    future = pool.submit("site", parent)
    await asyncio.sleep(699)
    assert not caplog.messages
    await asyncio.sleep(5000)
    [message] = caplog.messages
    assert f"held up by job 'site' of KeyedPool 'crawl' at {__file__}:" in message
    future.cancel()
    await pool.aclose()


@pytest.mark.parametrize("way", ["not awaited", "started", "moving", "batch is moving"])
async def test_a_job_whose_work_goes_on_is_not_logged(way, caplog):
    async def parent():
        if way == "not awaited":
            pool.submit("site", echo, 1)
            await asyncio.sleep(500)
        elif way == "started":
            await asyncio.gather(pool.submit("other", asyncio.sleep, 1000))
        elif way == "moving":
            await asyncio.gather(*(pool.submit("other", asyncio.sleep, 10) for _ in range(500)))
        else:
            await pool.process([100] * 5, asyncio.sleep, key=str)

    async with KeyedPool() as pool:
        await pool.submit("site", parent)
    assert not caplog.messages


async def test_a_job_that_waits_for_room_behind_a_rate_is_not_logged(caplog):
    async def parent():
        for key in range(6):
            await pool.enqueue(key, echo, 1)

    async with KeyedPool(concurrency=4, max_pending=3, limiter=Limiter(Window(1, per=100))) as pool:
        await pool.submit("site", parent)
    assert not caplog.messages


async def test_a_job_behind_a_hung_one_is_logged_once_while_other_keys_move(caplog):
    pool, gate = KeyedPool(), asyncio.Event()
    pool.submit("hung", gate.wait)
    pool.submit("hung", echo, 1)
    for _ in range(100):
        await pool.submit("other", asyncio.sleep, 50)
    [message] = caplog.messages
    assert "for its key. It is held up by job 'hung' of KeyedPool" in message
    gate.set()
    await pool.aclose()


async def test_jobs_of_two_pools_that_wait_for_each_others_key_are_logged(caplog):
    async def cross(other):
        await asyncio.sleep(1)
        await other.submit("k", echo, 1)

    one, two = KeyedPool(name="one"), KeyedPool(name="two")
    futures = [one.submit("k", cross, two), two.submit("k", cross, one)]
    await asyncio.sleep(5000)
    assert sorted(message.split(":")[0] for message in caplog.messages) == [
        "KeyedPool 'one'",
        "KeyedPool 'two'",
    ]
    futures[0].cancel()
    await futures[1]


@pytest.mark.parametrize("limit", TIME_LIMITS)
@pytest.mark.parametrize("lacking", ["room", "worker"])
async def test_a_timeout_that_will_end_a_wait_is_left_to_do_so(lacking, limit):
    pool = KeyedPool(concurrency=1, max_pending=1 if lacking == "room" else 9)

    async def hand_in():
        return await (await pool.enqueue("child", echo, 1))

    assert await kinds(pool.submit("site", lambda: limit(hand_in(), 20))) == [TimeoutError]
    assert now() == 20
    await pool.aclose()


@pytest.mark.parametrize("timer", ["timeout", "max_hold"])
async def test_a_timer_of_either_job_is_left_to_end_their_circle(timer):
    pool = KeyedPool(lock=KeyedLock(max_hold=20) if timer == "max_hold" else None)

    async def cross(key, start, seconds):
        await asyncio.sleep(start)
        async with asyncio.timeout(seconds if timer == "timeout" else None):
            return await pool.submit(key, echo, "fine")

    first, second = await kinds(pool.submit("a", cross, "b", 1, 19), pool.submit("b", cross, "a", 2, None))
    assert issubclass(first, TimeoutError if timer == "timeout" else HoldLost)
    assert (second is Deadlock, now()) == (False, 20)
    await pool.aclose()


async def test_a_wait_whose_timeout_is_called_off_gets_deadlock():
    pool, limit = KeyedPool(max_pending=1), asyncio.timeout(20)

    async def parent():
        async with limit:
            await pool.enqueue("child", echo, 1)

    future = pool.submit("site", parent)
    await asyncio.sleep(10)
    assert not future.done()
    limit.reschedule(None)
    assert await kinds(future) == [Deadlock]


async def test_a_timeout_that_ends_no_job_does_not_put_off_deadlock():
    pool = KeyedPool(max_pending=1)
    future = pool.submit("site", pool.enqueue, "child", echo, 1)
    assert await kinds(future, pool.aclose(20)) == [Deadlock, None]
    assert now() == 0


@pytest.mark.parametrize("way", ["process", "cancelled stream", "stream", "source"])
async def test_a_wait_for_work_that_was_told_to_stop_is_logged_once(way, caplog, start):
    pool, gate = KeyedPool(name="crawl"), asyncio.Event()

    async def stubborn(item):
        while not gate.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await gate.wait()

    async def source():
        yield await stubborn(1) if way == "source" else 1

    async def use():
        if way == "process":
            await pool.process([1], stubborn, key=str)
        async with pool.stream(source(), stubborn, key=str):
            await asyncio.sleep(2)

    task = start(use())
    await asyncio.sleep(1)
    if way in ("process", "cancelled stream"):
        task.cancel()
    await asyncio.sleep(598)
    early = list(caplog.messages)
    await asyncio.sleep(5000)
    gate.set()
    await asyncio.wait([task])
    [message] = caplog.messages
    assert not early
    assert f"KeyedPool 'crawl' at {__file__}:" in message.split("held up by")[1].replace('"', "")
