"""A live rate that changes its period goes on from what was spent."""

import asyncio

import pytest

from keyedlock import GLOBAL, AcquireTimeout, Bucket, Limiter, Quota, Reservoir, Window
from tests.support.calls import echo
from tests.support.remote import soon, until_waiting

ZONES = ["UTC", "Europe/Paris", "Asia/Tokyo"]

# Each allows `n`, and has another period at each step.
RATES = {
    "window": lambda n, step: Window(n, per=3600 * 1.1**step),
    "shrinking window": lambda n, step: Window(n, per=3600 - step),
    "bucket": lambda n, step: Bucket(1, per=3600 * 1.1**step, burst=n),
    "reservoir": lambda n, step: Reservoir(n, every=3600 - step),
    "first fill": lambda n, step: Reservoir(n, refill=1, every=3600 - step),
    "small first fill": lambda n, step: Reservoir(n, refill=n + 9, every=3600 * 1.1**step),
    "quota": lambda n, step: Quota(n, "month" if step else "week", ZONES[step % 3]),
}
every_rate = pytest.mark.parametrize("rate", RATES.values(), ids=RATES)


@pytest.fixture
def plan():
    return {}


@pytest.fixture
def limiter(connect, plan):
    return Limiter(plan.get, name="n", backend=connect())


async def is_admitted(limiter, cost=1):
    try:
        await limiter.run("k", echo, cost=cost, timeout=0)
    except AcquireTimeout:
        return False
    return True


async def remaining(limiter):
    return [each.remaining for each in (await limiter.usage("k")).rates]


@every_rate
async def test_a_new_period_for_each_request_still_limits(limiter, plan, rate):
    admitted = []
    for step in range(8):
        plan["k"] = rate(3, step)
        admitted.append(await is_admitted(limiter))
    assert admitted == [True] * 3 + [False] * 5


@every_rate
async def test_a_new_period_from_another_process_admits_no_waiter(limiter, plan, connect, rate):
    plan["k"] = rate(1, 0)
    await limiter.run("k", echo)
    waiter = limiter.submit("k", echo)
    await until_waiting(limiter, 1)
    await Limiter(lambda key: rate(1, 1), name="n", backend=connect()).refresh("k")
    assert (await limiter.status("k")).waiting == 1
    waiter.cancel()


@every_rate
async def test_usage_shows_what_would_carry_over(limiter, plan, rate):
    plan["k"] = rate(5, 0)
    await limiter.run("k", echo, cost=3)
    plan["k"] = rate(5, 1)
    assert await remaining(limiter) == [2]
    plan["k"] = rate(5, 0)
    assert await remaining(limiter) == [2]


@pytest.mark.parametrize("kind", RATES)
@pytest.mark.parametrize("cost", [1, 7])
async def test_a_hold_from_before_the_change_is_settled_on_the_new_period(limiter, plan, kind, cost):
    plan["k"] = RATES[kind](10, 0)
    async with limiter("k", cost=4) as hold:
        plan["k"] = RATES[kind](10, 1)
        await limiter.run("k", echo, cost=2)
        await hold.settle(cost)
    # These have taken over the level, and cannot tell whose draws it was made of.
    assert await remaining(limiter) == [8 - (max(4, cost) if kind in ("bucket", "reservoir") else cost)]


async def test_credit_that_is_added_under_a_new_period_joins_what_was_left(limiter, plan):
    plan["k"] = Reservoir(5, every=3600)
    await limiter.run("k", echo, cost=4)
    plan["k"] = Reservoir(5, every=7200)
    await limiter.add("k", 2)
    assert [await is_admitted(limiter, cost) for cost in (4, 3)] == [False, True]


@pytest.mark.parametrize("refills", [(5, 1), (1, 5)])
async def test_a_reservoir_that_gains_or_loses_a_first_fill_keeps_its_level(limiter, plan, refills):
    plan["k"] = Reservoir(5, refill=refills[0], every=3600)
    await limiter.run("k", echo, cost=4)
    plan["k"] = Reservoir(5, refill=refills[1], every=7200)
    assert [await is_admitted(limiter) for _ in range(2)] == [True, False]


async def test_a_first_fill_is_gone_after_its_period(limiter, plan):
    plan["k"] = Reservoir(10, refill=1, every=0.001)
    for _ in range(11):
        await soon(limiter.run("k", echo))
    plan["k"] = Reservoir(10, refill=1, every=3600)
    assert sum([await is_admitted(limiter) for _ in range(10)]) <= 1


async def test_each_of_several_first_fills_follows_its_own_period(limiter, plan):
    for step in range(3):
        rates = [Reservoir(10, refill=1, every=600 + step), Reservoir(100, refill=1, every=9000 + step)]
        plan["k"] = rates[:: (-1) ** step]
        await limiter.run("k", echo)
    assert await remaining(limiter) == [7, 97]


