"""`back_off`, `observe`, `reset` and `resume` on every backend. Rates are so slow that time plays no part."""

import asyncio

import pytest

from keyedlock import (
    GLOBAL,
    AcquireTimeout,
    Bucket,
    KeyedLock,
    Limiter,
    MemoryBackend,
    Quota,
    Reservoir,
    Semaphore,
    Window,
    blocking,
)
from keyedlock.redis import RedisBackend
from keyedlock.testing import override_backend
from tests.support.backends import on_redis
from tests.support.calls import echo
from tests.support.remote import kinds, soon, unplug, until_waiting
from tests.support.waiting import eventually

HOUR = 3600
CEILING = Bucket(100, per=HOUR, burst=100)


def pair(connect, *rates, **options):
    return [Limiter(*rates, name="n", backend=connect(), **options) for _ in range(2)]


async def admitted(limiter, most=20, **options):
    """Return how many requests in a row go in at once."""
    for count in range(most):
        if (hold := await limiter.try_acquire("k", **options)) is None:
            return count
        await hold.release()
    return most


async def slowed(limiter, key="k"):
    return pytest.approx((await limiter.usage(key)).slowed, abs=0.01)


async def test_a_back_off_pauses_and_slows_every_process(connect):
    events = []
    ours, theirs = pair(connect, CEILING, on_event=events.append)
    assert await slowed(theirs) == 0
    async with ours("k") as hold:
        await hold.back_off(retry_after=HOUR)
    with pytest.raises(AcquireTimeout) as caught:
        await theirs.acquire("k", timeout=0)
    assert (caught.value.retry_after, caught.value.rate) == (pytest.approx(HOUR, abs=60), None)
    assert [await slowed(theirs), await slowed(theirs, "other")] == [0.5, 0]
    [event] = [each for each in events if each.kind == "slowed"]
    assert (event.key, event.fencing_token, event.slowed) == ("k", hold.fencing_token, 0.5)


async def test_calls_that_were_under_way_count_once_but_can_lengthen_the_pause(connect):
    events = []
    ours, theirs = pair(connect, CEILING, on_event=events.append)
    first, second, third = [await each.acquire("k") for each in (ours, theirs, ours)]
    await second.back_off()
    await third.release()
    await third.back_off()
    await first.back_off(HOUR)
    assert await slowed(ours) == 0.5
    assert kinds(events).count("slowed") == 1
    with pytest.raises(AcquireTimeout) as caught:
        await ours.acquire("k", timeout=0)
    assert caught.value.retry_after == pytest.approx(HOUR, abs=60)


async def test_a_call_that_began_after_the_last_back_off_counts(connect):
    ours, theirs = pair(connect, CEILING)
    async with ours("k") as hold:
        await hold.back_off(HOUR)
    await ours.resume("k")
    async with theirs("k", timeout=20) as hold:
        await hold.back_off()
    assert await slowed(ours) == 0.55


@pytest.mark.parametrize(("per_call", "remaining", "expected"), [(True, 5, 2), (False, 40, 3)])
async def test_an_observation_counts_what_was_admitted_since_its_call(connect, per_call, remaining, expected):
    ours, theirs = pair(connect, Window(1000, per=HOUR))
    await theirs.run("k", echo, cost=7)
    earlier, hold, later = [await each.acquire("k", cost=7) for each in (theirs, ours, theirs)]
    await theirs.run("k", echo, cost=7)
    await ours.run("k", echo, cost=7)
    await earlier.release()
    await hold.observe(remaining, HOUR, per_call)
    assert await admitted(theirs, cost=6) == expected
    assert await slowed(ours) == (1 if per_call else 0)
    await later.release()


async def test_the_first_holder_of_a_key_with_no_rate_can_observe_too(connect):
    ours, theirs = pair(connect, concurrency=5)
    async with ours("k") as hold:
        assert await admitted(theirs, most=3) == 3
        await hold.observe(5, HOUR)
    assert await admitted(theirs) == 2


