"""The in-process primitives beside the libraries that do the same work."""

import asyncio
import gc
import random
import time
import tracemalloc
import weakref

import pytest
from aiolimiter import AsyncLimiter
from asyncio_keyed_lock import AsyncioKeyedLock
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from keyedlock import GLOBAL, Bucket, KeyedLock, Limiter, MemoryBackend, otel


def in_new_loop(measure, *args):
    return lambda: asyncio.run(measure(*args))


def traced_bytes():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def user_keys(count):
    return [f"user-{number}" for number in range(count)]


async def rate_of_blocks(keys, make_lock):
    lock = make_lock()
    began = time.perf_counter()
    for key in keys:
        async with lock(key):
            pass
    return len(keys) / (time.perf_counter() - began)


async def rate_with_a_timeout(keys, make_lock):
    lock = make_lock()
    began = time.perf_counter()
    for key in keys:
        async with lock(key, timeout=5):
            pass
    return len(keys) / (time.perf_counter() - began)


async def rate_of_guarded_calls(keys, make_lock):
    @make_lock().guard(key="user")
    async def guarded(user):
        pass

    began = time.perf_counter()
    for key in keys:
        await guarded(key)
    return len(keys) / (time.perf_counter() - began)


async def rate_in_hundreds(keys, make_start):
    """`start(key)` returns a task or a future, and 100 of them are under way at a time."""
    start = make_start()
    began = time.perf_counter()
    for first in range(0, len(keys), 100):
        await asyncio.gather(*[start(key) for key in keys[first : first + 100]])
    return len(keys) / (time.perf_counter() - began)


def test_fresh_keys(compare):
    keys = user_keys(100_000)

    async def weak_dictionary():
        # Inline, as its users write it: a wrapper would cost it a call.
        locks = weakref.WeakValueDictionary()
        began = time.perf_counter()
        for key in keys:
            async with locks.setdefault(key, asyncio.Lock()):
                pass
        return len(keys) / (time.perf_counter() - began)

    rates = compare.run(
        ours=in_new_loop(rate_of_blocks, keys, KeyedLock),
        peer=in_new_loop(rate_of_blocks, keys, AsyncioKeyedLock),
        weak=in_new_loop(weak_dictionary),
    )
    work = "100,000 fresh keys: rate against"
    for goal in (1.5, 2):
        compare.ratio(
            f"{work} asyncio-keyed-lock", rates["ours"], rates["peer"], unit="holds/s", at_least=goal
        )
    compare.ratio(
        f"{work} a WeakValueDictionary of asyncio.Lock",
        rates["ours"],
        rates["weak"],
        unit="holds/s",
        at_least=1,
    )


