"""When `max_hold` starts to count, and when the key of a hold that outlasts it passes on."""

import asyncio
import contextlib

import pytest

from keyedlock import HoldLost, KeyedLock, KeyedPool, Semaphore
from tests.support.calls import assert_idle, clock, forever, spawn
from tests.support.clock import now
from tests.support.distant import DistantBackend, DownBackend
from tests.support.loops import on_virtual_clock

pytestmark = pytest.mark.usefixtures("no_errors_logged")

LOCKS = {
    "plain": lambda **options: KeyedLock(**options),
    "reentrant": lambda **options: KeyedLock(reentrant=True, **options),
    "inner": lambda **options: KeyedLock(within=Semaphore(9), **options),
    "outer": lambda **options: KeyedLock(within=Semaphore(1, **options)),
    "outer that continues": lambda **options: KeyedLock(within=Semaphore(1, on_lost="continue", **options)),
    "distant": lambda **options: KeyedLock(name="a", backend=DistantBackend(0), **options),
}


async def hang_then_roll_back(seconds):
    try:
        await forever()
    finally:
        await asyncio.sleep(seconds)


async def in_a_block(lock, *call):
    async with lock("k"):
        await call[0](*call[1:])


async def times_of_hanging_in(many):
    """Return when the block began, and when it was interrupted."""
    try:
        async with many:
            began = now()
            await forever()
    except HoldLost:
        return began, now()


WAYS = {
    "block": in_a_block,
    "run": lambda lock, *call: lock.run("k", *call),
    "submit": lambda lock, *call: lock.submit("k", *call),
}


@on_virtual_clock
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", LOCKS)
@pytest.mark.parametrize(("rollback", "enters_at"), [(2, 3), (100, 6)])
async def test_the_successor_waits_up_to_five_seconds_for_a_cancelled_block(kind, way, rollback, enters_at):
    lock = LOCKS[kind](max_hold=1)
    first = asyncio.gather(WAYS[way](lock, hang_then_roll_back, rollback))
    await asyncio.sleep(0.5)
    successor = lock.submit("other" if "outer" in kind else "k", clock)
    assert await successor == enters_at
    with pytest.raises(HoldLost, match="max_hold"):
        await first
    await assert_idle(lock)


@on_virtual_clock
@pytest.mark.parametrize("kind", LOCKS)
async def test_a_hold_with_no_block_to_interrupt_passes_on_at_once(kind):
    lock = LOCKS[kind](max_hold=1)
    hold = await lock.acquire("k")
    successor = lock.submit("k", clock)
    await asyncio.sleep(2)
    assert successor.result() == 1
    assert hold.lost


async def test_a_rollback_does_not_erase_the_write_of_another_process(connect):
    here, there = (KeyedLock(name="a", backend=connect(), max_hold=seconds) for seconds in (0.05, None))
    log, successors = [], []

    async def write():
        log.append("write")

    async def hang():
        successors.append(there.submit("k", write))
        try:
            await forever()
        finally:
            assert (await there.status("k")).waiting == 1
            log.append("rollback")

    with pytest.raises(HoldLost):
        await here.run("k", hang)
    await successors[0]
    assert log == ["rollback", "write"]


@on_virtual_clock
@pytest.mark.parametrize("kind", ["plain", "reentrant", "inner", "distant"])
async def test_many_counts_from_the_start_of_the_work(kind):
    events = []
    lock = LOCKS[kind](max_hold=1, on_event=events.append)
    async with lock.many("a", "b") as holds:  # Which of them comes first is up to the backend.
        first, last = sorted(holds, key=lambda key: holds[key].fencing_token)
    ahead = [lock.submit(last, asyncio.sleep, 0.5) for _ in range(40)]
    assert await times_of_hanging_in(lock.many(first, last)) == (20, 21)
    assert {event.key for event in events if event.kind == "lost"} == {"a", "b"}
    await asyncio.gather(*ahead)
    await assert_idle(lock)


@on_virtual_clock
async def test_many_counts_from_the_start_of_the_work_at_the_outer_too():
    events = []
    outer = Semaphore(1, name="a", backend=DistantBackend(0), max_hold=1, on_event=events.append)
    lock = KeyedLock(within=outer, outer_key=str)
    ahead = [outer.submit("b", asyncio.sleep, 0.5) for _ in range(40)]
    assert await times_of_hanging_in(lock.many("a", "b")) == (20, 21)
    assert {event.key for event in events if event.kind == "lost"} == {"a", "b"}
    await asyncio.gather(*ahead)
    await assert_idle(outer)


async def hang_under(lock, way, log):
    async def work():
        try:
            await forever()
        finally:
            await asyncio.sleep(2)
            log.append(("rolled back", now()))

    if way == "many":
        async with lock.many("a", "b"):
            await work()
    elif way == "nested":
        async with lock("a"), lock("b"):
            await work()
    else:
        await KeyedPool(lock=lock, limiter=Semaphore(1, max_hold=1)).submit("a", work)


@on_virtual_clock
@pytest.mark.parametrize("kind", ["plain", "reentrant", "inner"])
@pytest.mark.parametrize("way", ["many", "nested", "pool"])
async def test_a_second_loss_does_not_cut_the_rollback_short(kind, way):
    lock, log = LOCKS[kind](max_hold=1), []
    first = await spawn(hang_under(lock, way, log))
    assert await lock.submit("a", clock) == 3
    assert log == [("rolled back", 3)]
    with pytest.raises(HoldLost):
        await first


@on_virtual_clock
@pytest.mark.parametrize(("rollback", "interrupted_at"), [(2, 3), (100, 7)])
async def test_a_second_loss_waits_for_the_first_block_to_end_or_five_seconds(rollback, interrupted_at):
    async def go_on_after_the_inner_loss():
        with contextlib.suppress(HoldLost):
            await KeyedLock(max_hold=1).run("k", hang_then_roll_back, rollback)
        await forever()

    with pytest.raises(HoldLost):
        await KeyedLock(max_hold=2).run("k", go_on_after_the_inner_loss)
    assert (now(), asyncio.current_task().cancelling()) == (interrupted_at, 0)


@on_virtual_clock
async def test_a_hold_that_a_rollback_takes_is_interrupted_on_time():
    async def work():
        try:
            await forever()
        finally:
            await KeyedLock(max_hold=2).run("k", forever)

    with pytest.raises(HoldLost):
        await KeyedLock(max_hold=1).run("k", work)
    assert now() == 3


@on_virtual_clock
async def test_a_rollback_may_enter_a_reentrant_key_again_while_that_is_kept():
    lock, undone = KeyedLock(reentrant=True, max_hold=1), []

    async def work():
        try:
            await forever()
        finally:
            for _ in range(2):
                await asyncio.sleep(3)
                undone.append(await lock.run("k", clock))

    with pytest.raises(HoldLost, match="before entering it again"):
        await lock.run("k", work)
    assert undone == [4]
    await assert_idle(lock)


@on_virtual_clock
async def test_the_wait_for_a_later_key_does_not_count_toward_a_fallbacks_max_hold():
    fallback = Semaphore(1, max_hold=10)
    shared = Semaphore(1, name="n", backend=DownBackend(), fallback=fallback)
    fallback.submit("b", asyncio.sleep, 8)
    assert await times_of_hanging_in(shared.many("a", "b")) == pytest.approx((8, 18))
