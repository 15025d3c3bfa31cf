"""Waits that are made outside any block, and so are found only when their queue stands still."""

import asyncio
import contextlib
import contextvars
import gc
import operator
import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from keyedlock import Deadlock, KeyedLock, MemoryBackend, Reaper, Semaphore, UniqueJobs, blocking
from keyedlock._kernel import standstills
from tests.combinations.test_known_cases import calls_in_each_turn
from tests.deadlock.helpers import JOINS, TIME_LIMITS, enter, gather, is_deadlock, kinds, outcomes, result_of
from tests.support.clock import now
from tests.support.loops import on_every_loop, on_virtual_clock

LOCKS = {
    "plain": KeyedLock,
    "reentrant": partial(KeyedLock, reentrant=True),
    "within": lambda: KeyedLock(within=Semaphore(5)),
}


@pytest.fixture
def hurried(monkeypatch):
    """For the real clock."""
    monkeypatch.setattr(standstills, "_LOOK_EVERY", 0.02)
    monkeypatch.setattr(standstills, "SUSPECT_WAIT", 0.1)


async def parent_of_early_child(request, ask, join=gather):
    has_key = asyncio.Event()

    async def child():
        await has_key.wait()
        return await ask()

    task = asyncio.create_task(child())
    async with request:
        has_key.set()
        await join(partial(result_of, task))
    return await task


@on_virtual_clock
@pytest.mark.parametrize("make", LOCKS.values(), ids=LOCKS)
@pytest.mark.parametrize("join", JOINS)
async def test_a_child_from_before_the_block_raises_once_the_holder_awaits_it(join, make):
    lock = make()
    (error,) = await outcomes(parent_of_early_child(lock("k"), lambda: enter(lock("k")), join))
    assert is_deadlock(error)
    assert now() < 12
    await lock.wait_all()


@on_virtual_clock
@pytest.mark.parametrize("make", LOCKS.values(), ids=LOCKS)
@pytest.mark.parametrize("is_in_block", [False, True])
async def test_a_gathered_job_raises_wherever_it_was_submitted(make, is_in_block):
    lock, outside = make(), contextvars.copy_context()
    async with lock("k"):
        submit = partial(lock.submit, "k", asyncio.sleep, 0)
        with pytest.raises(Deadlock):
            await asyncio.gather(submit() if is_in_block else outside.run(submit))
    assert now() < (2 if is_in_block else 12)


@on_every_loop
async def test_an_early_child_raises_through_another_object_on_each_loop_and_backend(backend, hurried):
    one, other = (KeyedLock(name="accounts", backend=backend) for _ in range(2))
    assert await kinds(parent_of_early_child(one("k"), lambda: enter(other("k")))) == [Deadlock]


@on_virtual_clock
async def test_an_early_child_raises_on_a_key_that_has_long_had_a_queue(start):
    slots = Semaphore(2)

    async def heavy():
        await asyncio.sleep(50)
        await enter(slots("k", weight=2))

    start(slots.run("k", asyncio.sleep, 10))
    assert await kinds(parent_of_early_child(slots("k"), heavy)) == [Deadlock]


@on_virtual_clock
async def test_early_members_of_the_holders_task_group_do_not_hide_a_deadlock():
    lock = KeyedLock()

    async def child():
        await asyncio.sleep(1)
        await enter(lock("k"))

    async def parent():
        async with asyncio.TaskGroup() as group:
            children = [group.create_task(child()) for _ in range(3)]
            async with lock("k"):
                await children[1]

    assert is_deadlock(*await outcomes(parent()))


@on_virtual_clock
@pytest.mark.parametrize("limit", TIME_LIMITS)
@pytest.mark.parametrize("around", ["the block", "the child"])
async def test_a_timeout_is_left_to_end_an_early_childs_wait(around, limit):
    lock = KeyedLock()
    if around == "the block":
        work = limit(parent_of_early_child(lock("k"), lambda: enter(lock("k"))), 25)
    else:
        work = parent_of_early_child(lock("k"), lambda: limit(enter(lock("k")), 25))
    assert (await kinds(work), now()) == ([TimeoutError], 25)


@on_virtual_clock
async def test_an_early_child_that_is_awaited_with_a_way_out_is_warned_of_once(caplog):
    lock = KeyedLock()

    async def wait_a_while(child):
        await asyncio.wait([asyncio.create_task(child())], timeout=5000)

    assert await parent_of_early_child(lock("k"), lambda: enter(lock("k")), wait_a_while) == "entered"
    (message,) = caplog.messages
    assert "has waited 30 seconds" in message
    assert "may be a deadlock" in message


@on_virtual_clock
@pytest.mark.parametrize("make", [KeyedLock, LOCKS["within"]])
@pytest.mark.parametrize("in_child", [False, True])
async def test_a_task_that_waits_for_what_it_acquired_is_named_once(make, in_child, caplog, start):
    lock, holds = make(), []

    async def twice():
        holds.append(await lock.acquire("k"))
        return await (start(enter(lock("k"))) if in_child else enter(lock("k")))

    (task := start(twice())).set_name("twice")
    await asyncio.sleep(36)
    assert len(caplog.messages) == 1
    await asyncio.sleep(5000)
    (message,) = caplog.messages
    assert "held by task 'twice'. The holder waits for a key too" in message
    await holds[0].release()  # Any task may, so it was no certain deadlock.
    assert await task == "entered"


@on_virtual_clock
async def test_tasks_that_acquire_in_opposite_orders_are_each_named(caplog, start):
    lock, barrier = KeyedLock(), asyncio.Barrier(2)

    async def take(first, second):
        await lock.acquire(first)
        await barrier.wait()
        await lock.acquire(second)

    for keys in "ab", "ba":
        start(take(*keys)).set_name(keys)
    await asyncio.sleep(36)
    names = [re.match(r"task '(..)'.* held by task '(..)'", message).groups() for message in caplog.messages]
    assert sorted(names) == [("ab", "ba"), ("ba", "ab")]


