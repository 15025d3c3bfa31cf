"""Holders that seem to wait for ever, while a task that is still running can end the wait."""

import asyncio
import contextlib

import pytest

from keyedlock import KeyedLock, Semaphore
from tests.deadlock.helpers import enter, is_deadlock, outcomes
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock

REQUESTS = {
    "plain": lambda: KeyedLock(),
    "reentrant": lambda: KeyedLock(reentrant=True),
    "within": lambda: KeyedLock(within=Semaphore(5)),
}


@pytest.fixture(params=REQUESTS)
def lock(request):
    return REQUESTS[request.param]()


@pytest.fixture(params=["one", "many"])
def ask(request, lock):
    return (lambda: lock("k")) if request.param == "one" else (lambda: lock.many("j", "k"))


async def test_another_task_may_release_a_blocks_hold(lock):
    async def parent():
        async def commit():
            await asyncio.sleep(20)
            await hold.release()

        async with lock("k") as hold:
            committing = asyncio.create_task(commit())
            entered = await asyncio.create_task(enter(lock("k")))
        await committing
        return entered

    assert await outcomes(parent()) == ["entered"]


async def test_another_task_may_close_the_stack_that_has_the_block(lock, ask):
    async def work(stack):
        async with stack:
            await asyncio.sleep(20)

    async def parent():
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(ask())
            working = asyncio.create_task(work(stack.pop_all()))
        entered = await asyncio.create_task(enter(lock("k")))
        await working
        return entered

    assert await outcomes(parent()) == ["entered"]


async def test_another_task_may_read_the_rest_of_a_generator_that_holds_the_key(lock, ask):
    async def download():
        async with ask():
            yield "headers"
            await asyncio.sleep(20)
            yield "body"

    async def read(parts):
        return [part async for part in parts]

    async def parent():
        await anext(parts := download())
        reading = asyncio.create_task(read(parts))
        return await asyncio.create_task(enter(lock("k"))), await reading

    assert await outcomes(parent()) == [("entered", ["body"])]


async def test_a_watchdog_in_the_holders_task_group_may_fail(lock):
    async def watchdog():
        await asyncio.sleep(20)
        raise TimeoutError

    async def parent():
        async with lock("k"), asyncio.TaskGroup() as group:
            group.create_task(watchdog())
            await group.create_task(enter(lock("k")))

    (errors,) = await outcomes(parent())
    assert [type(error) for error in errors.exceptions] == [TimeoutError]


async def test_it_raises_once_the_task_that_had_the_hold_has_ended(lock):
    async def look_at(hold):
        await asyncio.sleep(5)

    async def parent():
        async with lock("k") as hold, asyncio.TaskGroup() as group:
            group.create_task(look_at(hold))
            await group.create_task(enter(lock("k")))

    assert is_deadlock(*await outcomes(parent()))


async def test_tasks_that_are_stuck_too_or_have_only_the_lock_do_not_hide_a_deadlock(lock, start):
    async def bystander(lock):
        await asyncio.sleep(0.1)
        await lock.wait_all()

    async def child(hold, delay):
        await asyncio.sleep(delay)
        await enter(lock("k"))

    async def parent():
        async with lock("k") as hold, asyncio.TaskGroup() as group:
            group.create_task(child(hold, 0.5))
            await group.create_task(child(hold, 0))

    start(bystander(lock))
    assert is_deadlock(*await outcomes(parent()))
