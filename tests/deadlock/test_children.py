"""Holders that await children which want their keys."""

import asyncio
import re
from functools import partial

import pytest

from keyedlock import AcquireTimeout, Deadlock, KeyedLock, KeyedPool, ReadWriteLock, Semaphore
from tests.deadlock.helpers import (
    JOINS,
    TIME_LIMITS,
    anyio_scope,
    asyncio_timeout,
    enter,
    gather,
    is_deadlock,
    kinds,
    outcomes,
    task_group,
)
from tests.support.clock import now, until_blocked
from tests.support.loops import on_every_loop, on_virtual_clock


async def holding(request, fn, *args):
    async with request:
        return await fn(*args)


def child_of(primitive, **options):
    return lambda: enter(primitive("k", **options))


@on_virtual_clock
@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("join", JOINS)
async def test_a_child_that_its_holder_awaits_raises(join, count):
    lock = KeyedLock()
    (error,) = await outcomes(holding(lock("k"), join, *[child_of(lock)] * count))
    assert is_deadlock(error)
    await lock.wait_all()


@on_every_loop
async def test_only_the_certain_waits_raise_on_each_loop_and_backend(backend):
    def parent(name, join):
        lock = KeyedLock(name=name, backend=backend)
        return holding(lock("k"), join, child_of(lock))

    limits = asyncio.wait_for, asyncio_timeout, anyio_scope
    timed = [limit(parent(limit.__name__, gather), 1.5) for limit in limits]
    results = await outcomes(*timed, *(parent(f"certain {join.__name__}", join) for join in JOINS))
    assert [type(error) for error in results[:3]] == [TimeoutError] * 3
    assert all(map(is_deadlock, results[3:]))


@on_virtual_clock
async def test_the_error_names_the_child_and_where_its_parent_waits():
    lock = KeyedLock()

    async def parent():
        async with lock("k"):
            await asyncio.create_task(enter(lock("k")), name="child")

    (error,) = await outcomes(asyncio.create_task(parent(), name="parent"))
    assert re.search(
        r"task 'child' waits at .*helpers.py:\d+ for .*'k', which is held by task 'parent'", str(error)
    )
    assert re.search(r"task 'parent' waits at .*test_children.py:\d+ for task 'child'", str(error))


@on_virtual_clock
async def test_a_gathered_job_that_needs_the_holders_key_raises():
    lock = KeyedLock()
    pool = KeyedPool(lock=lock)
    assert await kinds(holding(lock("k"), gather, lambda: lock.submit("k", asyncio.sleep, 0))) == [Deadlock]
    assert await kinds(holding(lock("k"), gather, lambda: pool.submit("k", asyncio.sleep, 0))) == [Deadlock]


@on_virtual_clock
async def test_of_parents_that_fill_a_semaphore_only_one_fails():
    slots, barrier = Semaphore(4), asyncio.Barrier(4)

    async def parent():
        async with slots("k"):
            await barrier.wait()
            return len(await gather(*[child_of(slots)] * 3))

    results = await kinds(*(parent() for _ in range(4)))
    assert (results.count(Deadlock), results.count(3)) == (1, 3)


@on_virtual_clock
async def test_children_of_several_keys_raise_when_their_parent_fills_the_outer():
    lock = KeyedLock(within=Semaphore(1))
    children = [partial(enter, lock(key)) for key in "bbc"]
    assert await kinds(holding(lock("a"), gather, *children)) == [Deadlock]


@on_virtual_clock
async def test_all_the_children_of_a_gather_that_collects_errors_raise_together():
    lock = KeyedLock()
    async with lock("k"):
        errors = await asyncio.gather(*(enter(lock("k")) for _ in range(1000)), return_exceptions=True)
    assert ({type(error) for error in errors}, now()) == ({Deadlock}, 1)
    assert len(str(errors[0])) < 3000


@on_virtual_clock
@pytest.mark.parametrize("limit", [None, "own", *TIME_LIMITS])
async def test_child_readers_behind_a_writer_raise_unless_it_gives_up(limit):
    rw = ReadWriteLock()

    async def read_in_children():
        await asyncio.sleep(2)
        return await gather(child_of(rw.read), child_of(rw.read))

    async def write():
        await asyncio.sleep(1)
        work = enter(rw.write("k", timeout=20 if limit == "own" else None))
        return await (limit(work, 20) if callable(limit) else work)

    parent, writer = await outcomes(holding(rw.read("k"), read_in_children), write())
    if limit is None:
        assert (type(parent), writer) == (Deadlock, "entered")
    else:
        assert parent == ["entered"] * 2
        assert isinstance(writer, TimeoutError)