async def test_a_later_calls_word_replaces_an_earlier_ones_in_either_order(connect, start):
    ours, theirs = pair(connect, CEILING)
    first, second, third = [await ours.acquire("k") for _ in range(3)]
    await second.observe(0, HOUR)
    await first.observe(50, HOUR)
    waiter = start(theirs.run("k", echo))
    await until_waiting(theirs, 1)
    await third.observe(3, HOUR)
    await soon(waiter)
    assert await admitted(ours) == 2


@pytest.mark.parametrize("rates", [[], [Window(10_000, per=HOUR)]], ids=["no rate", "a rate"])
@pytest.mark.parametrize(("real_cost", "expected"), [(50, 2), (2, 9)])
async def test_settling_a_later_call_corrects_an_observation(backend, rates, real_cost, expected):
    limiter = Limiter(*rates, name="n", backend=backend)
    async with limiter("k", cost=10) as observed:
        await observed.observe(100, HOUR, per_call=False)
    await observed.settle(90)  # The service had counted this one.
    count = 0
    while hold := await limiter.try_acquire("k", cost=10 if real_cost > 10 else 84):
        count += 1
        await hold.settle(real_cost)
        await hold.release()
    assert count == expected


@pytest.mark.parametrize("is_within", [False, True], ids=["alone", "within"])
async def test_settling_a_call_that_gave_no_cost_corrects_an_observation(backend, is_within):
    limiter = Limiter(concurrency=4, name="n", backend=backend)
    if is_within:
        limiter = KeyedLock(name="inner", backend=backend, within=limiter)
    async with limiter("k") as hold:
        await hold.observe(1000, HOUR, per_call=False)
    for _ in range(2):
        async with limiter("k", timeout=0) as hold:
            await hold.settle(500)
    assert await admitted(limiter) == 0


async def test_an_observation_never_raises_the_ceiling(backend):
    limiter = Limiter(Window(3, per=HOUR), name="n", backend=backend)
    async with limiter("k") as hold:
        await hold.observe(1000, HOUR, refill=1000)
    assert await admitted(limiter) == 2


async def test_the_outermost_level_learns(connect):
    provider = Limiter(CEILING, name="provider", backend=connect())
    region = Limiter(CEILING, name="region", backend=connect(), within=provider)
    tenant = Limiter(CEILING, name="tenant", backend=connect(), within=region)
    async with tenant("other") as hold:
        await hold.observe(2, HOUR)
    assert await admitted(tenant) == 2
    await provider.reset(GLOBAL)
    async with tenant("k") as hold:
        await hold.back_off()
    assert [await slowed(tenant), await slowed(region, GLOBAL), await slowed(provider, GLOBAL)] == [0, 0, 0.5]


async def test_reset_forgets_all_but_the_queue_and_prepaid_credit(connect, start):
    rates = [Window(40, per=HOUR), Bucket(1, per=HOUR, burst=40), Quota(40, "month"), Reservoir(100)]
    ours, theirs = pair(connect, *rates, Reservoir(40, refill=5, every=HOUR), concurrency=2)
    for _ in range(39):  # Enough for a window's log to leave its meter.
        await ours.run("k", echo)
    hold = await ours.acquire("k")
    await hold.observe(0, HOUR)
    await hold.back_off(HOUR)
    waiter = start(theirs.acquire("k", cost=3))
    await until_waiting(ours, 1)

    await ours.reset("k")
    admitted_now = await soon(waiter)
    usage = await theirs.usage("k")
    assert ([each.remaining for each in usage.rates], usage.slowed) == ([37, 37, 37, 57, 37], 0)
    assert len((await ours.status("k")).holders) == 2
    await admitted_now.release()
    assert await admitted(ours, most=50) == 37


async def test_resume_ends_a_pause_and_keeps_what_was_spent(connect, start):
    ours, theirs = pair(connect, Window(3, per=HOUR))
    await ours.run("k", echo)
    await ours.pause("k", HOUR)
    waiter = start(theirs.run("k", echo))
    await until_waiting(ours, 1)
    await ours.resume("k")
    await soon(waiter)
    assert await admitted(ours) == 1


