"""An application that fills its executor, its client's pool or its loop, or that sends bursts."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time

import pytest
import redis.asyncio

from keyedlock import AcquireTimeout, BackendUnavailable, KeyedLock, Limiter, UniqueJobs
from keyedlock.commands import CommandQueue
from tests.support.calls import echo
from tests.support.remote import LEASE, soon, until_waiting
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def full_executor():
    loop, done = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(2))
    calls = [loop.run_in_executor(None, done.wait) for _ in range(4)]
    try:
        yield
    finally:
        done.set()
        await asyncio.gather(*calls)


@contextlib.contextmanager
def slow_turns(seconds):
    """Other work takes that long in every turn of the loop."""
    loop = asyncio.get_running_loop()

    def hog():
        nonlocal handle
        time.sleep(seconds)
        handle = loop.call_soon(hog)

    handle = loop.call_soon(hog)
    try:
        yield
    finally:
        handle.cancel()


async def test_a_full_executor_delays_neither_connecting_nor_renewing(connect, proxy):
    backend = connect(f"redis://localhost:{proxy.port}", lease=2 * LEASE, unavailable_after=1)
    async with full_executor(), KeyedLock(name="n", backend=backend)("k") as hold:
        proxy.cut()
        await UniqueJobs(name="n", backend=backend).claim("k", "job")
        await CommandQueue(name="q", backend=backend).enqueue("render")
        await asyncio.sleep(2.2 * LEASE)
        assert not hold.lost


@pytest.mark.parametrize("kind", ["server", "cluster"])
async def test_a_burst_of_claims_and_commands_needs_nothing_of_the_clients_pool(request, connect, kind):
    if kind == "cluster":
        url = request.getfixturevalue("redis_cluster").url
        client = redis.asyncio.RedisCluster.from_url(url, max_connections=2)
    else:
        client = redis.asyncio.from_url(request.getfixturevalue("redis_url"), max_connections=2)
    async with contextlib.aclosing(client):
        backend = connect(client, unavailable_after=1)
        jobs, queue = UniqueJobs(name="n", backend=backend), CommandQueue(name="q", backend=backend)
        await asyncio.gather(*(jobs.claim(key, "job") for key in range(5000)))
        assert len(set(await asyncio.gather(*(queue.enqueue("render") for _ in range(1000))))) == 1000
        await backend.aclose()


async def test_everything_together_takes_three_connections(connect, proxy, start):
    backend = connect(proxy.url)
    lock = KeyedLock(name="n", backend=backend)
    queues = [CommandQueue(name=f"q{number}", backend=backend) for number in range(5)]
    for queue in queues:

        @queue.handler("claim")
        async def claim(command):
            await UniqueJobs(name="n", backend=backend).claim(command.id, "job")

        start(queue.serve())
    await asyncio.gather(*(lock.run(number % 50, asyncio.sleep, 0) for number in range(500)))
    for queue in queues:
        await soon(queue.result(await queue.enqueue("claim")))
    assert proxy.accepted == 3
    await asyncio.gather(*(queue.aclose() for queue in queues))


async def test_a_hold_survives_a_loop_whose_every_turn_takes_a_fifth_of_the_lease(new_lock):
    lease = 2 * LEASE
    async with new_lock(lease=lease)("k") as hold:
        with slow_turns(lease / 5):
            await asyncio.sleep(2 * lease)
    assert not hold.lost


async def test_a_slow_loop_is_not_taken_for_an_outage_at_first_use(connect, redis_server):
    backend = connect(f"redis://localhost:{redis_server.port}", unavailable_after=0.5)
    lock, jobs = KeyedLock(name="n", backend=backend), UniqueJobs(name="n", backend=backend)
    with slow_turns(0.15):
        assert await asyncio.gather(lock.run("k", echo, "ran"), jobs.claim("k", "job")) == ["ran", None]


async def test_a_timeout_on_a_slow_loop_does_not_blame_the_server(new_lock):
    async with new_lock()("k"):
        with slow_turns(0.1), pytest.raises(AcquireTimeout) as caught:
            await new_lock().acquire("k", timeout=0.5)
    assert not isinstance(caught.value, BackendUnavailable)


async def test_a_burst_on_one_key_costs_the_others_a_few_round_trips(connect, proxy):
    backend = connect(proxy.url)
    lock, limiter = KeyedLock(name="n", backend=backend), Limiter(concurrency=1, name="hot", backend=backend)
    await asyncio.gather(*(lock.run(key, echo) for key in range(160)))
    proxy.delay(0.01)
    async with limiter("k"):
        burst = [limiter.submit("k", echo) for _ in range(20_000)]
        await asyncio.gather(*(lock.run(key, echo) for key in range(160)))
        # The burst needs a hundred round trips.
        assert (await Limiter(concurrency=1, name="hot", backend=connect()).status("k")).waiting < 5000
        for job in burst:
            job.cancel()


async def test_an_exit_need_not_wait_for_its_release(connect, new_lock, proxy):
    backend, other = connect(proxy.url, confirm_release=False, lease=600), new_lock()
    async with KeyedLock(name="n", backend=backend)("k"):
        waiter = other.submit("k", echo)
        await until_waiting(other, 1)
        proxy.hold()
    await eventually(lambda: b"leave" in proxy.held())
    closing = asyncio.ensure_future(backend.aclose())
    await other.status("k")
    assert not closing.done()
    assert not waiter.done()
    proxy.deliver()
    await soon(asyncio.gather(closing, waiter))
