"""Blocks, holds, `many` and deadlocks."""

import asyncio
import contextlib

import pytest

from keyedlock import (
    GLOBAL,
    AcquireTimeout,
    Deadlock,
    KeyedLock,
    Limiter,
    MemoryBackend,
    QueueFull,
    Semaphore,
)
from tests.support.calls import assert_idle, echo, hold_for, spawn
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


async def stream(lock):
    async with lock("k"):
        yield 1
        yield 2


async def test_one_key_is_serial_and_others_run_beside_it(one_slot):
    assert await asyncio.gather(*(hold_for(one_slot(key), 1) for key in "aabab")) == [0, 1, 0, 2, 1]
    await assert_idle(one_slot, "a", "b")


async def test_active_keys_are_a_snapshot(lock):
    async with lock("a"), lock("b"):
        waiter = await spawn(lock.run("a", echo))
        snapshot = lock.active_keys
        assert (lock.active_count, lock.is_active("a"), lock.is_active("c")) == (2, True, False)
    await waiter
    assert snapshot == frozenset("ab")
    assert lock.active_count == 0


@pytest.mark.parametrize("make", [lambda: Semaphore(1), lambda: Limiter(concurrency=1)])
async def test_the_key_defaults_to_global(make):
    primitive = make()
    async with primitive() as hold:
        assert hold.key is primitive.current_execution().key is GLOBAL
        assert primitive.is_active()
        assert await primitive.try_acquire() is None
        assert (await primitive.status()).holders[0].fencing_token == hold.fencing_token
    await (await primitive.acquire()).release()


async def test_a_hold_keeps_its_token_and_age_when_others_arrive(lock):
    async with lock("k") as hold:
        token = hold.fencing_token
        await asyncio.sleep(3)
        waiter = await spawn(lock.acquire("k"))
        [holder] = (await lock.status("k")).holders
        assert (holder.fencing_token, holder.age, hold.fencing_token) == (token, 3, token)
    assert (await waiter).fencing_token > token


async def test_releasing_inside_the_block_makes_its_exit_harmless(lock):
    async with lock("k") as hold:
        await hold.release()
        successor = await lock.acquire("k")
    assert [h.fencing_token for h in (await lock.status("k")).holders] == [successor.fencing_token]


async def test_a_request_is_entered_once(lock):
    for request in (lock("k"), lock.many("k")):
        await hold_for(request, 0)
        with pytest.raises(RuntimeError, match="once"):
            await hold_for(request, 0)
    await assert_idle(lock)


@pytest.mark.parametrize("contended", [False, True])
async def test_the_exit_may_run_in_another_task(lock, contended):
    stack = contextlib.AsyncExitStack()
    await asyncio.create_task(stack.enter_async_context(lock("k")))
    waiters = [await spawn(lock.run("k", echo))] if contended else []
    await asyncio.gather(stack.aclose(), *waiters)
    await assert_idle(lock)


async def test_a_generator_closed_by_another_task_releases(lock):
    rows = stream(lock)
    await anext(rows)
    await asyncio.create_task(rows.aclose())
    await assert_idle(lock)


@pytest.mark.parametrize(
    "then",
    [
        pytest.param(lambda lock: lock.run("k", echo), id="run"),
        pytest.param(lambda lock: lock.submit("k", echo), id="submit"),
        pytest.param(lambda lock: lock.single_flight("k", echo), id="single_flight"),
        pytest.param(lambda lock: lock.wait_all(), id="wait_all"),
        pytest.param(lambda lock: lock.aclose(), id="aclose"),
    ],
)
async def test_breaking_out_of_a_generator_that_holds_the_key_is_no_deadlock(lock, then):
    async def doubled():
        async for row in stream(lock):
            yield 2 * row

    async for _ in doubled():
        break
    await then(lock)
    await assert_idle(lock)