@on_virtual_clock
async def test_a_task_that_hands_out_holds_to_slow_workers_is_not_warned_of(caplog):
    slots = Semaphore(3)

    async def work(hold):
        await asyncio.sleep(500)
        await hold.release()

    async with asyncio.TaskGroup() as group:
        for _ in range(9):
            group.create_task(work(await slots.acquire("k")))
    assert not caplog.messages


@on_virtual_clock
@pytest.mark.parametrize("make", LOCKS.values(), ids=LOCKS)
async def test_a_queue_that_stands_still_for_ten_minutes_gets_one_warning(make, caplog, start):
    lock = make()

    async def stuck():
        async with lock("k"):
            await asyncio.Event().wait()

    start(stuck()).set_name("stuck")
    for number in range(50):
        start(enter(lock("k"))).set_name(f"waiter {number}")
    await asyncio.sleep(599)
    assert not caplog.messages
    await asyncio.sleep(7)
    assert len(caplog.messages) == 1
    await asyncio.sleep(5000)
    (message,) = caplog.messages
    assert message.startswith("task 'waiter 0' has waited 600 seconds")
    assert re.search(r"held by task 'stuck'. The code of task 'stuck' is at .*standstills.py:\d+", message)


@on_virtual_clock
@pytest.mark.parametrize(("seconds", "warnings"), [(590, 0), (900, 1)])
async def test_a_run_of_slow_holders_gets_at_most_one_warning(seconds, warnings, caplog):
    lock = KeyedLock()
    await asyncio.gather(*(lock.submit("k", asyncio.sleep, seconds) for _ in range(10)))
    assert len(caplog.messages) == warnings


@on_virtual_clock
async def test_a_reaper_that_stands_by_is_not_warned_of(caplog, start):
    jobs = UniqueJobs(name="jobs", backend=MemoryBackend())

    async def is_alive(claim):
        return True

    for _ in range(2):
        start(Reaper(jobs, is_alive).run())
    await asyncio.sleep(1000)
    assert not caplog.messages


@on_virtual_clock
async def test_looking_stops_when_no_key_has_a_queue():
    lock = KeyedLock()
    async with lock("idle"):
        await asyncio.gather(*(lock.run("k", asyncio.sleep, 20) for _ in range(2)))
        await asyncio.sleep(11)
        assert not asyncio.get_running_loop()._scheduled


@on_virtual_clock
async def test_a_wait_of_months_takes_few_looks_and_hides_no_new_deadlock(start):
    slow, lock = KeyedLock(), KeyedLock()
    for _ in range(2):
        start(slow.run("k", asyncio.Event().wait))
    with calls_in_each_turn(up_to=10**6) as turns:
        await asyncio.sleep(100 * 86400)
    assert len(turns) < 2000
    began = now()
    assert await kinds(parent_of_early_child(lock("k"), lambda: enter(lock("k")))) == [Deadlock]
    assert now() - began < 12


@on_virtual_clock
@pytest.mark.parametrize("make", [KeyedLock, LOCKS["within"]])
@pytest.mark.parametrize("method", ["wait_all", "aclose"])
async def test_draining_behind_a_forgotten_hold_is_warned_of_once(make, method, caplog, start):
    lock = make()

    async def forget():
        await lock.acquire("k")
        await getattr(lock, method)()

    start(forget()).set_name("forgetful")
    await asyncio.sleep(5000)
    (message,) = caplog.messages
    assert "key 'k' was acquired by task 'forgetful' at" in message


def join_thread(work):
    (thread := threading.Thread(target=work, name="child")).start()
    thread.join()


def await_future(work):
    with ThreadPoolExecutor(thread_name_prefix="child") as pool:
        pool.submit(work).result()


@pytest.mark.parametrize("wait_for", [join_thread, await_future, operator.call])
def test_a_thread_that_waits_for_one_that_wants_its_key_is_named(where, wait_for, hurried, warned, caplog):
    lock, holds = blocking.KeyedLock(**where), []

    def child():
        with lock("k"):
            pass

    def parent():
        with contextlib.nullcontext(lock.acquire("k")) if wait_for is operator.call else lock("k") as hold:
            holds.append(hold)
            wait_for(child)

    (thread := threading.Thread(target=parent, name="parent", daemon=True)).start()
    was_warned = warned.wait(10)
    holds[0].release()
    thread.join()
    assert was_warned
    (message,) = caplog.messages
    waiter, sign = ("parent", "a key too") if wait_for is operator.call else ("child", "another thread")
    assert re.match(rf"thread '{waiter}.* at .*standstills.py:\d+ for .* held by thread 'parent'", message)
    assert re.search(rf"waits for {sign}.* thread 'parent' is at .*standstills.py:\d+", message)


def test_a_thread_that_is_busy_under_its_key_is_not_warned_of(hurried, caplog):
    lock = blocking.KeyedLock()
    with ThreadPoolExecutor() as pool:
        with lock("k"):
            waiter = pool.submit(lock.run, "k", int)
            time.sleep(0.5)
        assert waiter.result() == 0
    assert not caplog.messages


@on_virtual_clock
async def test_a_queue_that_stood_still_keeps_nothing_once_it_is_gone():
    class Key:
        pass

    lock, key = KeyedLock(), Key()
    jobs = [lock.submit(key, asyncio.sleep, 12) for _ in range(2)]
    kept = weakref.ref(key)
    del key
    await asyncio.sleep(11)
    for job in reversed(jobs):
        job.cancel()
    await lock.wait_all()
    del jobs, job
    gc.collect()
    assert kept() is None