async def test_threads_have_all_four(store):
    def use(backend):
        limiter = blocking.Limiter(CEILING, name="n", backend=backend)
        seen = []
        with limiter("k") as hold:
            hold.back_off(HOUR)
            limiter.resume("k")
            seen.append(limiter.usage("k").slowed)
            hold.observe(0, HOUR, refill=1e-6)
            seen.append(limiter.usage("k").slowed)
        limiter.reset("k")
        return [*seen, limiter.usage("k").slowed, limiter.usage("k").rates[0].remaining]

    backend = store.backend()
    try:
        assert await asyncio.to_thread(use, backend) == pytest.approx([0.5, 1, 0, 100], abs=0.01)
    finally:
        await asyncio.to_thread(blocking.close, backend)


@on_redis
async def test_in_an_outage_the_fallback_learns_and_an_earlier_hold_does_not_wait(connect, proxy):
    fallback = Limiter(CEILING)
    backend = connect(proxy.url, unavailable_after=0.1)
    limiter = Limiter(CEILING, name="n", backend=backend, fallback=fallback)
    earlier = await limiter.acquire("k")
    unplug(proxy)
    async with limiter("k") as hold:
        assert hold.is_fallback
        await hold.back_off()
    assert await slowed(fallback) == 0.5
    await earlier.back_off(HOUR)
    await earlier.observe(0, HOUR)


@on_redis
async def test_redis_keeps_nothing_of_a_key_that_has_recovered(backend, redis_server, prefix):
    limiter = Limiter(concurrency=2, name="n", backend=backend)

    def traces():
        with redis_server.client() as client:
            fields = [field for key in client.scan_iter(f"{prefix}*state") for field in client.hkeys(key)]
            due = [each for key in client.scan_iter(f"{prefix}*idle") for each in client.zrange(key, 0, -1)]
        return [each for each in fields + due if "'n'" in str(each)]

    async with limiter("k") as hold:
        await hold.back_off(HOUR)
    assert len(traces()) == 2
    await limiter.reset("k")
    assert traces() == []

    async with limiter("k") as hold:
        await hold.observe(5, HOUR)
    async with limiter("k") as hold:
        await hold.observe(5, 0.01)

    async def is_swept():
        await limiter.status("k")
        return traces() == []

    await eventually(is_swept)


async def test_an_overridden_backend_learns(redis_server):
    backend = RedisBackend(redis_server.url)
    limiter = Limiter(CEILING, name="n", backend=backend)
    with override_backend(backend, MemoryBackend()):
        async with limiter("k") as hold:
            await hold.observe(0, HOUR)
            await hold.back_off(HOUR)
        await limiter.resume("k")
        assert await admitted(limiter) == 0
        await limiter.reset("k")
        assert await admitted(limiter) == 20


@pytest.mark.parametrize(
    ("method", "arguments", "error", "text"),
    [
        ("back_off", [-1], ValueError, "retry_after must be 0 seconds or more"),
        ("back_off", ["120"], TypeError, "retry_after must be seconds"),
        ("back_off", [float("inf")], ValueError, "retry_after must be at most"),
        ("observe", [float("nan"), 1], ValueError, "remaining must be from 0"),
        ("observe", ["3", 1], TypeError, "remaining must be a number"),
        ("observe", [3, float("inf")], ValueError, "resets_in must be at most"),
        ("observe", [3, 1, "tokens"], TypeError, "per_call must be True or False"),
    ],
)
async def test_a_bad_argument_is_named_and_changes_nothing(method, arguments, error, text):
    limiter = Limiter(CEILING)
    async with limiter("k") as hold:
        with pytest.raises(error, match=text):
            await getattr(hold, method)(*arguments)
    assert await admitted(limiter) == 20


async def test_a_hold_that_shares_its_outer_with_other_keys_cannot_speak_for_it():
    async with KeyedLock(within=Semaphore(5), outer_key=str.upper).many("a", "b") as holds:
        for hold in holds.values():
            with pytest.raises(RuntimeError, match="cannot speak for a service"):
                await hold.back_off()
