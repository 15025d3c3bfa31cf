"""What format v1 stored still opens. `format_v1.json` is a dump of a real server, and must never be edited.

The process that made it died holding one key, and its token counters were then set far ahead of the clock.
"""

import json
import zlib
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pytest

from keyedlock import GLOBAL, Bucket, KeyedLock, Limiter, Reservoir, Window
from keyedlock.redis import RedisBackend

YEARS = 90 * 365 * 86_400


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
    text = "('n','k')"
    with own_redis.client() as client:
        client.eval(
            "redis.call('HSET', KEYS[1], 'f' .. ARGV[1], cmsgpack.pack({['r9000000000.0'] = true}), "
            "'rr9000000000.0 ' .. ARGV[1], "
            "cmsgpack.pack({level = 3, began = 1, refill = 1, has_moved = true}))",
            1,
            f"keyedlock:v1:{{{zlib.crc32(text.encode()) % 16}}}:kept",
            text,
        )
    async with RedisBackend(own_redis.url) as backend:
        limiter = Limiter(lambda key: Reservoir(10, refill=1, every=YEARS), name="n", backend=backend)
        assert (await limiter.usage("k")).rates[0].remaining == 3
