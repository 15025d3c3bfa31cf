"""The rates' promises, to the exact moment."""

import asyncio
from datetime import timedelta

import pytest

from keyedlock import AcquireTimeout, Bucket, Limiter, Reservoir, Window
from tests.support.calls import clock, echo, hold_for, spawn
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


async def times(limiter, *costs):
    return await asyncio.gather(*[limiter.submit("k", clock, cost=cost) for cost in costs])


@pytest.mark.parametrize(
    ("rates", "costs", "expected"),
    [
        ([Window(2, per=timedelta(minutes=1))], [1] * 5, [0, 0, 60, 60, 120]),
        ([Window(5, per=1)], [3, 3, 1, 5], [0, 1, 1, 2]),
        ([Bucket(4, per=1)], [1] * 4, [0, 0.25, 0.5, 0.75]),
        ([Bucket(1, per=1, burst=3)], [1, 1, 1, 1, 3], [0, 0, 0, 1, 4]),
        ([Reservoir(2, every=3)], [1] * 5, [0, 0, 3, 3, 6]),
        ([Reservoir(1, refill=5, every=1)], [1] * 12, [0] + [1] * 5 + [2] * 5 + [3]),
        ([Reservoir(0, refill=2, every=1)], [1] * 3, [1, 1, 2]),
        ([Window(2, per=1, per_call=True), Window(10, per=5)], [1, 1, 8, 1], [0, 0, 1, 5]),
        ([Window(3, per=1), Window(2, per=1)], [1] * 3, [0, 0, 1]),
    ],
)
async def test_admission_times(rates, costs, expected):
    assert await times(Limiter(*rates), *costs) == expected


async def test_no_second_holds_more_than_the_window_allows():
    admitted = await times(Limiter(Window(100, per=1)), *[1] * 1000)
    assert admitted == [n // 100 for n in range(1000)]


async def test_a_window_slides():
    limiter = Limiter(Window(2, per=10))
    await times(limiter, 1)
    await asyncio.sleep(9)
    assert await times(limiter, 1, 1, 1) == [9, 10, 19]


@pytest.mark.parametrize("rate", [Bucket(2, per=2, burst=2), Reservoir(2, every=1), Window(2, per=1)])
async def test_a_rest_saves_up_no_more_than_the_limit(rate):
    limiter = Limiter(rate)
    await times(limiter, 1)
    await asyncio.sleep(100)
    assert await times(limiter, 1, 1, 1) == [100, 100, 101]


async def test_a_stall_does_not_become_a_burst():
    limiter = Limiter(Bucket(1, per=1))
    admitted = await spawn(times(limiter, 1, 1, 1))
    asyncio.get_running_loop().stall(50)
    assert await admitted == pytest.approx([0, 50, 51], abs=0.011)


async def test_a_costly_request_goes_in_its_turn_among_cheap_ones():
    limiter = Limiter(Bucket(1, per=1, burst=5))
    await times(limiter, 5)
    costly, cheap = limiter.submit("k", clock, cost=5), []
    for _ in range(8):
        cheap.append(limiter.submit("k", clock))
        await asyncio.sleep(1)
    assert await asyncio.gather(costly, *cheap) == list(range(5, 14))


@pytest.mark.parametrize("rate", [Window(3, per=1), Bucket(9, per=1, burst=3), Reservoir(3, every=1)])
async def test_a_cost_above_the_limit_is_refused_at_once_and_spends_nothing(rate):
    limiter = Limiter(Reservoir(3), rate)
    with pytest.raises(ValueError, match="never fit"):
        limiter("k", cost=4)
    assert await times(limiter, 3) == [0]


async def test_a_rate_is_drawn_when_the_slot_comes_free():
    limiter = Limiter(Bucket(1, per=1), concurrency=1)
    assert await asyncio.gather(*(hold_for(limiter(), seconds) for seconds in (5, 0, 0))) == [0, 5, 6]


@pytest.mark.parametrize(
    ("rate", "expected"), [(Window(2, per=1), 1), (Bucket(1, per=1, burst=2), 4), (Reservoir(2, every=1), 2)]
)
async def test_a_debt_is_waited_out_and_settled_once(rate, expected):
    limiter = Limiter(rate)
    async with limiter("k") as hold:
        await hold.settle(5)
    with pytest.raises(RuntimeError, match="already settled"):
        await hold.settle(0)
    assert await times(limiter, 1) == [expected]


@pytest.mark.parametrize("rate", [Bucket(2, per=2, burst=2), Reservoir(2, every=1), Window(2, per=1)])
async def test_a_refund_that_time_has_made_already_is_not_made_twice(rate):
    limiter = Limiter(rate)
    hold = await limiter.acquire("k", cost=2)
    await asyncio.sleep(10)
    await times(limiter, 2)
    await hold.settle(0)
    assert await times(limiter, 1) == [11]


async def test_a_pause_can_grow_but_not_shrink():
    limiter = Limiter()
    await limiter.pause("k", 5)
    waiter = limiter.submit("k", clock)
    await limiter.pause("k", timedelta(seconds=8))
    await limiter.pause("k", 1)
    with pytest.raises(AcquireTimeout) as caught:
        await limiter.acquire("k", timeout=3)
    assert (caught.value.retry_after, await waiter) == (5, 8)


async def test_a_newcomer_is_tracked_though_its_arrival_turns_the_last_waiter_away():
    limiter = Limiter(Reservoir(5, refill=2, every=1))
    await limiter.run("k", echo)
    await limiter.pause("k", 2)
    doomed = limiter.submit("k", echo, cost=4)
    asyncio.get_running_loop().stall(3)
    async with limiter("k"):
        assert isinstance(doomed.exception(), ValueError)
        assert limiter.is_active("k")
    assert now() == 3


@pytest.mark.parametrize(("rest", "expected"), [(0, [0, 0, 0, 1]), (1, [1, 1, 1, 2]), (3, [3, 3, 3, 4])])
async def test_a_late_refund_fills_a_bucket_as_if_the_cost_had_been_right(rest, expected):
    limiter = Limiter(Bucket(1, per=1, burst=5))
    hold = await limiter.acquire("k", cost=3)
    await asyncio.sleep(rest)
    await times(limiter, 2)
    await hold.settle(0)
    assert await times(limiter, 1, 1, 1, 1) == expected


async def test_a_bucket_refunds_most_of_a_long_burst_and_never_more():
    limiter = Limiter(Bucket(1, per=1000, burst=5000))
    holds = [await asyncio.sleep(0.01, await limiter.acquire("k", cost=100)) for _ in range(50)]
    for hold in holds:
        await hold.settle(20)
    assert await limiter.try_acquire("k", cost=4001) is None
    assert await limiter.try_acquire("k", cost=3200) is not None