async def test_the_timeout_is_exact_and_for_the_wait_only(lock):
    holder = await spawn(hold_for(lock("k", timeout=1), 5))
    with pytest.raises(AcquireTimeout) as caught:
        await lock.acquire("k", timeout=2)
    assert (now(), caught.value.key) == (2, "k")
    assert await hold_for(lock("k", timeout=4), 10) == 5
    await holder
    await assert_idle(lock)


async def test_room_in_the_queue_comes_back(options):
    lock = KeyedLock(max_waiters=1, **options)
    await lock.acquire("k")
    for _ in range(2):
        waiter = await spawn(lock.acquire("k", timeout=1))
        with pytest.raises(QueueFull):
            await lock.acquire("k", priority=-1)
        with pytest.raises(AcquireTimeout):
            await waiter


async def test_many_maps_each_key_once_and_needs_no_ordering(lock):
    odd = object()
    async with lock.many("a", odd, 1, "a", 1.0) as holds:
        assert [(key, hold.key) for key, hold in holds.items()] == [("a", "a"), (odd, odd), (1, 1)]
        assert lock.active_count == 3
    async with lock.many() as holds:
        assert not holds
    await assert_idle(lock, "a", odd, 1)


async def test_many_has_one_timeout_for_all_its_keys(lock):
    holders = [await spawn(hold_for(lock("a"), 2)), await spawn(hold_for(lock("b"), 4))]
    with pytest.raises(AcquireTimeout):
        await hold_for(lock.many("a", "b", timeout=3), 0)
    assert (now(), lock.active_keys) == (3, {"b"})
    await asyncio.gather(*holders)


async def test_many_takes_its_weight_of_each_key(options):
    semaphore = Semaphore(3, **options)
    requests = [semaphore.many("a", "b", weight=2), semaphore("b"), semaphore.many("b", "a", weight=2)]
    assert await asyncio.gather(*(hold_for(request, 1) for request in requests)) == [0, 0, 1]


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda lock: lock.acquire("k"), id="acquire"),
        pytest.param(lambda lock: hold_for(lock.many("j", "k"), 0), id="many"),
        pytest.param(lambda lock: lock.submit("k", echo), id="submit"),
        pytest.param(lambda lock: lock.single_flight("k", echo), id="single_flight"),
        pytest.param(lambda lock: lock.current_execution("k"), id="execution"),
        pytest.param(lambda lock: lock.wait_all(), id="wait_all"),
        pytest.param(lambda lock: lock.aclose(), id="aclose"),
    ],
)
async def test_waiting_for_oneself_is_a_deadlock(lock, wait):
    async with lock("k"):
        with pytest.raises(Deadlock):
            await wait(lock)
    for call in (lock.run, lock.submit):
        with pytest.raises(Deadlock):
            await call("k", wait, lock)
    await until_blocked()
    await assert_idle(lock, "j", "k")


async def test_a_deadlock_is_seen_across_primitives_of_one_name():
    backend = MemoryBackend()
    async with KeyedLock(name="a", backend=backend)("k"):
        await KeyedLock(name="b", backend=backend).run("k", echo)
        with pytest.raises(Deadlock):
            await KeyedLock(name="a", backend=backend).run("k", echo)


async def test_a_second_slot_is_a_deadlock_only_if_it_could_never_come(options):
    semaphore = Semaphore(2, **options)
    other = await spawn(hold_for(semaphore("k"), 1))
    async with semaphore("k"):
        assert await hold_for(semaphore("k"), 0) == 1
        heavy = semaphore.submit("k", echo, weight=2)
        with pytest.raises(Deadlock):
            await semaphore.acquire("k")
    await asyncio.gather(other, heavy)


async def test_a_child_task_or_a_movable_hold_is_no_deadlock(lock):
    async with lock("k"):
        assert await lock.try_acquire("k") is None
        child = await spawn(lock.acquire("k"))
    await (await child).release()
    hold = await lock.acquire("k")
    releaser = asyncio.create_task(echo())
    releaser.add_done_callback(lambda _: asyncio.create_task(hold.release()))
    await lock.run("k", echo)
    await assert_idle(lock)
