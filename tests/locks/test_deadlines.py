import asyncio
import tracemalloc
from random import Random

import pytest

from keyedlock._loop.timers import Deadlines
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


async def test_those_not_cancelled_fire_in_order_and_on_time():
    deadlines, random, fired = Deadlines(asyncio.get_running_loop()), Random(0), []
    added = [deadlines.add(random.randint(1, 50), lambda n: fired.append((now(), n)), n) for n in range(500)]
    kept = random.sample(range(500), 100)
    for number in set(range(500)) - set(kept):
        deadlines.cancel(added[number])
    await asyncio.sleep(60)
    assert fired == sorted((added[number][0], number) for number in kept)


async def test_a_burst_leaves_nothing_that_later_deadlines_would_pay_for(collect):
    deadlines = Deadlines(asyncio.get_running_loop())
    deadlines.add(1, print, "stays")
    tracemalloc.start()
    try:
        for deadline in [deadlines.add(2, print, None) for _ in range(20_000)]:
            deadlines.cancel(deadline)
        collect()
        assert tracemalloc.get_traced_memory()[0] < 50_000
    finally:
        tracemalloc.stop()
        deadlines.clear()
