"""Rates across a link whose round trip is longer than their spacing. A benchmark measures the rate."""

import asyncio
import itertools

import pytest

from keyedlock import Bucket, Limiter, Quota, Reservoir, Window
from tests.support.calls import echo
from tests.support.remote import soon, until_free
from tests.support.waiting import eventually


async def starts_of(limiter, count):
    """Return each job's number, its token, which is when Redis admitted it, and when it started."""
    starts, loop = [], asyncio.get_running_loop()

    async def job(number):
        starts.append((number, limiter.current_hold().fencing_token / 1e6, loop.time()))

    await soon(asyncio.gather(*(limiter.submit("k", job, number) for number in range(count))))
    return starts


RATES = {
    "bucket": [Bucket(100, per=1)],
    "window": [Window(2, per=0.02)],
    "two buckets of one period": [Bucket(200, per=1), Bucket(100, per=1)],
    "two windows of one period": [Window(4, per=0.02), Window(2, per=0.02)],
    "two quotas of one period": [Bucket(100, per=1), Quota(2000, "day"), Quota(1000, "day")],
}


@pytest.mark.parametrize("rates", RATES.values(), ids=RATES)
async def test_one_round_trip_serves_many_turns_of_a_rate_and_none_starts_early(connect, proxy, rates):
    proxy.delay(0.05)
    limiter = Limiter(*rates, name="n", backend=connect(proxy.url))
    await limiter.status("k")
    asked_at = asyncio.get_running_loop().time()
    numbers, admitted, started = zip(*await starts_of(limiter, 100), strict=True)
    assert numbers == tuple(range(100))
    assert sum(later - earlier > 0.001 for earlier, later in itertools.pairwise(admitted)) < 20
    assert all(at - asked_at >= 0.1 + (number - 1) * 0.01 for number, at in enumerate(started))


async def test_a_waiter_that_leaves_while_it_is_booked_spends_nothing(connect, proxy):
    proxy.delay(0.1)
    near, far = (
        Limiter(Bucket(20, per=1), Reservoir(100), name="n", backend=connect(*to)) for to in ([], [proxy.url])
    )
    ran = []

    async def job():
        ran.append(None)

    async def is_booked():
        return len((await near.status("k")).holders) > 5

    jobs = [far.submit("k", job) for _ in range(50)]
    await eventually(is_booked)
    for each in jobs:
        each.cancel()
    await far.wait_all()
    await until_free(near)
    rest = Limiter(Reservoir(100), name="n", backend=connect())
    await rest.run("k", echo, cost=100 - len(ran), timeout=0)
    assert await rest.try_acquire("k") is None


async def test_nothing_that_was_booked_starts_once_a_pause_has_returned(connect, proxy):
    proxy.delay(0.05)
    limiter, ran = Limiter(Bucket(100, per=1), name="n", backend=connect(proxy.url)), []

    async def job():
        ran.append(None)

    jobs = [limiter.submit("k", job) for _ in range(500)]
    await eventually(lambda: len(ran) > 30)
    await limiter.pause("k", 60)
    before = len(ran)
    for _ in range(4):
        await limiter.status("k")
    assert len(ran) == before
    for each in jobs:
        each.cancel()


async def test_nothing_that_another_process_had_booked_starts_once_a_pause_has_returned(connect, proxy):
    near, far = (Limiter(Bucket(50, per=1), name="n", backend=connect(*to)) for to in ([], [proxy.url]))
    await asyncio.gather(near.status("k"), far.status("k"))
    proxy.delay(0.1)
    ran = []

    async def job():
        ran.append(None)

    jobs = [far.submit("k", job) for _ in range(200)]
    await eventually(lambda: len(ran) > 20)
    await near.pause("k", 60)
    before = len(ran)
    for _ in range(2):
        await far.status("k")
    assert len(ran) == before
    for each in jobs:
        each.cancel()
