"""Rates of one kind and period go on from what was spent, however their list changes."""

import pytest

from keyedlock import Bucket, Limiter, Quota, Reservoir, Window

RATES = {
    "window": lambda n, per=3600: Window(n, per=per),
    "quota": lambda n, per=3600: Quota(n, "week" if per == 3600 else "month"),
    # The loosest refills at once, so that its meter soon says nothing of what the others have spent.
    "bucket": lambda n, per=3600: Bucket(10**9 if n == 100 else n, per=per, burst=n),
    "reservoir": lambda n, per=3600: Reservoir(n, every=per),
    "first fill": lambda n, per=3600: Reservoir(n, refill=n - 1, every=per),
    "credit": lambda n: Reservoir(n),
}


@pytest.fixture(params=["live", "fixed"])
def limiter_of(request, connect):
    backend = connect()
    if request.param == "live":
        return lambda rates: Limiter(lambda key: rates, name="n", backend=backend)
    return lambda rates: Limiter(*rates, name="n", backend=backend)


async def admitted(limiter, most=8):
    for count in range(most):
        if (hold := await limiter.try_acquire("k")) is None:
            return count
        await hold.release()
    return most


async def remaining(limiter):
    return [each.remaining for each in (await limiter.usage("k")).rates]


@pytest.mark.parametrize("rate", RATES.values(), ids=RATES)
@pytest.mark.parametrize(
    "lists",
    [
        ([4], [100, 4], [4]),
        ([4], [4, 100], [100, 4]),
        ([100, 4], [4], [100, 4]),
        ([100, 4], [4, 100], [4]),
        ([100, 50, 4], [4], [50, 100, 4]),
    ],
    ids=str,
)
async def test_a_rate_keeps_its_count_wherever_it_is_listed(limiter_of, rate, lists):
    first, second, third = (limiter_of([rate(n) for n in amounts]) for amounts in lists)
    assert await admitted(first, 2) == 2
    assert min(await remaining(second)) == 2
    assert [await admitted(second, 1), await admitted(third)] == [1, 1]


@pytest.mark.parametrize("kind", ["window", "quota", "bucket"])
@pytest.mark.parametrize("amounts", [(9, 4), (4, 9)])
async def test_a_stricter_twin_goes_on_from_what_was_spent(limiter_of, kind, amounts):
    await admitted(limiter_of([RATES[kind](9)]), 3)
    both = limiter_of([RATES[kind](n) for n in amounts])
    assert await remaining(both) == [n - 3 for n in amounts]
    assert await admitted(both) == 1


@pytest.mark.parametrize("rate", RATES.values(), ids=RATES)
async def test_a_looser_rate_keeps_its_own_count_when_a_stricter_twin_goes(limiter_of, rate):
    both = limiter_of([rate(9), rate(4)])
    assert await admitted(both) == 4
    assert await remaining(both) == [5, 0]
    assert await admitted(limiter_of([rate(9)])) == 5


async def test_a_quick_bucket_does_not_owe_what_its_slow_twin_does(limiter_of):
    limiter = limiter_of([Bucket(1, per=3600, burst=6), Bucket(10**9, per=3600, burst=2)])
    await admitted(limiter, 5)
    assert await remaining(limiter) == [1, 2]


@pytest.mark.parametrize("kind", ["window", "quota", "bucket", "reservoir", "first fill"])
async def test_a_later_twin_carries_over_to_a_new_period(connect, kind):
    plan = {"k": [RATES[kind](100), RATES[kind](4)]}
    limiter = Limiter(plan.get, name="n", backend=connect())
    await admitted(limiter, 3)
    plan["k"] = RATES[kind](4, 7200)
    assert await admitted(limiter) == 1


async def test_first_fills_with_one_refill_are_told_apart(limiter_of):
    large, small = (Reservoir(n, refill=1, every=3600) for n in (100, 4))
    await admitted(limiter_of([large, small]), 3)
    assert await admitted(limiter_of([small])) == 1
