"""Cancellation, waiting and closing."""

import asyncio

import anyio
import pytest

from keyedlock import Closed, Deadlock, ExecutionCancelled, KeyedPool, Retry
from tests.pool.helpers import Log, echo, fail
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


@pytest.mark.parametrize("victim", ["not yet stepped", "behind its key", "waiting for a worker"])
async def test_a_cancelled_future_withdraws_its_job(victim):
    log = Log()
    async with KeyedPool(concurrency=1) as pool:
        jobs = {"not yet stepped": "a", "behind its key": "a", "waiting for a worker": "b", "last": "b"}
        futures = {name: pool.submit(key, log.work, name) for name, key in jobs.items()}
        futures[victim].cancel()
    assert set(log.started) == set(jobs) - {victim}
    assert now() == 3


async def test_the_key_passes_on_only_when_the_cancelled_job_has_ended():
    log = Log()
    async with KeyedPool() as pool:
        first = pool.submit("k", log.stubborn, "first", 5)
        pool.submit("k", log.work, "second")
        await until_blocked()
        first.cancel()
    assert first.cancelled()
    assert log.started["second"] == log.ended["first"] == 5


async def test_an_error_made_of_a_cancellation_is_logged_and_not_retried(caplog):
    calls = []

    async def converts():
        calls.append(1)
        try:
            await asyncio.sleep(10)
        except asyncio.CancelledError:
            raise OSError("interrupted") from None

    async with KeyedPool(retry=Retry(5)) as pool:
        future = pool.submit("k", converts)
        await until_blocked()
        future.cancel()
    assert calls == [1]
    assert "OSError: interrupted" in caplog.text


@pytest.mark.parametrize("cancel_at", [0.5, 1.5, 2])
async def test_cancelling_between_attempts_loses_no_worker_and_adds_none(cancel_at):
    log = Log()
    async with KeyedPool(concurrency=1, retry=Retry(9, delay=1)) as pool:
        retrying = pool.submit("a", fail, OSError())
        for n in range(3):
            pool.submit(n, log.work, n, 2)
        await asyncio.sleep(cancel_at)
        retrying.cancel()
    assert log.started == {0: 0, 1: 2, 2: 4}


async def test_a_job_that_awaits_something_cancelled_does_not_cancel_its_caller():
    cancelled = asyncio.get_running_loop().create_future()
    cancelled.cancel()
    with pytest.raises(ExecutionCancelled):
        await KeyedPool().submit("k", lambda: cancelled)


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_enqueue_cancelled_as_room_appears_runs_nothing_and_passes_the_room_on(cancel_first):
    log = Log()
    async with KeyedPool(max_pending=2) as pool:
        pool.submit("k", log.work, "running")
        queued = pool.submit("k", log.work, "queued")
        quitter, heir = [
            asyncio.create_task(pool.enqueue(name, log.work, name)) for name in ("quits", "heir")
        ]
        await until_blocked()
        for each in (quitter, queued) if cancel_first else (queued, quitter):
            each.cancel()
        await heir
    assert quitter.cancelled()
    assert log.started == {"running": 0, "heir": 0}


async def test_wait_all_covers_earlier_work_only():
    pool = KeyedPool(max_pending=2)
    pool.submit("a", asyncio.sleep, 1)
    failing = pool.submit("a", fail, OSError())
    waiting_for_room = asyncio.create_task(pool.enqueue("b", asyncio.sleep, 3))
    await until_blocked()
    asyncio.get_running_loop().call_later(2, pool.submit, "later", asyncio.sleep, 100)
    await pool.wait_all()
    assert now() == 4
    assert waiting_for_room.result().done()
    assert isinstance(failing.exception(), OSError)
    with pytest.raises(TimeoutError):
        await pool.wait_all(timeout=1)
    await pool.wait_all()
    assert now() == 102


async def test_an_idle_pool_yields_and_never_times_out():
    pool, turns = KeyedPool(), []
    asyncio.get_running_loop().call_soon(turns.append, 1)
    await pool.wait_all(timeout=0)
    assert turns == [1]
    await pool.aclose(timeout=0)
    await pool.aclose()


async def test_closing_refuses_outsiders_and_waits_for_follow_up_work():
    pool, log = KeyedPool(), Log()

    async def parent():
        await asyncio.sleep(1)
        await asyncio.create_task(pool.enqueue("k", log.work, "follow-up"))

    pool.submit("k", parent)
    closing = asyncio.create_task(pool.aclose())
    await until_blocked()
    with pytest.raises(Closed):
        pool.submit("k", echo, 1)
    with pytest.raises(Closed):
        await pool.process([1], echo, key=str)
    await closing
    assert log.ended == {"follow-up": 2}


