import asyncio

import pytest

from keyedlock.redis._watchdog import Watchdog
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


async def nap(watchdog, seconds, limit):
    with watchdog.watch(asyncio.current_task(), now() + limit):
        await asyncio.sleep(seconds)


@pytest.mark.parametrize("limit", [1, 20])
async def test_each_block_has_its_own_deadline(limit):
    watchdog = Watchdog(asyncio.get_running_loop())
    await nap(watchdog, 2, limit=10)
    with pytest.raises(TimeoutError):
        await nap(watchdog, 100, limit)
    assert now() == 2 + limit
    assert asyncio.current_task().cancelling() == 0


async def test_a_task_that_left_in_time_is_not_interrupted():
    await nap(Watchdog(asyncio.get_running_loop()), 1, limit=2)
    await asyncio.sleep(5)
    assert now() == 6


async def test_a_cancellation_at_the_deadline_stays_a_cancellation():
    loop = asyncio.get_running_loop()
    task = asyncio.create_task(nap(Watchdog(loop), 100, limit=1))
    await until_blocked()
    loop.call_at(1, task.cancel)
    await asyncio.wait([task])
    assert task.cancelled()
