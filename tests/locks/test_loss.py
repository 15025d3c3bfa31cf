"""What happens to work that outlives `max_hold`."""

import asyncio

import anyio
import pytest

from keyedlock import HoldLost, KeyedLock, Semaphore
from tests.support.calls import assert_idle, clock, forever, hold_for, spawn
from tests.support.clock import now
from tests.support.distant import DistantBackend
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


@pytest.fixture
def lock():
    return KeyedLock(max_hold=5)


@pytest.mark.parametrize("method", ["run", "submit", "single_flight"])
async def test_a_function_is_interrupted_on_time(lock, method):
    with pytest.raises(HoldLost, match="max_hold"):
        await getattr(lock, method)("k", forever)
    assert (now(), asyncio.current_task().cancelling()) == (5, 0)
    await assert_idle(lock)


async def test_a_block_is_interrupted_once_and_before_its_successor_runs(lock):
    log = []

    async def successor():
        log.append(("successor", now()))

    async with lock("k") as hold:
        future = lock.submit("k", successor)
        try:
            await forever()
        except asyncio.CancelledError:
            log.append(("interrupted", hold.lost))
        await asyncio.sleep(100)
    await future
    assert log == [("interrupted", True), ("successor", 10)]
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("slots", [1, 3])
async def test_the_exit_of_lost_work_admits_nobody(slots):
    semaphore = Semaphore(slots, max_hold=5, on_lost="continue")
    holds = [7] * slots + [4] * (3 * slots)
    starts = await asyncio.gather(*(hold_for(semaphore(), seconds) for seconds in holds))
    assert starts == sorted([0, 5, 9, 13] * slots)


async def test_a_request_may_choose_to_continue_and_is_still_waited_for(lock):
    future = lock.submit("k", asyncio.sleep, 9, "kept", on_lost="continue")
    await asyncio.sleep(6)
    await lock.wait_all()
    assert (now(), future.result()) == (9, "kept")


async def test_an_acquired_hold_interrupts_nobody(lock):
    hold = await lock.acquire("k")
    assert await lock.submit("k", clock) == 5
    assert hold.lost
    await assert_idle(lock)


async def test_a_stall_shows_at_once_and_finished_work_keeps_its_result(caplog):
    events = []
    lock = KeyedLock(max_hold=5, on_event=events.append)

    async def stall():
        asyncio.get_running_loop().stall(6)
        return lock.current_hold().lost

    assert await lock.run("k", stall) is True
    await asyncio.sleep(1)
    assert [(event.kind, event.held) for event in events] == [("acquired", None), ("lost", 6)]
    assert "the hold was lost" in caplog.text


async def test_a_stall_before_the_work_starts_does_not_count(lock):
    future = lock.submit("k", asyncio.sleep, 4, "done")
    asyncio.get_running_loop().stall(6)
    assert await future == "done"
    await assert_idle(lock)


async def test_an_outside_cancellation_wins_over_a_loss_at_the_same_moment(lock):
    task = await spawn(lock.run("k", forever))
    asyncio.get_running_loop().call_at(5, task.cancel)
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize(("limit", "error"), [(4, TimeoutError), (5, TimeoutError), (6, HoldLost)])
async def test_a_loss_and_a_timeout_are_told_apart(lock, limit, error):
    async def timeout_outside():
        async with asyncio.timeout(limit), lock("k"):
            await forever()

    with pytest.raises(error):
        await timeout_outside()
    assert asyncio.current_task().cancelling() == 0


async def test_a_loss_passes_through_inner_scopes_and_groups(lock):
    async def nested():
        async with asyncio.timeout(60), asyncio.TaskGroup() as group, anyio.create_task_group() as other:
            group.create_task(forever())
            other.start_soon(forever)
            with anyio.move_on_after(60):
                await forever()

    with anyio.fail_after(60), pytest.raises(HoldLost):
        await lock.run("k", nested)
    assert (now(), asyncio.current_task().cancelling()) == (5, 0)


async def test_many_raises_one_loss_and_keeps_no_key(lock):
    with pytest.raises(HoldLost):
        await hold_for(lock.many("a", "b"), 60)
    assert asyncio.current_task().cancelling() == 0
    await assert_idle(lock, "a", "b")


async def test_many_does_not_start_if_a_key_was_lost_on_the_way():
    backend = DistantBackend(0)
    lock = KeyedLock(name="far", backend=backend, on_lost="continue")
    ahead = [lock.submit("b", asyncio.sleep, 4) for _ in range(2)]
    asyncio.get_running_loop().call_at(5, backend.take_away, "a")
    with pytest.raises(HoldLost):
        await hold_for(lock.many("a", "b"), 0)
    await asyncio.gather(*ahead)
    await assert_idle(lock, "a", "b")


async def test_only_an_exit_that_is_not_cancelled_waits_for_the_backend():
    lock = KeyedLock(name="far", backend=DistantBackend(1))
    await hold_for(lock("k"), 0)
    assert now() == 2
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(5):
            await lock.run("k", forever)
    assert now() == 7
    await assert_idle(lock)


@pytest.mark.parametrize("scope_is_outside", [True, False])
@pytest.mark.parametrize("deadline_first", [True, False])
@pytest.mark.parametrize("waits", ["on a future", "a turn at a time"])
async def test_a_loss_and_an_anyio_deadline_in_one_turn_end_in_one_of_them(
    scope_is_outside, deadline_first, waits
):
    lock, loop = KeyedLock(max_hold=2), asyncio.get_running_loop()

    async def work():
        loop.stall(5)
        while True:
            await (forever() if waits == "on a future" else asyncio.sleep(0))

    async def guarded():
        deadline = 1 if deadline_first else 3
        if scope_is_outside:
            with anyio.fail_after(deadline):
                await lock.run("k", work)
        async with lock("k"):
            with anyio.move_on_after(deadline):
                await work()
            await asyncio.sleep(100)  # The deadline must not swallow the loss.

    task = asyncio.create_task(guarded())
    await asyncio.wait([task])
    assert not task.cancelled()
    assert isinstance(task.exception(), (HoldLost, TimeoutError) if scope_is_outside else HoldLost)
    assert task.cancelling() == 0


async def fail_soon():
    await asyncio.sleep(0)
    raise KeyError


async def fail_in_a_group():
    """Before Python 3.13, this leaves the task's count of cancellations raised."""
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail_soon())
    except* KeyError:
        pass


async def test_a_group_that_failed_earlier_does_not_hide_a_loss(lock):
    async def work():
        await fail_in_a_group()
        await forever()

    task = await spawn(lock.run("k", work))
    await asyncio.wait([task])
    assert isinstance(task.exception(), HoldLost)


@pytest.mark.parametrize("cleans_up_in", ["finally", "a group"])
async def test_a_loss_during_the_clean_up_of_a_cancellation_leaves_the_task_cancelled(lock, cleans_up_in):
    async def slow_to_cancel():
        try:
            await forever()
        finally:
            await asyncio.sleep(7)

    async def in_a_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(slow_to_cancel())

    task = await spawn(lock.run("k", slow_to_cancel if cleans_up_in == "finally" else in_a_group))
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
