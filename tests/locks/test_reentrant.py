"""`KeyedLock(reentrant=True)` and `ReadWriteLock`."""

import asyncio

import pytest

from keyedlock import (
    AcquireTimeout,
    Closed,
    Deadlock,
    HoldLost,
    KeyedLock,
    MemoryBackend,
    ReadWriteLock,
    Semaphore,
)
from tests.support.calls import assert_idle, echo, forever, hold_for, spawn
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


@pytest.fixture(params=["alone", "within"])
def new_lock(request, options):
    more = {"within": Semaphore(1)} if request.param == "within" else {}
    return lambda **arguments: KeyedLock(reentrant=True, **options, **more, **arguments)


async def is_free_to_others(lock):
    async def attempt():
        hold = await lock.try_acquire("k")
        return hold is not None and await hold.release() is None

    return await asyncio.create_task(attempt())


async def test_every_way_of_entering_again_shares_the_token_and_passes_the_queue(new_lock):
    lock = new_lock()

    async def token():
        return lock.current_hold().fencing_token

    async with lock("k") as outer:
        other = await spawn(lock.run("k", echo))
        async with lock("k", timeout=0) as inner, lock.many("k") as holds:
            tokens = {inner.fencing_token, holds["k"].fencing_token, await lock.run("k", token)}
        assert tokens == {outer.fencing_token}
        await asyncio.sleep(1)
        assert not other.done()
    await other
    assert await lock.submit("k", lock.run, "k", echo, 1) == 1
    await assert_idle(lock)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
async def test_the_key_is_free_when_the_last_hold_ends(new_lock, order):
    lock = new_lock()
    holds = [await lock.acquire("k") for _ in order]
    for number in order:
        assert not await is_free_to_others(lock)
        await holds[number].release()
        await holds[number].release()
    assert await is_free_to_others(lock)
    await assert_idle(lock)


async def test_child_tasks_inherit_nothing(new_lock):
    lock, balance = new_lock(), 0

    async def deposit():
        nonlocal balance
        async with lock("k"), lock("k"):
            seen = balance
            await asyncio.sleep(1)
            balance = seen + 1

    async with lock("k"):
        children = asyncio.gather(*(deposit() for _ in range(10)))
        await asyncio.sleep(5)
        assert balance == 0
    await children
    assert balance == 10


@pytest.mark.parametrize("root", ["block", "continue", "acquire"])
async def test_a_loss_reaches_every_hold_and_interrupts_once(new_lock, root):
    lock, holds = new_lock(max_hold=1), []

    async def inside():
        async with lock("k") as first, lock("k") as second:
            holds.extend([first, second])
            await forever()

    async def outside():
        if root == "acquire":
            holds.append(await lock.acquire("k"))
            await inside()
            return
        async with lock("k", on_lost="cancel" if root == "block" else "continue") as hold:
            holds.append(hold)
            await inside()

    with pytest.raises(HoldLost):
        await outside()
    assert [hold.lost for hold in holds] == [True] * 3
    assert asyncio.current_task().cancelling() == 0
    await assert_idle(lock)


async def test_a_key_that_was_lost_cannot_be_entered_again(new_lock):
    lock = new_lock(max_hold=1, on_lost="continue")
    async with lock("k"):
        await asyncio.sleep(2)
        with pytest.raises(HoldLost):
            await lock.acquire("k")
    await assert_idle(lock)


async def test_readers_share_and_neither_side_starves(options):
    rw = ReadWriteLock(**options)
    requests = [rw.read, rw.read, rw.write, rw.read, rw.read, rw.write, rw.write, rw.read]
    assert await asyncio.gather(*(hold_for(ask("k"), 1) for ask in requests)) == [0, 0, 1, 2, 2, 3, 4, 5]
    await assert_idle(rw)
    await rw.aclose()
    with pytest.raises(Closed):
        await hold_for(rw.read("k"), 0)


async def test_a_nested_read_passes_a_waiting_writer_and_an_upgrade_is_a_deadlock(options):
    rw = ReadWriteLock(**options)
    async with rw.read("k"):
        writer = await spawn(hold_for(rw.write("k"), 1))
        assert await hold_for(rw.read("k"), 1) == 0
        with pytest.raises(Deadlock, match="ReadWriteLock"):
            await hold_for(rw.write("k"), 0)
    assert await writer == 1
    async with rw.write("k"), rw.read("k"):
        with pytest.raises(Deadlock):
            await hold_for(rw.write("k"), 0)
    again = ReadWriteLock(reentrant=True)
    async with again.write("k") as outer, again.write("k") as inner:
        assert inner.fencing_token == outer.fencing_token
    await assert_idle(rw)


async def test_a_writer_takes_one_slot_of_an_outer():
    rw = ReadWriteLock(within=Semaphore(2))
    assert await asyncio.gather(*(hold_for(rw.write(key), 1) for key in "abc")) == [0, 0, 1]


async def test_its_names_meet_only_other_read_write_locks():
    backend = MemoryBackend()
    first, second = (ReadWriteLock(name="n", backend=backend) for _ in range(2))
    async with first.write("k"):
        for name in "n", "rw:n", "$rw:n":
            await KeyedLock(name=name, backend=backend).run("k", echo)
        with pytest.raises(AcquireTimeout) as caught:
            await asyncio.create_task(hold_for(second.read("k", timeout=0), 0))
    assert caught.value.name == "n"


async def test_a_label_is_shown_at_every_level(options):
    outer = Semaphore(2)
    for lock in KeyedLock(**options), KeyedLock(within=outer, **options):
        async with lock("k", label="r" * 300):
            assert [holder.label for holder in (await lock.status("k")).holders] == ["r" * 200]
            labels = [holder.label for holder in (await outer.status()).holders]
    assert labels == ["r" * 200]
    with pytest.raises(TypeError, match="label must be a str"):
        lock("k", label=1)


async def test_an_acquired_hold_whose_outer_is_lost_frees_both_levels(options):
    outer = Semaphore(1, max_hold=0.05)
    lock = KeyedLock(reentrant=True, within=outer, **options)
    hold = await lock.acquire("k")
    await asyncio.sleep(1)
    assert hold.lost
    assert await is_free_to_others(lock)
    await assert_idle(lock)