@on_virtual_clock
async def test_a_child_that_is_awaited_only_later_raises_then():
    lock = KeyedLock()
    async with lock("k"):
        child = asyncio.create_task(enter(lock("k")))
        await asyncio.sleep(500)
        assert not child.done()
        with pytest.raises(Deadlock):
            await child
    assert now() <= 560


@on_virtual_clock
@pytest.mark.parametrize("limit", TIME_LIMITS)
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("around", ["the block", "the join", "the child"])
async def test_a_timeout_that_will_end_the_wait_is_left_to_do_so(around, join, limit):
    lock = KeyedLock()
    child = child_of(lock)
    work = {
        "the block": lambda: limit(holding(lock("k"), join, child), 20),
        "the join": lambda: holding(lock("k"), lambda: limit(join(child), 20)),
        "the child": lambda: holding(lock("k"), join, lambda: limit(child(), 20)),
    }
    (error,) = await outcomes(work[around]())
    assert (is_deadlock(error), now()) == (False, 20)
    await lock.wait_all()


@on_virtual_clock
async def test_a_childs_own_timeout_is_left_to_end_its_wait():
    lock = KeyedLock()
    assert await kinds(holding(lock("k"), gather, child_of(lock, timeout=20))) == [AcquireTimeout]


@on_virtual_clock
@pytest.mark.parametrize("join", [gather, task_group])
async def test_a_sibling_that_may_yet_fail_makes_the_wait_uncertain(join):
    async def fail():
        await asyncio.sleep(20)
        raise KeyError

    lock = KeyedLock()
    (error,) = await outcomes(holding(lock("k"), join, child_of(lock), fail))
    assert (is_deadlock(error), now()) == (False, 20)


@on_virtual_clock
@pytest.mark.parametrize("way_out", ["sleep", "timeout", "first completed", "event"])
async def test_a_parent_with_another_way_to_go_on_lets_its_child_in(way_out):
    lock, event = KeyedLock(), asyncio.Event()
    asyncio.get_running_loop().call_later(20, event.set)
    async with lock("k"):
        child = asyncio.create_task(enter(lock("k")))
        if way_out == "first completed":
            await asyncio.wait([child, asyncio.create_task(event.wait())], return_when="FIRST_COMPLETED")
        elif way_out == "timeout":
            await asyncio.wait([child], timeout=20)
        else:
            await (asyncio.sleep(20) if way_out == "sleep" else event.wait())
    assert await child == "entered"


@on_virtual_clock
@pytest.mark.parametrize("turns", range(0, 16, 3))
async def test_a_parent_that_goes_on_during_the_search_lets_its_child_in(turns):
    lock = KeyedLock()

    async def cancel_during_the_search(parent):
        await asyncio.sleep(1)
        await until_blocked(turns)
        parent.cancel()

    children = []

    async def start_and_wait():
        children.append(asyncio.create_task(enter(lock("k"))))
        await asyncio.wait(children)

    await cancel_during_the_search(asyncio.create_task(holding(lock("k"), start_and_wait)))
    assert await kinds(*children) == ["entered"]


@on_virtual_clock
@pytest.mark.parametrize("abort", ["task group", "aclose"])
async def test_an_abort_that_may_come_from_outside_does_not_put_off_deadlock(abort):
    lock, jobs = KeyedLock(), KeyedLock()

    def circle():
        return holding(lock("k"), gather, child_of(lock))

    if abort == "task group":
        (error,) = await outcomes(task_group(circle, lambda: asyncio.sleep(20)))
    else:
        error, _ = await outcomes(jobs.submit("k", circle), jobs.aclose(20))
    assert is_deadlock(error)
    assert now() < 2


@on_virtual_clock
async def test_a_holder_that_joins_a_flight_behind_itself_raises_whatever_its_timeout():
    lock = KeyedLock()
    async with lock("k"):
        first = asyncio.create_task(lock.single_flight("k", asyncio.sleep, 0, "done"))
        await asyncio.sleep(0.5)
        with pytest.raises(Deadlock):
            await lock.single_flight("k", asyncio.sleep, 0, "done", timeout=20)
    assert (await first, now()) == ("done", 0.5)
