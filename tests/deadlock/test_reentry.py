"""A re-entrant hold that was taken through `wait_for`, which before Python 3.12 runs it in another task."""

import asyncio

import pytest

from keyedlock import AcquireTimeout, KeyedLock, Semaphore
from tests.deadlock.helpers import enter
from tests.support.loops import on_every_loop, on_virtual_clock


@on_every_loop
async def test_a_hold_from_wait_for_can_be_entered_again(backend):
    lock = KeyedLock(name="accounts", backend=backend, reentrant=True)
    hold = await asyncio.wait_for(lock.acquire("k"), 5)
    async with lock("k", timeout=2) as inner:
        assert inner.fencing_token == hold.fencing_token
    await hold.release()
    assert not lock.active_keys


@on_virtual_clock
@pytest.mark.parametrize("within", [None, Semaphore(1)])
async def test_a_hold_that_wait_for_had_to_wait_for_is_the_callers_alone(within, start):
    lock = KeyedLock(reentrant=True, within=within)
    await asyncio.sleep(0, start(lock.run("k", asyncio.sleep, 1)))
    hold = await asyncio.wait_for(asyncio.wait_for(lock.acquire("k"), 5), 10)
    assert await enter(lock("k", timeout=1)) == "entered"
    with pytest.raises(AcquireTimeout):
        await start(enter(lock("k", timeout=1)))
    await hold.release()
    assert not lock.active_keys


@on_virtual_clock
async def test_a_hold_that_was_released_under_wait_for_gives_the_caller_nothing(start):
    lock = KeyedLock(reentrant=True)

    async def take_and_release():
        await (await lock.acquire("k")).release()

    await asyncio.wait_for(take_and_release(), 5)
    await start(lock.acquire("k"))
    with pytest.raises(AcquireTimeout):
        await enter(lock("k", timeout=1))


@on_virtual_clock
async def test_a_hold_that_a_task_gave_to_another_is_not_for_whoever_waits_for_that_task(start):
    lock, holds = KeyedLock(reentrant=True), []

    async def take():
        holds.append(await lock.acquire("k"))

    await asyncio.wait_for(start(take()), 5)
    with pytest.raises(AcquireTimeout):
        await enter(lock("k", timeout=1))
    await holds[0].release()


@on_virtual_clock
async def test_a_caller_that_waits_for_the_hold_of_a_finished_task_is_told_why(caplog, start):
    lock = KeyedLock(reentrant=True)
    hold = await asyncio.create_task(lock.acquire("k"), name="taker")
    waiter = start(enter(lock("k")))
    await asyncio.sleep(100)
    (message,) = caplog.messages
    assert "held by task 'taker'" in message
    assert "has ended" in message
    await hold.release()
    assert await waiter == "entered"
