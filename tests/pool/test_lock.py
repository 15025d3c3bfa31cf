"""Pools that share a `KeyedLock`."""

import asyncio

import pytest

from keyedlock import AcquireTimeout, Deadlock, HoldLost, KeyedLock, KeyedPool, MemoryBackend, Retry
from keyedlock.testing import override_backend
from tests.pool.helpers import Log, end_holds, fail
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


@pytest.mark.parametrize(("key", "second_starts"), [("k", 1), ("", 1), (b"", 1), (None, 0)])
async def test_two_pools_take_turns_on_a_key(key, second_starts):
    lock, log = KeyedLock(), Log()
    await asyncio.gather(*(KeyedPool(lock=lock).submit(key, log.work, n) for n in range(2)))
    assert log.started == {0: 0, 1: second_starts}
    assert not lock.active_keys


async def test_a_job_that_waits_for_the_lock_takes_no_worker():
    lock, log = KeyedLock(), Log()
    lock.submit("taken", asyncio.sleep, 1)
    async with KeyedPool(concurrency=1, lock=lock) as pool:
        pool.submit("taken", log.work, "taken")
        pool.submit("free", log.work, "free", 3)
    assert log.started == {"free": 0, "taken": 3}


async def test_a_job_can_read_its_hold():
    lock = KeyedLock()

    async def job(_):
        return lock.current_hold().fencing_token

    first, second = await KeyedPool(lock=lock).process("kk", job, key=str)
    assert first.value < second.value


async def test_the_lock_is_kept_between_attempts():
    lock = KeyedLock()
    future = KeyedPool(lock=lock, retry=Retry(3, delay=1)).submit("k", fail, OSError())
    await until_blocked()
    async with lock("k"):
        assert now() == 2
    with pytest.raises(OSError):  # noqa: PT011
        await future


@pytest.mark.parametrize(("on_lost", "kind"), [("cancel", HoldLost), ("continue", OSError)])
async def test_an_attempt_that_loses_the_hold_is_not_retried(on_lost, kind):
    attempts = []

    async def job():
        attempts.append(now())
        await asyncio.sleep(2)
        raise OSError

    pool = KeyedPool(lock=KeyedLock(max_hold=1, on_lost=on_lost), retry=Retry(3, delay=2))
    with pytest.raises(kind):
        await pool.submit("k", job)
    assert attempts == [0]


@pytest.mark.parametrize("on_lost", ["cancel", "continue"])
async def test_a_pause_that_outlasts_max_hold_costs_a_job_nothing(on_lost):
    lock, calls = KeyedLock(max_hold=1, on_lost=on_lost), []

    async def job(name):
        calls.append((name, now(), lock.current_hold().lost))
        if name == "paid":
            raise OSError

    async with KeyedPool(lock=lock, retry=Retry(3, delay=2)) as pool:
        futures = [pool.submit("k", job, name) for name in ("paid", "shipped")]
    assert calls == [("paid", 0, False), ("paid", 2, False), ("paid", 4, False), ("shipped", 4, False)]
    assert isinstance(futures[0].exception(), OSError)
    assert not lock.active_keys


@pytest.mark.parametrize("on_lost", ["cancel", "continue"])
async def test_a_job_whose_hold_is_lost_between_attempts_takes_the_lock_again(on_lost):
    backend, calls = MemoryBackend(), []
    lock = KeyedLock(name="n", backend=backend, on_lost=on_lost)

    async def job(name):
        calls.append((name, now(), lock.current_hold().lost))
        if name == "paid":
            raise OSError

    async with KeyedPool(concurrency=1, lock=lock, retry=Retry(3, delay=2)) as pool:
        futures = [pool.submit("k", job, name) for name in ("paid", "shipped")]
        await asyncio.sleep(1)
        with override_backend(backend, MemoryBackend()):  # This ends the hold.
            lock.submit("k", asyncio.sleep, 0.5)
            pool.submit("other", job, "other")
            await pool.wait_all()
    assert [call[:2] for call in calls] == [
        ("paid", 0),
        ("other", 1),
        ("paid", 2),
        ("paid", 4),
        ("shipped", 4),
    ]
    assert not any(lost for *_, lost in calls)
    assert isinstance(futures[0].exception(), OSError)


@pytest.mark.parametrize("on_lost", ["cancel", "continue"])
async def test_a_hold_lost_while_waiting_for_a_worker_is_taken_again(on_lost):
    backend = MemoryBackend()
    lock = KeyedLock(name="n", backend=backend, on_lost=on_lost)
    asyncio.get_running_loop().call_later(3, end_holds, backend)

    async def job():
        return now(), lock.current_hold().lost

    lock.submit("k", asyncio.sleep, 1)
    async with KeyedPool(concurrency=1, lock=lock) as pool:
        future = pool.submit("k", job)
        pool.submit(None, asyncio.sleep, 5)
        pool.submit(None, asyncio.sleep, 5)
    assert future.result() == (5, False)
    assert not lock.active_keys


@pytest.mark.parametrize("turns", range(4))
async def test_a_job_cancelled_as_its_unused_hold_is_lost_never_runs(turns):
    log = Log()

    def cancel_after(turns):
        if turns:
            asyncio.get_running_loop().call_soon(cancel_after, turns - 1)
        else:
            future.cancel()

    backend = MemoryBackend()
    asyncio.get_running_loop().call_later(3, end_holds, backend)
    lock = KeyedLock(
        name="n", backend=backend, on_event=lambda event: event.kind == "lost" and cancel_after(turns)
    )
    lock.submit("k", asyncio.sleep, 1)
    async with KeyedPool(concurrency=1, lock=lock) as pool:
        future = pool.submit("k", log.work, "cancelled")
        pool.submit(None, log.work, "first", 5)
        pool.submit(None, log.work, "second")
        pool.submit(None, log.work, "third")
    assert log.started == {"first": 0, "second": 5, "third": 6}


async def test_a_timeout_of_the_functions_own_is_not_taken_for_a_busy_lock():
    with pytest.raises(AcquireTimeout):
        await KeyedPool(lock=KeyedLock()).submit("k", fail, AcquireTimeout())


async def test_cancelling_a_job_that_waits_for_the_lock_leaves_nothing_behind():
    lock, log = KeyedLock(), Log()
    async with KeyedPool(concurrency=1, lock=lock) as pool, lock("k"):
        future = pool.submit("k", log.work, "cancelled")
        await until_blocked()
        future.cancel()
        pool.submit("a", log.work, "a")
        pool.submit("b", log.work, "b")
    assert log.started == {"a": 0, "b": 1}
    assert not lock.active_keys


async def test_waiting_for_a_job_while_holding_its_lock_is_a_deadlock():
    lock = KeyedLock()
    async with KeyedPool(lock=lock) as pool, lock("k"):
        assert await pool.submit("other", asyncio.sleep, 0, "fine") == "fine"
        future = pool.submit("k", asyncio.sleep, 0, "afterwards")
        for wait in future, pool.process([0], asyncio.sleep, key=lambda _: "k"), pool.wait_all():
            with pytest.raises(Deadlock, match="key 'k'"):
                await wait
    assert await future == "afterwards"
