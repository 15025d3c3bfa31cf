"""What a key has left, and which rate stood in the way."""

import asyncio
import pickle
from random import Random

import pytest

from keyedlock import (
    AcquireTimeout,
    Bucket,
    Limiter,
    MemoryBackend,
    Quota,
    RateUsage,
    Reservoir,
    Usage,
    Window,
)
from keyedlock._admission import window
from keyedlock.redis import RedisBackend
from tests.support.calls import echo
from tests.support.remote import until_waiting

HOUR = 3600
RATES = (
    Window(10, per=HOUR),
    Bucket(1, per=HOUR, burst=20),
    Reservoir(30),
    Reservoir(40, every=HOUR, per_call=True),
    Quota(50, "month"),
)


async def test_usage_follows_what_was_spent_in_the_order_of_the_rates(connect):
    limiter, other = (Limiter(*RATES, name="n", backend=connect()) for _ in range(2))
    fresh = (await limiter.usage("k")).rates
    assert [(each.rate, each.limit, each.remaining) for each in fresh] == [
        (rate, n, n) for rate, n in zip(RATES, range(10, 60, 10), strict=True)
    ]
    assert [each.resets_in is None for each in fresh] == [True, True, True, True, False]
    await other.run("k", echo, cost=4)
    used = (await limiter.usage("k")).rates
    assert [each.remaining for each in used] == [6, 16, 26, 39, 46]
    assert [each.resets_in for each in used[:4]] == pytest.approx([HOUR, 4 * HOUR, None, HOUR], abs=60)


async def test_a_debt_shows_as_nothing_left(connect):
    limiter = Limiter(*RATES[:3], RATES[4], name="n", backend=connect())
    await (await limiter.acquire()).settle(1000)
    assert {each.remaining for each in (await limiter.usage()).rates} == {0}


async def test_usage_stores_nothing(redis_server, prefix):
    rates, memory = (*RATES, Reservoir(1, refill=2, every=60)), MemoryBackend()
    limiter = Limiter(*rates, name="n", backend=memory)
    await limiter.usage("k")
    assert not memory.keyspace("n", print).keys
    async with RedisBackend(redis_server.url, prefix=prefix) as backend:
        await Limiter(*rates, name="n", backend=backend).usage("k")
    hashes = [key for part in ("state", "kept") for key in redis_server.call("KEYS", f"{prefix}:*:{part}")]
    assert hashes
    assert not [field for key in hashes for field in redis_server.call("HKEYS", key) if "'k'" in field]


def test_the_headers_name_each_rate():
    rates = [
        RateUsage(Window(500, per=60, per_call=True), 500, 499, 59.2),
        RateUsage(Bucket(5, per=0.5, burst=2), 2, 2, None),
        RateUsage(Quota(10**15, "month"), 10**15, 0, 86_400),
        RateUsage(Reservoir(7), 7, 3, None),
        RateUsage(Reservoir(9), 9, 9, None),
    ]
    assert Usage(tuple(rates)).headers() == {
        "RateLimit-Policy": '"window-60s-calls";q=500;w=60, "bucket-0.5s";q=10;w=1, '
        '"quota-month";q=999999999999999, "reservoir";q=7, "reservoir+";q=9',
        "RateLimit": '"window-60s-calls";r=499;t=60, "bucket-0.5s";r=2, "quota-month";r=0;t=86400, '
        '"reservoir";r=3, "reservoir+";r=9',
    }
    assert Usage(()).headers() == {}


@pytest.mark.parametrize("timeout", [0, 0.3])
@pytest.mark.parametrize("is_behind_another", [False, True])
@pytest.mark.parametrize("slowest", [Window(1, per=HOUR), Reservoir(1), Quota(1, "month")])
async def test_a_timeout_names_the_slowest_rate(connect, slowest, timeout, is_behind_another):
    limiter = Limiter(Window(100, per=1), slowest, Bucket(1, per=0.01), name="n", backend=connect())
    await limiter.run("k", echo)
    ahead = [limiter.submit("k", echo) for _ in range(is_behind_another)]
    await until_waiting(limiter, len(ahead))
    with pytest.raises(AcquireTimeout) as caught:
        await limiter.acquire("k", timeout=timeout)
    assert caught.value.rate == pickle.loads(pickle.dumps(caught.value)).rate == slowest
    for each in ahead:
        each.cancel()


@pytest.mark.parametrize("obstacle", ["slots", "pause"])
async def test_a_timeout_for_another_reason_names_no_rate(connect, obstacle):
    limiter = Limiter(Window(100, per=1), concurrency=1, name="n", backend=connect())
    await (limiter.acquire("k") if obstacle == "slots" else limiter.pause("k", 60))
    with pytest.raises(AcquireTimeout) as caught:
        await limiter.acquire("k", timeout=0)
    assert caught.value.rate is None


async def test_status_says_how_long_the_head_has_waited(connect):
    limiter, clock = Limiter(concurrency=1, name="n", backend=connect()), asyncio.get_running_loop().time
    async with limiter("k"):
        assert (await limiter.status("k")).longest_wait is None
        before = clock()
        waiter = limiter.submit("k", echo)
        await until_waiting(limiter, 1)
        await asyncio.sleep(0.05)
        assert 0.045 <= (await limiter.status("k")).longest_wait <= clock() - before
    await waiter


def test_a_window_in_many_blocks_answers_as_a_plain_list_would(monkeypatch):
    monkeypatch.setattr(window, "_BLOCK_SIZE", 3)
    random, rate = Random(1), Window(60, per=40)
    meter, log, now = window.WindowMeter(rate), [], 0
    for _ in range(3000):
        now += random.choices([0, 1, 7, 50], [20, 70, 9, 1])[0]
        log = [entry for entry in log if entry[0] + rate.per > now and entry[1]]
        cost = random.choice([0, 1, 2, 30, 60])
        times = [at + rate.per for at, drawn in log for _ in range(drawn)]
        excess = len(times) + cost - rate.n
        assert meter.ready_at(cost, now) == (times[excess - 1] if excess > 0 else float("-inf"))
        if log and random.random() < 0.2:
            entry = random.choice(log)
            amount = random.randint(1, entry[1])
            meter.refund(amount, entry[0], now)
            entry[1] -= amount
        elif cost < 3:
            meter.draw(cost, now, now)
            log.append([now, cost])