OPTIONS = {
    "timeout=5": (rate_with_a_timeout, KeyedLock, 1.4),
    "a shared MemoryBackend": (rate_of_blocks, lambda: KeyedLock(name="a", backend=MemoryBackend()), 1.5),
    "guard": (rate_of_guarded_calls, KeyedLock, 1.1),
    "max_hold=30": (rate_of_blocks, lambda: KeyedLock(max_hold=30), 1),
    "an empty on_event": (rate_of_blocks, lambda: KeyedLock(on_event=lambda event: None), 1),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_fresh_keys_with_an_option(compare, option):
    keys, (measure, make_lock, goal) = user_keys(30_000), OPTIONS[option]
    rates = compare.run(
        ours=in_new_loop(measure, keys, make_lock), peer=in_new_loop(rate_of_blocks, keys, AsyncioKeyedLock)
    )
    work = f"Fresh keys with {option}: rate against a plain hold of asyncio-keyed-lock"
    compare.ratio(work, rates["ours"], rates["peer"], unit="holds/s", at_least=goal)


def test_a_task_for_each_hold(compare):
    keys = user_keys(20_000)

    def in_tasks(make_lock):
        lock = make_lock()

        async def hold(key):
            async with lock(key):
                pass

        return lambda key: asyncio.create_task(hold(key))

    rates = compare.run(
        ours=in_new_loop(rate_in_hundreds, keys, lambda: in_tasks(KeyedLock)),
        peer=in_new_loop(rate_in_hundreds, keys, lambda: in_tasks(AsyncioKeyedLock)),
    )
    work = "A new task for each hold, 100 at a time: rate against asyncio-keyed-lock"
    compare.ratio(work, rates["ours"], rates["peer"], unit="holds/s", at_least=1.4)


def test_submit(compare):
    keys = user_keys(20_000)

    async def nothing():
        pass

    def submitting():
        lock = KeyedLock()
        return lambda key: lock.submit(key, nothing)

    rates = compare.run(
        ours=in_new_loop(rate_in_hundreds, keys, submitting),
        bare=in_new_loop(rate_in_hundreds, keys, lambda: lambda key: asyncio.create_task(nothing())),
    )
    work = "submit, 100 at a time: rate against as many bare tasks"
    compare.ratio(work, rates["ours"], rates["bare"], unit="jobs/s", at_least=0.5)


def test_metrics(compare):
    keys = user_keys(10_000)

    def new_provider():
        return MeterProvider(metric_readers=[InMemoryMetricReader()], shutdown_on_exit=False)

    def measured_lock():
        return KeyedLock(name="users", on_event=otel.metrics(meter_provider=new_provider()))

    def records_alone():
        meter = new_provider().get_meter("benchmark")
        waits, holds = meter.create_histogram("waits"), meter.create_histogram("holds")
        acquired = {"keyedlock.name": "users", "keyedlock.outcome": "acquired"}
        released = {"keyedlock.name": "users", "keyedlock.outcome": "released"}
        began = time.perf_counter()
        for _ in keys:
            waits.record(1e-6, acquired)
            holds.record(1e-6, released)
        return len(keys) / (time.perf_counter() - began)

    rates = compare.run(ours=in_new_loop(rate_of_blocks, keys, measured_lock), alone=records_alone)
    work = "Fresh keys with otel.metrics(): rate against the SDK's two histogram records alone"
    compare.ratio(work, rates["ours"], rates["alone"], unit="holds/s", at_least=0.67)


def test_one_hot_key(compare):
    tasks, holds_each = 1_000, 20

    async def through_key(lock):
        for _ in range(holds_each):
            async with lock("hot"):
                await asyncio.sleep(0)

    async def through_bare_lock(lock):
        for _ in range(holds_each):
            async with lock:
                await asyncio.sleep(0)

    async def rate(worker, make_lock):
        lock = make_lock()
        began = time.perf_counter()
        await asyncio.gather(*(worker(lock) for _ in range(tasks)))
        return tasks * holds_each / (time.perf_counter() - began)

    rates = compare.run(
        ours=in_new_loop(rate, through_key, KeyedLock),
        peer=in_new_loop(rate, through_key, AsyncioKeyedLock),
        bare=in_new_loop(rate, through_bare_lock, asyncio.Lock),
    )
    work = "One key, 1,000 tasks: rate against"
    compare.ratio(f"{work} asyncio-keyed-lock", rates["ours"], rates["peer"], unit="holds/s", at_least=1)
    compare.ratio(f"{work} a bare asyncio.Lock", rates["ours"], rates["bare"], unit="holds/s", at_least=0.9)


def test_cancelling_waiters(compare):
    async def time_to_cancel(wait):
        tasks = [asyncio.create_task(wait()) for _ in range(50_000)]
        await asyncio.sleep(0)
        random.Random(0).shuffle(tasks)
        gc.collect()
        began = time.perf_counter()
        for task in tasks:
            task.cancel()
        await asyncio.sleep(0)  # Each cancelled task is already scheduled, so all end before this resumes.
        elapsed = time.perf_counter() - began
        assert all(task.cancelled() for task in tasks)
        return elapsed * 1000

    async def ours():
        lock = KeyedLock()

        async def wait():
            async with lock("hot"):
                pass

        async with lock("hot"):
            return await time_to_cancel(wait)

    async def park():
        await asyncio.get_running_loop().create_future()

    times = compare.run(rounds=3, ours=in_new_loop(ours), bare=in_new_loop(time_to_cancel, park))
    work = "Cancelling 50,000 waiters in random order: time against tasks on bare futures"
    compare.ratio(work, times["ours"], times["bare"], unit="ms", at_most=3)


def test_memory_per_held_key(compare):
    keys = user_keys(10_000)

    async def bytes_per_task(enter):
        async def hold(key):
            async with enter(key):
                await asyncio.get_running_loop().create_future()

        tracemalloc.start()
        try:
            tasks = [asyncio.create_task(hold(key)) for key in keys]
            await asyncio.sleep(0)
            return traced_bytes() / len(tasks)
        finally:
            tracemalloc.stop()

    def beyond_the_task(make_lock):
        """Each key is held by a task of its own, so what the lock keeps per task is counted too."""
        nothing = NoLock()
        return asyncio.run(bytes_per_task(make_lock())) - asyncio.run(bytes_per_task(lambda key: nothing))

    async def acquired():
        lock, holds = KeyedLock(), [None] * len(keys)
        tracemalloc.start()
        try:
            for index, key in enumerate(keys):
                holds[index] = await lock.acquire(key)
            return traced_bytes() / len(keys)
        finally:
            tracemalloc.stop()

    sizes = compare.run(
        rounds=1,
        blocks=lambda: beyond_the_task(KeyedLock),
        peer=lambda: beyond_the_task(AsyncioKeyedLock),
        acquired=in_new_loop(acquired),
    )
    detail = f"asyncio-keyed-lock: {min(sizes['peer']):,.0f} bytes"
    for goal in (600, 400):
        work = "Memory per held key, each in a block of its own task"
        compare.figure(work, sizes["blocks"], unit="bytes", at_most=goal, detail=detail)
    compare.figure("Memory per held key, through acquire()", sizes["acquired"], unit="bytes", at_most=400)


class NoLock:
    async def __aenter__(self):
        pass

    async def __aexit__(self, *error):
        pass


def test_memory_left_by_a_million_keys(compare):
    async def kilobytes_left():
        lock = KeyedLock()
        tracemalloc.start()
        try:
            for key in range(1_000_000):
                async with lock(key):
                    pass
            return traced_bytes() / 1000
        finally:
            tracemalloc.stop()

    left = compare.run(rounds=1, ours=in_new_loop(kilobytes_left))
    compare.figure("Memory left after a million keys", left["ours"], unit="KB", at_most=100)


def test_bucket_delivers_its_rate(compare):
    rate, pause = 5_000, 0.4

    async def percent_delivered():
        limiter, times = Limiter(Bucket(rate, per=1)), []

        async def call():
            async with limiter():
                times.append(time.monotonic())

        # The queue fills during a pause, so that making the tasks is not part of the second that is timed.
        opens = time.monotonic() + pause
        await limiter.pause(GLOBAL, pause)
        await asyncio.gather(*(call() for _ in range(rate + 1)))
        return 100 / (times[-1] - opens)

    shares = compare.run(rounds=3, ours=in_new_loop(percent_delivered))
    work = "Bucket(5000, per=1) with a full queue"
    compare.figure(work, shares["ours"], unit="% of its rate", at_least=97, at_most=100)


def test_uncontended_limiter(compare):
    calls, plenty = 50_000, 10**9

    async def ours():
        limiter = Limiter(Bucket(plenty, per=1, burst=plenty))
        began = time.perf_counter()
        for _ in range(calls):
            async with limiter():
                pass
        return (time.perf_counter() - began) / calls * 1e6

    async def peer():
        limiter = AsyncLimiter(plenty, 1)
        began = time.perf_counter()
        for _ in range(calls):
            async with limiter:
                pass
        return (time.perf_counter() - began) / calls * 1e6

    times = compare.run(ours=in_new_loop(ours), peer=in_new_loop(peer))
    work = "Uncontended Limiter with one Bucket: time against aiolimiter"
    compare.ratio(work, times["ours"], times["peer"], unit="µs", at_most=2)
