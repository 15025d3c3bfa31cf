"""How soon an idle replica starts a command. The comparison with SAQ is in saq/test_commands.py."""

import asyncio
import statistics
import time

import redis.asyncio

from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend

SAMPLES = 200
# Both are timed from rest, as a process that has just slept is slower than one in a tight loop.
REST = 0.003


async def enqueue_to_start(url, prefix):
    async with RedisBackend(url, prefix=prefix) as ours, RedisBackend(url, prefix=prefix) as theirs:
        client = CommandQueue(name="idle", backend=ours, retention=5)
        replica = CommandQueue(name="idle", backend=theirs)
        starts = asyncio.Queue()

        @replica.handler("note")
        async def note(command):
            starts.put_nowait(time.perf_counter())

        serving = asyncio.create_task(replica.serve())
        times = []
        for _ in range(SAMPLES):
            await asyncio.sleep(REST)
            began = time.perf_counter()
            await client.enqueue("note")
            times.append(await starts.get() - began)
            await asyncio.sleep(REST)
        await replica.aclose()
        await serving
    return statistics.median(times) * 1e6


async def round_trip(url):
    times = []
    async with redis.asyncio.Redis.from_url(url) as client:
        for _ in range(SAMPLES):
            await asyncio.sleep(REST)
            began = time.perf_counter()
            await client.ping()
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def test_enqueue_to_start_on_an_idle_queue(compare, redis_url, prefix):
    figures = compare.run(
        ours=lambda: asyncio.run(enqueue_to_start(redis_url, prefix)),
        ping=lambda: asyncio.run(round_trip(redis_url)),
    )
    compare.ratio(
        "enqueue to start on an idle queue, against a PING",
        figures["ours"],
        figures["ping"],
        unit="µs",
        at_most=10,
    )
