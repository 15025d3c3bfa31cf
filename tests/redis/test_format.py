"""What format v1 stored still opens. `format_v1.json` is a dump of a real server, and must never be edited.

The process that made it died holding one key, and its token counters were then set far ahead of the clock.
"""

import json
import zlib
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pytest

from keyedlock import GLOBAL, AcquireTimeout, Bucket, KeyedLock, Limiter, Reservoir, Window
from keyedlock.redis import RedisBackend

YEARS = 90 * 365 * 86_400
HOUR = 3600
SECOND = 1_000_000
TEXT = "('n','k')"
SHARD = f"keyedlock:v1:{{{zlib.crc32(TEXT.encode()) % 16}}}"


def primitives(backend, on_event=None):
    return SimpleNamespace(
        credit=Limiter(Reservoir(10), name="credit", backend=backend),
        quota=Limiter(Reservoir(5, refill=9, every=YEARS), name="quota", backend=backend),
        window=Limiter(Window(10, per=YEARS), name="window", backend=backend),
        bucket=Limiter(Bucket(1, per=YEARS, burst=6), name="bucket", backend=backend),
        lock=KeyedLock(name="lock", backend=backend, on_event=on_event),
    )


@pytest.fixture
async def stored(own_redis):
    with own_redis.client() as client:
        for key, value in json.loads(Path(__file__).with_name("format_v1.json").read_text()).items():
            if "hash" in value:
                client.hset(
                    key, mapping={field: bytes.fromhex(data) for field, data in value["hash"].items()}
                )
            else:
                client.zadd(key, value["zset"])
    async with RedisBackend(own_redis.url) as backend:
        events = []
        yield SimpleNamespace(**vars(primitives(backend, events.append)), events=events)


@pytest.mark.parametrize(
    ("name", "key", "left"),
    [
        ("credit", "ada", 7),
        ("credit", ("tenant", 7), 15),
        ("quota", UUID(int=1), 3),
        ("window", b"\0}", 4),
        ("bucket", GLOBAL, 2),
        ("window", "😀", 0),
    ],
)
async def test_rates_and_pauses_go_on_from_what_was_stored(stored, name, key, left):
    limiter = getattr(stored, name)
    holds = [await limiter.try_acquire(key) for _ in range(20)]
    assert sum(hold is not None for hold in holds) == left


async def test_a_dead_holder_is_reaped_and_tokens_go_on_from_the_counter(stored):
    async with stored.lock(42, timeout=30) as hold:
        assert hold.fencing_token == 5 * 10**15 + 1
    assert [event.key for event in stored.events if event.kind == "reaped"] == [42]


async def test_a_listed_first_fill_moves_to_a_new_period(own_redis):
    with own_redis.client() as client:
        client.eval(
            "redis.call('HSET', KEYS[1], 'f' .. ARGV[1], cmsgpack.pack({['r9000000000.0'] = true}), "
            "'rr9000000000.0 ' .. ARGV[1], "
            "cmsgpack.pack({level = 3, began = 1, refill = 1, has_moved = true}))",
            1,
            f"{SHARD}:kept",
            TEXT,
        )
    async with RedisBackend(own_redis.url) as backend:
        limiter = Limiter(lambda key: Reservoir(10, refill=1, every=YEARS), name="n", backend=backend)
        assert (await limiter.usage("k")).rates[0].remaining == 3


class Records:
    """The records of the shard of `TEXT`."""

    def __init__(self, server):
        self._call = server.call

    def now(self):
        seconds, microseconds = self._call("TIME")
        return int(seconds) * SECOND + int(microseconds)

    def read(self, field):
        """Numbers keep only 14 digits."""
        script = "return cjson.encode(cmsgpack.unpack(redis.call('HGET', KEYS[1], ARGV[1])))"
        return json.loads(self._call("EVAL", script, 1, f"{SHARD}:state", field))

    def update(self, field, **values):
        script = """
            local record = cmsgpack.unpack(redis.call('HGET', KEYS[1], ARGV[1]))
            for name, value in pairs(cjson.decode(ARGV[2])) do record[name] = value end
            redis.call('HSET', KEYS[1], ARGV[1], cmsgpack.pack(record))
        """
        self._call("EVAL", script, 1, f"{SHARD}:state", field, json.dumps(values))

    def tickets(self):
        """Return their fields, the oldest first."""
        return sorted(field for field in self._call("HKEYS", f"{SHARD}:state") if field.startswith("t"))


