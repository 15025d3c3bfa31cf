"""What one operation costs with ten times as much already there, in memory and on Redis.

Each case builds up its state untimed, and then times the same number of operations at either size.
"""

import asyncio
import contextlib
import gc
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from keyedlock import KeyedLock, Limiter, Window


@dataclass(frozen=True)
class Place:
    """Where the queues live, and how much work suits it."""

    label: str
    size: int
    operations: int
    open_backend: Callable


@pytest.fixture(params=["memory", "redis"])
def place(request, prefix):
    if request.param == "memory":
        return Place("in memory", 2_000, 5_000, contextlib.nullcontext)
    from keyedlock.redis import RedisBackend

    url = request.getfixturevalue("redis_url")
    return Place("on Redis", 200, 300, lambda: RedisBackend(url, prefix=prefix))


async def time_each(operations, operation):
    gc.collect()
    began = time.perf_counter()
    for number in range(operations):
        await operation(number)
    return (time.perf_counter() - began) / operations * 1e6


async def held_keys(options, size, operations):
    """Take and release a fresh key while `size` others are held."""
    lock = KeyedLock(**options)
    holds = await asyncio.gather(*(lock.acquire(f"held-{number}") for number in range(size)))

    async def cycle(number):
        async with lock(number):
            pass

    cost = await time_each(operations, cycle)
    await asyncio.gather(*(hold.release() for hold in holds))
    return cost


async def waiters(options, size, operations, next_priority=lambda: 0):
    """Hand a key on to the first of `size` waiters, while another joins the queue."""
    lock = KeyedLock(**options)
    admitted, tasks = asyncio.Queue(), set()

    async def wait():
        admitted.put_nowait(await lock.acquire("hot", priority=next_priority()))

    def join():
        task = asyncio.create_task(wait())
        tasks.add(task)
        task.add_done_callback(tasks.remove)

    async def hand_on(_):
        hold = await admitted.get()
        join()
        await hold.release()

    for _ in range(size + 1):
        join()
    async with asyncio.timeout(60):
        while (await lock.status("hot")).waiting < size:
            await asyncio.sleep(0.01)
    cost = await time_each(operations, hand_on)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    while not admitted.empty():
        await admitted.get_nowait().release()
    return cost


async def distinct_priorities(options, size, operations):
    """As `waiters`, with no two priorities alike, and newcomers landing all along the queue."""
    arrivals, chance = itertools.count(), random.Random(0)
    # The upward drift keeps high numbers from piling up, which would leave every newcomer at the head.
    return await waiters(options, size, operations, lambda: next(arrivals) + chance.random() * size)


async def window_size(options, size, operations):
    """Be admitted by a window that already remembers `size` admissions."""
    limiter = Limiter(Window(size + operations, per=600), **options)

    async def call(_):
        async with limiter():
            pass

    # One after another, as admissions of one instant could share a record.
    for number in range(size):
        await call(number)
    return await time_each(operations, call)


@pytest.mark.parametrize("case", [held_keys, waiters, distinct_priorities, window_size])
def test_ten_times_as_much(compare, place, case):
    names = (f"{case.__name__}-{number}" for number in itertools.count())

    async def cost_at(size):
        async with place.open_backend() as backend:
            return await case({"name": next(names), "backend": backend}, size, place.operations)

    small, large = place.size, place.size * 10
    costs = compare.run(
        rounds=3, small=lambda: asyncio.run(cost_at(small)), large=lambda: asyncio.run(cost_at(large))
    )
    work = f"Ten times the {case.__name__.replace('_', ' ')} ({small:,} to {large:,}), {place.label}: cost"
    compare.ratio(work, costs["large"], costs["small"], unit="µs", at_most=2)