async def test_closing_with_a_timeout_cancels_and_awaits_what_is_left():
    pool, log = KeyedPool(max_pending=2), Log()
    futures = [pool.submit("k", log.stubborn, "running", 3), pool.submit("k", log.work, "queued")]
    waiting = asyncio.create_task(pool.enqueue("other", log.work, "no room"))
    await until_blocked()
    with pytest.raises(TimeoutError):
        await pool.aclose(timeout=1)
    assert log.ended == {"running": 4}
    assert all(future.cancelled() for future in futures)
    assert isinstance(waiting.exception(), Closed)
    assert pool.pending == 0


@pytest.mark.parametrize("block_takes", [0, 10], ids=["at the exit", "in the block"])
async def test_a_cancelled_block_cancels_and_awaits_the_work(block_takes):
    log = Log()
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(1), KeyedPool() as pool:
            pool.submit("k", log.stubborn, "running")
            pool.submit("k", log.work, "queued")
            await asyncio.sleep(block_takes)
    assert log.ended == {"running": 2}


@pytest.mark.parametrize("block_takes", [0, 10])
async def test_a_cancel_scope_around_the_block_ends_the_work_and_waits_for_it(block_takes):
    log = Log()
    with anyio.move_on_after(1):
        async with KeyedPool() as pool:
            pool.submit("k", log.stubborn, "running")
            pool.submit("k", log.work, "queued")
            await asyncio.sleep(block_takes)
    assert log.ended == {"running": 2}


async def test_a_cancel_scope_around_process_waits_for_the_items():
    log = Log()
    with anyio.move_on_after(1):
        await KeyedPool().process(["running"], log.stubborn, key=str)
    assert log.ended == {"running": 2}


@pytest.mark.parametrize("turns", range(8))
@pytest.mark.parametrize("method", ["enqueue", "process"])
async def test_a_job_cancelled_as_it_gets_room_leaves_no_work_running(method, turns):
    log, room, running_at_cancel = Log(), asyncio.Event(), []

    async def caller():
        try:
            if method == "enqueue":
                await pool.enqueue("k", log.stubborn, "inner")
            else:
                await pool.process(["inner"], log.stubborn, key=str)
        except asyncio.CancelledError:
            running_at_cancel.extend(log.started.keys() - log.ended.keys())
            raise

    async with KeyedPool(max_pending=2) as pool:
        pool.submit("filler", room.wait)
        future = pool.submit("caller", caller)
        await until_blocked()
        room.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        future.cancel()
    assert running_at_cancel == []


async def test_an_error_in_the_block_still_waits_for_the_work():
    with pytest.raises(KeyError):  # noqa: PT012
        async with KeyedPool() as pool:
            future = pool.submit("k", asyncio.sleep, 1, "done")
            raise KeyError
    assert future.result() == "done"


WAITS_THAT_CANNOT_END = {
    "wait_all": ({}, lambda pool: pool.wait_all()),
    "aclose": ({}, lambda pool: pool.aclose()),
    "its own key": ({}, lambda pool: pool.submit("k", echo, 1)),
    "a batch with its own key": ({}, lambda pool: pool.process("jk", echo, key=str)),
    "room": ({"max_pending": 1}, lambda pool: pool.enqueue("other", echo, 1)),
    "a worker": ({"concurrency": 1}, lambda pool: pool.submit("other", echo, 1)),
    "a worker for a batch": ({"concurrency": 1}, lambda pool: pool.process("ab", echo, key=str)),
}


@pytest.mark.parametrize(("options", "wait"), WAITS_THAT_CANNOT_END.values(), ids=WAITS_THAT_CANNOT_END)
async def test_a_job_that_would_hang_gets_deadlock(options, wait):
    async with KeyedPool(**options) as pool:
        with pytest.raises(Deadlock):
            await pool.submit("k", wait, pool)
        await pool.wait_all()
        assert await pool.submit("k", echo, "still works") == "still works"


async def test_of_two_jobs_that_wait_for_each_others_key_one_gets_deadlock():
    async def cross(key):
        await asyncio.sleep(1)
        return await pool.submit(key, echo, "fine")

    async with KeyedPool() as pool:
        futures = [pool.submit("a", cross, "b"), pool.submit("b", cross, "a")]
        pool.submit("bystander", asyncio.sleep, 5)
        results = await asyncio.gather(*futures, return_exceptions=True)
    assert {type(result) for result in results} == {str, Deadlock}


async def test_a_job_may_wait_for_room_and_results_that_others_can_provide():
    async def nested():
        return await (await pool.enqueue("inner", echo, "fine"))

    async with KeyedPool(concurrency=2, max_pending=2) as pool:
        pool.submit("slow", asyncio.sleep, 5)
        assert await pool.submit("outer", nested) == "fine"
