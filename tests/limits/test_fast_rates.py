"""Rates quicker than a round trip, where every admission is dated back."""

import asyncio
import time

import pytest

from keyedlock import Bucket, Limiter, Reservoir
from tests.support.backends import on_servers

pytestmark = on_servers


@pytest.mark.parametrize(
    "rate", [Bucket(5000, per=1), Reservoir(1, every=0.0002)], ids=["bucket", "reservoir"]
)
async def test_dating_back_never_beats_the_rate(connect, rate):
    limiter = Limiter(rate, name="n", backend=connect())
    began = time.monotonic()
    # Each has terms of its own, as each tenant's or each cost's would.
    holds = await asyncio.gather(*(limiter.acquire("k", priority=number) for number in range(400)))
    assert time.monotonic() - began >= 399 / 5000
    # A token is the server's time in microseconds, but the last one may have been booked ahead of its start.
    assert time.time() * 1e6 - min(hold.fencing_token for hold in holds) >= 399 * 200 - 10_000
    await asyncio.gather(*(hold.release() for hold in holds))
