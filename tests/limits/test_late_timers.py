"""Dating an admission from when it was due must never turn into a burst."""

import asyncio

import pytest

from keyedlock import Bucket, Limiter, Reservoir
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = pytest.mark.usefixtures("no_errors_logged")


@on_virtual_clock
@pytest.mark.parametrize(
    "rate",
    [Bucket(1000, per=1), lambda key: Bucket(1000, per=1), Reservoir(1, every=0.001)],
    ids=["bucket", "bucket per tenant", "reservoir"],
)
async def test_a_late_timer_admits_no_more_than_was_due(rate):
    limiter = Limiter(rate)
    tasks = [asyncio.create_task(limiter.acquire("k")) for _ in range(100)]
    await until_blocked()
    asyncio.get_running_loop().stall(0.0055)
    await until_blocked()
    assert 2 <= sum(task.done() for task in tasks) <= 6
    await asyncio.gather(*tasks)