async def test_a_grant_that_is_never_used_is_refunded_under_the_new_period(connect, plan):
    outer = Limiter(concurrency=1)
    limiter = Limiter(plan.get, name="n", backend=connect(), within=outer)
    plan["k"] = Reservoir(10, refill=1, every=3600)
    async with limiter("k", cost=2):
        waiter = limiter.submit("k", echo, cost=3)
        await until_waiting(outer, 1, GLOBAL)
        plan["k"] = Reservoir(10, refill=1, every=7200)
        await limiter.add("k", 1)
        waiter.cancel()
        await until_waiting(outer, 0, GLOBAL)
    assert await remaining(limiter) == [10 - 2 + 1]


async def test_a_shorter_period_admits_a_waiter(limiter, plan):
    plan["k"] = Window(1, per=3600)
    await limiter.run("k", echo)
    waiter = limiter.submit("k", echo)
    await until_waiting(limiter, 1)
    plan["k"] = Window(1, per=0.01)
    await limiter.refresh("k")
    await soon(waiter)


async def test_each_of_several_rates_keeps_its_own_count(limiter, plan):
    plan["k"] = [Window(10, per=600, per_call=True), Window(10, per=600), Window(100, per=9000)]
    await limiter.run("k", echo, cost=4)
    plan["k"] = [Window(100, per=9000), Window(10, per=700), Window(10, per=700, per_call=True), Quota(10)]
    await limiter.run("k", echo, cost=2)
    # The longer window cannot tell that it has counted the shorter one's admissions already.
    assert await remaining(limiter) == [100 - 6 - 4, 4, 8, 8]


async def test_a_long_log_carries_over_whole(limiter, plan):
    plan["k"] = Window(150, per=3600)
    holds = [await limiter.acquire("k") for _ in range(150)]
    plan["k"] = Window(150, per=7200)
    assert not await is_admitted(limiter)
    await holds[75].settle(0)
    assert await remaining(limiter) == [1]
    await asyncio.gather(*(hold.release() for hold in holds))
    plan["k"] = Window(150, per=0.001)
    await soon(limiter.run("k", echo, cost=150))


async def test_fixed_limits_keep_a_count_of_their_own(limiter, plan, connect):
    fixed = Limiter(Window(2, per=3600), name="n", backend=connect())
    await fixed.run("k", echo)
    plan["k"] = Window(2, per=7200)
    assert [await is_admitted(each) for each in (limiter, limiter, fixed, fixed)] == [
        True,
        False,
        True,
        False,
    ]


async def test_fixed_limits_beside_a_moving_period_get_only_one_more_first_fill(limiter, plan, connect):
    fixed, admitted = Limiter(Reservoir(2, refill=1, every=3600), name="n", backend=connect()), 0
    for step in range(1, 9):
        admitted += await is_admitted(fixed)
        plan["k"] = Reservoir(2, refill=1, every=3600 + (-1) ** step * step)
        admitted += await is_admitted(limiter)
    assert admitted == 4


async def test_a_day_does_not_take_over_what_a_month_has_spent(limiter, plan):
    plan["k"] = Quota(1000, "month")
    await limiter.run("k", echo, cost=500)
    plan["k"] = Quota(100, "day")
    assert await remaining(limiter) == [100]


@pytest.mark.parametrize("rate", [Window, Bucket, lambda n, per: Reservoir(n, every=per)])
async def test_an_hour_is_remembered_after_a_moment_of_a_short_period(limiter, plan, rate):
    plan["k"] = rate(1, per=3600)
    assert await is_admitted(limiter)
    plan["k"] = rate(1, per=0.001)
    await soon(limiter.run("k", echo))
    plan["k"] = rate(1, per=3600)
    assert not await is_admitted(limiter)


async def test_credit_that_fixed_limits_add_can_be_spent_under_live_ones(limiter, plan, connect):
    plan["k"] = Reservoir(2, every=3600)
    await limiter.run("k", echo, cost=2)
    await Limiter(plan["k"], name="n", backend=connect()).add("k", 1)
    assert [await is_admitted(limiter) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("kind", ["shrinking window", "bucket", "reservoir", "first fill"])
async def test_many_periods_at_once_count_each_request(limiter, plan, kind):
    admitted, n = 0, 50
    for step in range(n + 10):
        plan["k"] = RATES[kind](n, step)
        admitted += await is_admitted(limiter)
    assert admitted == n


def test_a_new_loop_goes_on_from_what_carried_over(plan):
    limiter, admitted = Limiter(plan.get), []
    for per in 3600, 7200, 7200:
        plan["k"] = Window(1, per=per)
        admitted.append(asyncio.run(is_admitted(limiter)))
    assert admitted == [True, False, False]
