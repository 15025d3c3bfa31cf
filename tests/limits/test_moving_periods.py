"""A period that is new on every request, to the exact moment."""

import asyncio

import pytest

from keyedlock import Bucket, Limiter, MemoryBackend, Reservoir, Window
from tests.support.calls import clock
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


async def test_a_delay_that_grows_spaces_each_request_by_the_delay_of_the_last():
    delay, times = {"k": 1.0}, []
    limiter = Limiter(lambda host: Bucket(1, per=delay[host]))
    for _ in range(4):
        times.append(await limiter.run("k", clock))
        delay["k"] *= 1.1
    assert times == pytest.approx([0, 1, 2.1, 3.31])


async def test_a_window_until_midnight_admits_its_n():
    limiter, admitted = Limiter(lambda key: Window(5, per=86_400 - now())), 0
    for _ in range(300):
        admitted += await limiter.try_acquire("k") is not None
        await asyncio.sleep(1)
    assert admitted == 5


@pytest.mark.parametrize(
    "rate", [Window, lambda n, per: Bucket(1, per=per, burst=n), lambda n, per: Reservoir(n, every=per)]
)
async def test_a_key_keeps_a_few_meters_and_is_forgotten_in_the_end(rate):
    backend = MemoryBackend()
    limiter = Limiter(lambda key: rate(5, per=1000 - now()), name="n", backend=backend)
    for _ in range(300):
        await limiter.try_acquire("k")
        await asyncio.sleep(1)
    keys = backend.keyspace("n", on_reaped=None).keys
    assert len(keys["k"].meters) <= 5 + 1
    await asyncio.sleep(300 * 1000)
    assert not keys


async def test_a_key_keeps_one_meter_for_a_reservoir_with_a_first_fill():
    backend, admitted = MemoryBackend(), 0
    limiter = Limiter(lambda key: Reservoir(5, refill=1, every=1000 - now()), name="n", backend=backend)
    for _ in range(300):
        admitted += await limiter.try_acquire("k") is not None
        await asyncio.sleep(1)
    assert admitted == 5
    assert len(backend.keyspace("n", on_reaped=None).keys["k"].meters) == 1


async def test_the_time_before_a_change_passes_under_the_old_period():
    plan = {"k": Reservoir(5, refill=1, every=10)}
    limiter = Limiter(plan.get)
    await limiter.run("k", clock)
    await asyncio.sleep(25)
    plan["k"] = Reservoir(5, refill=1, every=13)
    assert [await limiter.run("k", clock) for _ in range(3)] == pytest.approx([25, 33, 46])


@pytest.mark.parametrize("slower", [1.1, 2, 4, 5, 8, 20])
@pytest.mark.parametrize("changes_after", [1, 3, 10])
@pytest.mark.parametrize(
    "rates",
    [
        lambda factor: [Window(5, per=factor), Window(10, per=10 * factor)],
        lambda factor: [Bucket(5, per=factor, burst=5), Bucket(10, per=10 * factor, burst=10)],
        lambda factor: Reservoir(2, every=10 * factor),
        lambda factor: Reservoir(5, refill=2, every=10 * factor),
        lambda factor: Reservoir(1, refill=3, every=10 * factor),
    ],
    ids=["windows", "buckets", "reservoir", "first fill", "small first fill"],
)
async def test_longer_periods_admit_nobody_sooner(rates, changes_after, slower):
    async def starts(factor):
        times = []
        limiter = Limiter(lambda key: rates(factor if len(times) >= changes_after else 1))
        for _ in range(25):
            times.append(await limiter.run("k", clock))
        return [time - times[0] for time in times]

    for unchanged, changed in zip(await starts(1), await starts(slower), strict=True):
        assert changed >= unchanged - 1e-6
