"""Cancellation at every moment, and by every means, loses no key."""

import asyncio

import anyio
import pytest

from keyedlock import Semaphore
from tests.support.calls import append, assert_idle, echo, fail, forever, spawn
from tests.support.clock import until_blocked
from tests.support.loops import on_every_loop

pytestmark = [on_every_loop, pytest.mark.usefixtures("no_errors_logged")]


async def by_block(lock, fn):
    async with lock("k"):
        await fn()


async def by_many(lock, fn):
    async with lock.many("j", "k", "l"):
        await fn()


async def by_acquire(lock, fn):
    hold = await lock.acquire("k")
    try:
        await fn()
    finally:
        await hold.release()


async def by_run(lock, fn):
    await lock.run("k", fn)


async def by_submit(lock, fn):
    await lock.submit("k", fn)


every_way = pytest.mark.parametrize("ask", [by_block, by_many, by_acquire, by_run, by_submit])


@every_way
async def test_a_waiter_cancelled_around_its_grant_passes_the_key_on(lock, ask):
    for turns_after_release in (None, 0, 1, 2):
        hold = await lock.acquire("k")
        quitter, heir = await spawn(ask(lock, forever)), await spawn(ask(lock, echo))
        if turns_after_release is None:
            quitter.cancel()
        await hold.release()
        await until_blocked(turns_after_release or 0)
        quitter.cancel()
        await heir
        await until_blocked()
        assert quitter.cancelled()
        await assert_idle(lock, "j", "k", "l")


@every_way
async def test_timeouts_scopes_and_groups_free_waiters_and_holders(lock, ask):
    async def in_timeout():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await ask(lock, forever)

    async def in_anyio_scope():
        with anyio.CancelScope() as scope:
            asyncio.get_running_loop().call_soon(scope.cancel)
            await ask(lock, forever)
        assert scope.cancelled_caught

    async def in_task_group():
        group = asyncio.TaskGroup()
        await group.__aenter__()
        for _ in range(3):
            group.create_task(ask(lock, forever))
        await until_blocked()
        group.create_task(fail(OSError()))
        with pytest.raises(ExceptionGroup):
            await group.__aexit__(None, None, None)

    for interrupt in (in_timeout, in_anyio_scope, in_task_group):
        await asyncio.create_task(interrupt())
        await until_blocked()
        await assert_idle(lock, "j", "k", "l")
        hold = await lock.acquire("k")
        await asyncio.create_task(interrupt())
        status = await lock.status("k")
        assert (len(status.holders), status.waiting) == (1, 0)
        await hold.release()
        await assert_idle(lock, "j", "k", "l")


async def test_a_newcomer_waits_for_a_waiter_that_has_not_woken(lock):
    order = []
    hold = await lock.acquire("k")
    waiter = await spawn(lock.run("k", append, order, "waiter"))
    await hold.release()
    assert lock.is_active("k")
    assert await lock.try_acquire("k") is None
    await lock.run("k", append, order, "newcomer")
    await waiter
    assert order == ["waiter", "newcomer"]
    await assert_idle(lock)


@pytest.mark.parametrize("first", ["run", "submit"])
@pytest.mark.parametrize("second", ["run", "submit"])
async def test_a_newcomer_with_a_free_slot_starts_after_those_admitted_earlier(options, first, second):
    semaphore, order = Semaphore(2, **options), []
    hold = await semaphore.acquire("k", weight=2)
    waiter = await spawn(getattr(semaphore, first)("k", append, order, "waiter"))
    await hold.release()
    await getattr(semaphore, second)("k", append, order, "newcomer")
    await waiter
    assert order == ["waiter", "newcomer"]


async def test_cancelling_the_head_admits_the_next_at_once(options):
    semaphore = Semaphore(3, **options)
    holds = [await semaphore.acquire("k") for _ in range(2)]
    heavy, light = await spawn(semaphore.acquire("k", weight=3)), await spawn(semaphore.acquire("k"))
    assert not light.done()
    heavy.cancel()
    await until_blocked()
    for hold in [*holds, light.result()]:
        await hold.release()
    await assert_idle(semaphore)


async def test_an_error_in_a_block_releases_each_primitive(one_slot):
    with pytest.raises(OSError, match="boom"):
        await by_block(one_slot, lambda: fail(OSError("boom")))
    await assert_idle(one_slot)
