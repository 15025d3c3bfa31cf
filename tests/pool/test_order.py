"""Who runs when, and how much the pool takes in."""

import asyncio
import contextvars
import gc
import weakref

import pytest

from keyedlock import KeyedPool, QueueFull, Retry
from tests.pool.helpers import Log, echo, fail
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


@pytest.mark.parametrize("key", ["k", "", b"", 0, ()])
async def test_one_key_runs_in_order_beside_other_keys(key):
    log = Log()
    async with KeyedPool() as pool:
        futures = [pool.submit(key, log.work, n) for n in range(3)]
        pool.submit("other", log.work, "other")
    assert log.started == {0: 0, 1: 1, 2: 2, "other": 0}
    assert [await future for future in futures] == [0, 1, 2]
    assert pool.pending == 0


async def test_jobs_without_a_key_are_limited_only_by_the_workers():
    log = Log()
    async with KeyedPool(concurrency=2) as pool:
        for n in range(5):
            pool.submit(None, log.work, n)
    assert log.started == {0: 0, 1: 0, 2: 1, 3: 1, 4: 2}


@pytest.mark.parametrize(("concurrency", "hot_keys"), [(1, 1), (2, 1), (2, 2), (4, 4), (4, 3)])
async def test_hot_keys_do_not_hold_up_a_cold_one(concurrency, hot_keys):
    log = Log()
    async with KeyedPool(concurrency=concurrency) as pool:
        for n in range(50 * hot_keys):
            pool.submit(n % hot_keys, log.work, n)
        await pool.submit("cold", log.work, "cold")
    assert log.started["cold"] <= 1


async def test_the_longest_chain_never_waits_for_a_worker():
    async with KeyedPool(concurrency=4) as pool:
        for key in ["hot"] * 20 + list(range(56)):
            pool.submit(key, asyncio.sleep, 1)
    assert now() == 20


async def test_a_full_pool_refuses_submit_and_serves_enqueue_in_turn():
    log = Log()
    async with KeyedPool(max_pending=2, name="orders") as pool:
        pool.submit("k", log.work, 0)
        pool.submit("k", log.work, 1)
        callers = [asyncio.create_task(pool.enqueue("k", log.work, n)) for n in (2, 3)]
        await asyncio.sleep(1.5)
        assert [caller.done() for caller in callers] == [True, False]
        assert pool.pending == 2
        with pytest.raises(QueueFull, match="KeyedPool 'orders', key 'new'"):
            pool.submit("new", log.work, "refused")
    assert log.started == {0: 0, 1: 1, 2: 2, 3: 3}


async def test_withdrawn_jobs_behind_a_stuck_key_take_no_memory():
    pool, payload = KeyedPool(max_pending=2), Log()
    stuck = pool.submit("k", asyncio.sleep, 1000)
    pool.submit("k", echo, payload).cancel()
    payload = weakref.ref(payload)
    assert payload() is None
    assert pool.pending == 1
    stuck.cancel()
    await pool.aclose()


async def test_an_idle_pool_keeps_no_key_and_no_task():
    pool, key, tasks = KeyedPool(), Log(), asyncio.all_tasks()
    await asyncio.gather(pool.submit(key, echo, 1), pool.submit(key, echo, 2))
    key = weakref.ref(key)
    await until_blocked()
    gc.collect()
    assert key() is None
    assert asyncio.all_tasks() == tasks


async def test_a_job_has_its_own_callers_context_and_never_starts_inside_submit():
    variable, seen = contextvars.ContextVar("variable"), []

    async def look():
        seen.append(variable.get())
        variable.set("leaked")

    async with KeyedPool() as pool:
        for value in "ab":
            variable.set(value)
            pool.submit("k", look)
        assert not seen
        await pool.process([1, 2], lambda _: look(), key=lambda _: "k")
    assert seen == ["a", "b", "b", "b"]


async def test_a_failure_reaches_the_future_and_the_key_goes_on():
    pool = KeyedPool()
    first, second = pool.submit("k", fail, KeyError("no")), pool.submit("k", echo, 2)
    with pytest.raises(KeyError):
        await first
    assert await second == 2


async def test_a_failure_that_nobody_retrieves_is_reported(caplog):
    async def broken():
        raise KeyError("unheard")

    async with KeyedPool() as pool:
        pool.submit("k", broken)
    await until_blocked()
    assert [record.exc_info[1].args for record in caplog.records] == [("unheard",)]


async def test_a_retry_keeps_the_key_and_lends_out_the_worker():
    log, attempts = Log(), []

    async def flaky():
        attempts.append(now())
        if len(attempts) < 3:
            raise OSError
        return "at last"

    async with KeyedPool(concurrency=1, retry=Retry(3, delay=10)) as pool:
        result = pool.submit("k", flaky)
        pool.submit("k", log.work, "same key")
        pool.submit("other", log.work, "other key", 12)
    assert result.result() == "at last"
    assert attempts == [0, 12, 22]
    assert log.started == {"other key": 0, "same key": 22}


@pytest.mark.parametrize(("error", "runs"), [(OSError(), 3), (KeyError(), 1)])
async def test_retries_end_with_the_last_error(error, runs):
    calls = []
    pool = KeyedPool(retry=Retry(3, on=OSError))
    with pytest.raises(type(error)):
        await pool.submit("k", lambda: calls.append(1) or fail(error))
    assert len(calls) == runs


async def test_a_broken_retry_policy_fails_only_that_job():
    pool = KeyedPool(retry=Retry(3, on=lambda error: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        await pool.submit("k", fail, OSError())
    assert await pool.submit("k", echo, 1) == 1


async def test_a_sync_function_is_an_error_and_is_not_run_again():
    calls = []
    with pytest.raises(TypeError, match="must be async"):
        await KeyedPool(retry=Retry(3)).submit("k", calls.append, 1)
    assert calls == [1]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"concurrency": 0}, ValueError),
        ({"concurrency": 1.5}, TypeError),
        ({"max_pending": -1}, ValueError),
        ({"retry": 3}, TypeError),
        ({"lock": asyncio.Lock()}, TypeError),
        ({"name": 7}, TypeError),
    ],
)
async def test_bad_options_are_refused_by_name(options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        KeyedPool(**options)


async def test_bad_jobs_are_refused_at_the_call():
    pool = KeyedPool()
    with pytest.raises(TypeError, match="hashable"):
        pool.submit([], echo, 1)
    with pytest.raises(ValueError, match="equal itself"):
        await pool.enqueue(float("nan"), echo, 1)
    with pytest.raises(TypeError, match="without calling it"):
        pool.submit("k", called := echo(1))
    called.close()
    assert pool.pending == 0
