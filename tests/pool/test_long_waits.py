"""Jobs that wait for their own pool through other tasks, where no `Deadlock` is raised."""

import asyncio

import pytest

from keyedlock import KeyedPool
from tests.pool.helpers import echo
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
    await asyncio.sleep(129)
    assert not caplog.messages
    await asyncio.sleep(1000)
    [message] = caplog.messages
    assert message.startswith("KeyedPool 'crawl', key 'site': a job has waited")
    future.cancel()
    await pool.aclose()


@pytest.mark.parametrize("way", ["not awaited", "started", "moving", "batch is moving"])
async def test_a_job_whose_work_goes_on_is_not_logged(way, caplog):
    async def parent():
        if way == "not awaited":
            pool.submit("site", echo, 1)
            await asyncio.sleep(1000)
        elif way == "started":
            await asyncio.gather(pool.submit("other", asyncio.sleep, 1000))
        elif way == "moving":
            await asyncio.gather(*(pool.submit("other", asyncio.sleep, 10) for _ in range(50)))
        else:
            await pool.process([100] * 5, asyncio.sleep, key=str)

    async with KeyedPool() as pool:
        await pool.submit("site", parent)
    assert not caplog.messages
