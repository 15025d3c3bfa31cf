"""Callers that nest keys in opposite orders."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from keyedlock import (
    AcquireTimeout,
    Deadlock,
    HoldLost,
    KeyedLock,
    Limiter,
    MemoryBackend,
    ReadWriteLock,
    Semaphore,
    blocking,
)
from tests.deadlock.helpers import TIME_LIMITS, enter, kinds, nest
from tests.support.loops import on_every_loop, on_virtual_clock


def crosswise(one, other, **options):
    barrier = asyncio.Barrier(2)
    return nest(one("a"), other("b", **options), barrier), nest(other("b"), one("a"), barrier)


@on_virtual_clock
@pytest.mark.parametrize(
    "make", [KeyedLock, lambda: Semaphore(1), lambda: Limiter(concurrency=1), lambda: ReadWriteLock().write]
)
async def test_one_request_of_a_circle_raises_by_default(make):
    primitive = make()
    assert set(await kinds(*crosswise(primitive, primitive))) == {"entered", Deadlock}


@on_every_loop
async def test_a_circle_through_two_objects_of_one_name_raises(backend):
    one, other = (KeyedLock(name="accounts", backend=backend) for _ in range(2))
    barrier = asyncio.Barrier(2)
    asks = nest(one("a"), one("b"), barrier), nest(other("b"), other("a"), barrier)
    assert set(await kinds(*asks)) == {"entered", Deadlock}


@on_virtual_clock
async def test_a_circle_through_an_object_for_each_request_raises():
    backend, barrier = MemoryBackend(), asyncio.Barrier(20)

    def request(key):
        return KeyedLock(name="accounts", backend=backend)(key % 20)

    results = await kinds(*(nest(request(key), request(key + 1), barrier) for key in range(20)))
    assert (results.count(Deadlock), results.count("entered")) == (1, 19)


def test_threads_in_a_circle_through_two_objects_raise(store):
    barrier, backend = threading.Barrier(2), store.backend()

    def transfer(first, second):
        lock = blocking.KeyedLock(name="accounts", backend=backend)
        with lock(first):
            barrier.wait()
            with lock(second):
                pass

    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(transfer, *keys) for keys in ("ab", "ba")]
    blocking.close(backend)
    assert {type(future.exception()) for future in futures} == {Deadlock, type(None)}


@on_virtual_clock
async def test_a_circle_that_a_requests_timeout_ends_does_not_raise():
    lock = KeyedLock()
    assert await kinds(*crosswise(lock, lock, timeout=20)) == [AcquireTimeout, "entered"]


@on_virtual_clock
@pytest.mark.parametrize("on_lost", ["cancel", "continue"])
async def test_a_circle_that_max_hold_ends_does_not_raise(on_lost):
    results = await kinds(*crosswise(KeyedLock(max_hold=20, on_lost=on_lost), KeyedLock()))
    assert results == [HoldLost if on_lost == "cancel" else "entered", "entered"]


@on_virtual_clock
async def test_max_hold_of_a_block_around_the_circle_ends_it_too():
    lock = KeyedLock()
    first, second = crosswise(lock, lock)
    assert await kinds(KeyedLock(max_hold=20).run("k", lambda: first), second) == [HoldLost, "entered"]


@on_virtual_clock
@pytest.mark.parametrize("limit", TIME_LIMITS)
async def test_a_circle_that_a_callers_timeout_ends_does_not_raise(limit):
    lock = KeyedLock()
    first, second = crosswise(lock, lock)
    assert await kinds(limit(first, 20), second) == [TimeoutError, "entered"]


@on_virtual_clock
async def test_the_timeout_of_a_bystander_does_not_hide_a_circle():
    lock = KeyedLock()
    results = await kinds(*crosswise(lock, lock), asyncio.wait_for(enter(lock("a")), 20))
    assert set(results[:2]) == {"entered", Deadlock}
    assert results[2] == "entered"


@on_virtual_clock
async def test_a_hold_that_another_task_is_going_to_release_makes_no_circle():
    lock, barrier = KeyedLock(reentrant=True), asyncio.Barrier(2)

    async def release_later(hold):
        await asyncio.sleep(20)
        await hold.release()

    async def hand_over():
        releaser = asyncio.create_task(release_later(await lock.acquire("a")))
        await barrier.wait()
        await enter(lock("b"))
        await releaser

    assert await kinds(hand_over(), nest(lock("b"), lock("a"), barrier)) == [None, "entered"]