@pytest.fixture
def records(own_redis):
    return Records(own_redis)


@pytest.fixture
async def limiter(own_redis):
    async with RedisBackend(own_redis.url) as backend:
        yield Limiter(Bucket(100, per=HOUR, burst=100), name="n", backend=backend)


async def test_what_a_key_has_learnt_and_its_tally_are_written_as_in_format_v1(limiter, records):
    holds = [await limiter.acquire("k", cost=cost) for cost in (1, 1, 5)]
    await holds[1].observe(10, HOUR)
    await holds[0].observe(20, 2 * HOUR, per_call=False, refill=2)
    await holds[0].back_off(HOUR)

    def from_now(seconds):
        return pytest.approx(records.now() + seconds * SECOND, abs=60 * SECOND)

    first, second, third = (pytest.approx(hold.fencing_token, abs=100) for hold in holds)
    key = records.read(f"k{TEXT}")
    assert key["learnt"] == {
        "slowdown": {
            "low": 0.5,
            "since": from_now(HOUR),
            "span": 300 * SECOND,
            "token": third,
            "next_start": from_now(HOUR / 2),
            "starts": 1,
            "discount": 1,
        },
        "calls": {"left": 9, "at": from_now(0), "ends_at": from_now(HOUR), "token": second, "refill": 0},
        "cost": {
            "left": 14,
            "at": from_now(0),
            "ends_at": from_now(2 * HOUR),
            "token": first,
            "refill": 2e-6,
        },
    }
    assert key["tally"] == [2, 6, from_now(0)]
    counts = [(each.get("calls"), each.get("spent")) for each in map(records.read, records.tickets())]
    assert counts == [(None, None), (1, None), (2, 6)]


async def retry_after(limiter, cost=1):
    with pytest.raises(AcquireTimeout) as caught:
        await limiter.acquire("k", cost=cost, timeout=0)
    return pytest.approx(caught.value.retry_after, abs=60)


async def test_a_stored_slowdown_goes_on(limiter, records):
    hold, now = await limiter.acquire("k", cost=2), records.now()
    times = {"since": now - 5 * HOUR * SECOND, "span": 10 * HOUR * SECOND, "next_start": now + HOUR * SECOND}
    slowdown = {"low": 2**-8, "token": hold.fencing_token, "starts": 3, "discount": 0.5, **times}
    records.update(f"k{TEXT}", learnt={"slowdown": slowdown})
    await hold.back_off()  # It was under way, so it changes nothing.
    assert (await limiter.usage("k")).slowed == pytest.approx(1 - 2**-7, abs=1e-4)
    assert await retry_after(limiter) == HOUR
    await hold.settle(3)
    assert records.read(f"k{TEXT}")["learnt"]["slowdown"]["discount"] == 0.625


@pytest.mark.parametrize(("kind", "cost", "hours"), [("calls", 2, 1), ("cost", 2, 2), ("cost", 9, 3)])
async def test_a_stored_observation_goes_on(limiter, records, kind, cost, hours):
    await limiter.pause("k", HOUR / 2)
    now, hour = records.now(), HOUR * SECOND
    observation = {"left": 0, "at": now, "ends_at": now + 3 * hour, "token": 1, "refill": 1 / hour}
    records.update(f"k{TEXT}", learnt={kind: observation})
    assert await retry_after(limiter, cost) == hours * HOUR


async def test_a_stored_tally_is_taken_off_an_observation(limiter, records):
    hold = await limiter.acquire("k")
    [ticket] = records.tickets()
    records.update(f"k{TEXT}", tally=[7, 50, 1])
    records.update(ticket, calls=4, spent=20)
    await hold.observe(10, HOUR)
    await hold.observe(100, HOUR, per_call=False)
    learnt = records.read(f"k{TEXT}")["learnt"]
    assert (learnt["calls"]["left"], learnt["cost"]["left"]) == (10 - 3, 100 - 30)
