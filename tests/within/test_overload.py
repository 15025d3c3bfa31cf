"""A key that is asked for more than the outer can serve, by requests that have a `timeout`."""

import asyncio
import collections

import pytest

from keyedlock import GLOBAL, AcquireTimeout, Limiter, Semaphore, Window
from tests.support.calls import assert_idle
from tests.support.distant import DistantWithLimits
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


@pytest.fixture(params=[None, 0.01], ids=["in memory", "distant"])
def on(request):
    return lambda name: {"name": name, "backend": request.param and DistantWithLimits(request.param)}


async def flood(tenants, *, count, gap, timeout, hold):
    """Return the numbers of the requests that were served, in order, and the errors of the others."""
    served, errors = [], []

    async def call(number):
        await asyncio.sleep(number * gap)
        try:
            async with tenants("flooded", timeout=timeout):
                served.append(number)
                await asyncio.sleep(hold)
        except AcquireTimeout as error:
            errors.append(error)

    await asyncio.gather(*map(call, range(count)))
    return served, errors


@pytest.mark.parametrize(("rivals", "least"), [(0, 120), (3, 35)])
async def test_it_still_gets_most_of_its_turns_in_order(on, rivals, least):
    outer = Semaphore(1, **on("outer"))
    tenants = Limiter(Window(10**9, per=60), within=outer, **on("tenants"))

    async def keep_busy(tenant):
        while True:
            async with tenants(tenant):
                await asyncio.sleep(0.1)

    others = [asyncio.create_task(keep_busy(tenant)) for tenant in range(1, rivals + 1) for _ in range(2)]
    # In these 20 seconds the outer has 200 turns.
    served, errors = await flood(tenants, count=2000, gap=0.01, timeout=2, hold=0.1)
    assert len([number for number in served if number > 100]) >= least
    assert served == sorted(served)
    assert collections.Counter(error.name for error in errors) == {"outer": 2000 - len(served)}
    for other in others:
        other.cancel()
    await asyncio.sleep(1)
    await assert_idle(tenants)


async def test_those_that_outlast_a_pause_are_served(on):
    outer = Limiter(**on("outer"))
    await outer.pause(GLOBAL, 14.05)
    served, _ = await flood(Limiter(within=outer, **on("tenants")), count=200, gap=0.1, timeout=10, hold=0)
    # The first 41 cannot. A few more lose their turn to the backlog's catching up.
    assert served == list(range(served[0], 200))
    assert served[0] <= 46
