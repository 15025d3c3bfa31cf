"""How a key slows and recovers, on a virtual clock. The parity tests hold the other backends to this."""

import asyncio
import itertools
from random import Random

import pytest

from keyedlock import Bucket, Limiter, MemoryBackend, Quota, Window
from tests.support.calls import clock, hold_for
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


async def times(limiter, count, **options):
    return await asyncio.gather(*[limiter.submit("k", clock, **options) for _ in range(count)])


async def back_off(limiter, retry_after=None, **options):
    async with limiter("k", **options) as hold:
        await hold.back_off(retry_after)


async def test_starts_are_halved_after_the_pause_and_whole_ten_seconds_later():
    limiter = Limiter(Bucket(100, per=1))
    await back_off(limiter, retry_after=30)
    starts = await times(limiter, 900)
    in_each_second = [sum(second <= start < second + 1 for start in starts) for second in range(30, 42)]
    assert starts[0] == 30
    assert in_each_second[1] == pytest.approx(50, abs=1)
    assert in_each_second == sorted(in_each_second, key=lambda count: count // 5)
    assert in_each_second[-2:] == pytest.approx([100, 100], abs=1)


async def test_fewer_go_at_once_and_slots_come_back_with_no_release():
    limiter = Limiter(concurrency=8)
    holds = [await limiter.acquire("k") for _ in range(8)]
    await holds[0].back_off()
    for hold in holds:
        await hold.release()
    began = await asyncio.gather(*(hold_for(limiter("k"), 60) for _ in range(9)))
    assert max(began[:4]) < 0.2 < 6 < began[4]
    assert began[7:] == pytest.approx([10, 60], abs=0.2)


async def test_a_key_with_one_slot_and_no_rate_is_slowed_too():
    limiter = Limiter(concurrency=1)
    for _ in range(10):
        await back_off(limiter)
    starts = await times(limiter, 8)
    assert starts[-1] - starts[-2] == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("limits", [{"concurrency": 800}, {"rates": [Window(500, per=1)]}])
async def test_a_service_that_is_down_gets_a_call_every_few_seconds_and_is_then_found_again(limits):
    limiter = Limiter(*limits.get("rates", []), concurrency=limits.get("concurrency"))
    probes = []
    while now() < 120:
        await back_off(limiter)
        probes.append(now())
    assert all(1 < later - earlier < 5 for earlier, later in itertools.pairwise(probes[-20:]))
    await asyncio.sleep(10)
    assert (await limiter.usage("k")).slowed == 0


@pytest.mark.parametrize("call_lasts", [0.5, 5, 20])
async def test_few_calls_are_probes_however_long_a_call_lasts(call_lasts):
    limiter, random, running, refused = Limiter(concurrency=80), Random(1), set(), []

    async def caller():
        while now() < 200 * call_lasts:
            async with limiter("k") as hold:
                refused.append(len(running) == 16)
                if refused[-1]:
                    await hold.back_off()
                    continue
                running.add(hold)
                await asyncio.sleep(call_lasts * random.uniform(0.5, 1.5))
                running.remove(hold)

    await asyncio.gather(*(caller() for _ in range(20)))
    assert sum(refused) < 0.02 * len(refused)
    assert len(refused) > 0.85 * 16 * 200


@pytest.mark.parametrize(
    ("rates", "spacing"), [([Window(100, per=1), Window(100, per=60)], 0.02), ([], 0.04)]
)
async def test_a_long_budget_does_not_set_the_pace(rates, spacing):
    limiter = Limiter(Window(1000, per=86_400), Quota(1000), *rates)
    await back_off(limiter)
    starts = await times(limiter, 20)
    assert starts[-1] - starts[-2] == pytest.approx(spacing, abs=0.001)


async def test_the_pace_follows_the_cost():
    limiter = Limiter(Window(6000, per=60, per_call=True), Window(60_000, per=60))
    await back_off(limiter)
    first, second = await times(limiter, 2, cost=500)
    assert second - first == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("call_lasts", [0.01, 3])
@pytest.mark.parametrize("estimate", [0, 1, 50, 100, 500, 1600])
async def test_the_pace_follows_the_real_cost_whatever_the_estimate(estimate, call_lasts):
    limiter, spent = Limiter(Window(120_000, per=60), concurrency=1000), []
    await back_off(limiter, cost=600)  # Half of 2,000 a second, for most of 300 s.

    async def caller():
        while now() < 80:
            async with limiter("k", cost=estimate) as hold:
                await asyncio.sleep(call_lasts)
                await hold.settle(100)
                spent.append(100 * (20 < now() <= 80))

    await asyncio.gather(*(caller() for _ in range(45)))
    # With no real estimate, long calls go in a burst, and their debts are known only once they have ended.
    least = 500 if estimate <= 1 and call_lasts > 1 else 900
    assert least < sum(spent) / 60 < 1100


async def test_back_offs_end_a_discount_that_exact_estimates_have_outdated():
    limiter = Limiter(Window(120_000, per=60))
    await back_off(limiter, cost=600)
    for _ in range(20):
        async with limiter("k", cost=100) as hold:
            await hold.settle(1)
    for _ in range(10):
        await back_off(limiter, cost=100)
    first, second = await times(limiter, 2, cost=100)
    pace = 2000 * (1 - (await limiter.usage("k")).slowed)
    assert 100 / (second - first) == pytest.approx(pace, rel=0.1)


async def test_a_refused_call_is_tried_again_when_the_service_said_however_large_it_is():
    limiter = Limiter(Window(500, per=60, per_call=True), Window(30_000, per=60))
    await back_off(limiter, retry_after=1, cost=8000)
    assert await times(limiter, 1, cost=8000) == pytest.approx([1])


@pytest.mark.parametrize("settles_first", [False, True])
async def test_refused_calls_that_are_settled_at_nothing_still_slow_the_next(settles_first):
    limiter, probes = Limiter(Window(600_000, per=60)), 0
    while now() < 60:
        async with limiter("k", cost=8000) as hold:
            steps = [hold.back_off, lambda: hold.settle(0)]
            for step in reversed(steps) if settles_first else steps:
                await step()
        probes += 1
    assert probes < 20


async def test_an_observation_holds_until_its_time_and_no_longer():
    limiter = Limiter(Window(100, per=1))
    async with limiter("k") as hold:
        await hold.observe(2, 30)
    assert await times(limiter, 5) == [0, 0, 30, 30, 30]


async def test_what_the_service_refills_is_admitted_as_it_comes():
    limiter = Limiter(Window(100, per=1))
    async with limiter("k") as hold:
        await hold.observe(10, 3, per_call=False, refill=5)
    assert await times(limiter, 6, cost=5) == [0, 0, 1, 2, 3, 3]


async def test_a_grant_that_never_starts_spends_nothing_of_an_observation():
    limiter = Limiter(concurrency=1)
    hold = await limiter.acquire("k")
    await hold.observe(1, 30)
    quitter = asyncio.create_task(limiter.acquire("k"))
    await asyncio.sleep(0)
    await hold.release()
    quitter.cancel()
    assert await times(limiter, 2) == [0, 30]


@pytest.mark.parametrize("end", ["resume", "reset"])
async def test_a_key_whose_long_pause_was_ended_is_forgotten_soon(end):
    backend = MemoryBackend()
    limiter = Limiter(Window(100, per=1), name="n", backend=backend)
    await back_off(limiter, retry_after=86_400)
    await getattr(limiter, end)("k")
    async with limiter("k"):
        assert now() == 0
    await asyncio.sleep(10.1)
    assert not backend.keyspace("n", print).keys


@pytest.mark.parametrize("seed", range(40))
async def test_whatever_is_reported_the_ceiling_holds_all_go_in_and_nothing_stays(seed):
    random, backend = Random(seed), MemoryBackend()
    n, slots = random.choice([3, 20, 200]), random.choice([None, 1, 4])
    rates = random.choice([[], [Window(n, per=1)]])
    limiter = Limiter(*rates, concurrency=slots, name="n", backend=backend)
    starts, inside, quiet_from = [], set(), 0.0

    async def call():
        nonlocal quiet_from
        await asyncio.sleep(random.choice([0, 0, 1, 40]))
        async with limiter("k", cost=(cost := random.randint(0, 3))) as hold:
            starts.append((now(), cost))
            inside.add(hold)
            assert len(inside) <= (slots or len(inside))
            await asyncio.sleep(random.choice([0, 0.01, 2]))
            span = random.choice([0, 0, 0.5, 20])
            if random.random() < refusals:
                await hold.back_off(span)
            if random.random() < 0.3:
                per_call, refill = random.random() < 0.5, random.choice([0, 1e-9, 1e6])
                await hold.observe(random.choice([0, 2, 10**15]), span, per_call, refill=refill)
            quiet_from = max(quiet_from, now() + span)
            assert 0 <= (await limiter.usage("k")).slowed <= 1
            inside.remove(hold)

    refusals = random.choice([0.1, 0.5, 1])
    await asyncio.gather(*(call() for _ in range(80)))
    for index, (first, _) in enumerate(starts if rates else []):
        within = itertools.takewhile(lambda each, first=first: each[0] < first + 1 - 1e-9, starts[index:])
        assert sum(cost for _, cost in within) <= n
    await asyncio.sleep(quiet_from - now() + 300.1)
    assert not backend.keyspace("n", print).keys
