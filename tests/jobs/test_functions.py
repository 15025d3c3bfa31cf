"""`run`, `submit`, `single_flight`, `guard` and executions."""

import asyncio
import contextvars
import functools
import inspect

import pytest

from keyedlock import AcquireTimeout, Deadlock, ExecutionCancelled, KeyedLock, Limiter, QueueFull, Window
from tests.support.calls import append, assert_idle, clock, echo, fail, forever, hold_for, spawn
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]

REQUEST = contextvars.ContextVar("request")


async def test_run_uses_the_callers_task(one_slot):
    async def whoami(a, b):
        return asyncio.current_task(), a, b

    assert await one_slot.run("k", whoami, 1, 2) == (asyncio.current_task(), 1, 2)


@pytest.mark.parametrize("method", ["run", "submit", "single_flight"])
async def test_errors_reach_the_caller_and_free_the_key(lock, method):
    call = getattr(lock, method)
    with pytest.raises(OSError, match="boom"):
        await call("k", fail, OSError("boom"))
    with pytest.raises(TypeError, match="async function"):
        await call("k", lambda: 1)
    with pytest.raises(ZeroDivisionError):
        await call("k", lambda: 1 / 0)
    await assert_idle(lock)


@pytest.mark.parametrize("method", ["run", "submit", "single_flight"])
async def test_current_hold_is_the_innermost_of_that_primitive(lock, method):
    other = KeyedLock()

    async def keys():
        return lock.current_hold().key, other.current_hold().key

    async def outer():
        return await lock.run("inner", keys), await keys()

    assert await getattr(lock, method)("k", other.run, "o", outer) == (("inner", "o"), ("k", "o"))
    with pytest.raises(RuntimeError, match="current_hold"):
        lock.current_hold()


async def test_submit_takes_its_place_at_once_and_runs_nothing_inside_a_call(lock):
    order = []
    hold = await lock.acquire("k")
    futures = [lock.submit("k", append, order, 1), lock.submit("free", append, order, 0)]
    await hold.release()
    assert order == []
    await lock.run("k", append, order, 2)
    await asyncio.gather(*futures)
    assert order == [0, 1, 2]


async def test_submitted_work_has_its_callers_context_and_not_the_releasers(lock):
    async def read():
        return REQUEST.get()

    futures = []
    for value in "abc":
        REQUEST.set(value)
        futures.append(lock.submit("k", read))
    assert await asyncio.gather(*futures) == ["a", "b", "c"]


async def test_cancelled_work_keeps_the_key_until_it_has_ended(lock):
    async def slow_to_stop():
        try:
            await forever()
        finally:
            await asyncio.sleep(3)

    running, withdrawn, heir = [lock.submit("k", fn) for fn in (slow_to_stop, pytest.fail, clock)]
    await until_blocked()
    withdrawn.cancel()
    assert (await lock.status("k")).waiting == 1
    running.cancel()
    assert await heir == 3
    await assert_idle(lock)


async def test_submit_raises_queue_full_at_the_call_and_times_out_in_the_future():
    lock = KeyedLock(max_waiters=1)
    await lock.acquire("k")
    waiter = lock.submit("k", echo, timeout=2)
    with pytest.raises(QueueFull):
        lock.submit("k", echo)
    for future in (lock.submit("k", echo, timeout=0), waiter):
        with pytest.raises(AcquireTimeout):
            await future
    assert now() == 2


async def test_a_long_queue_needs_no_deep_stack(lock):
    futures = [lock.submit("k", echo) for _ in range(1500)]
    for future in futures[:-1]:
        future.cancel()
    await futures[-1]


async def test_a_flight_is_shared_outlives_a_caller_and_caches_nothing(lock):
    runs = []

    def caller():
        async def refresh():
            runs.append(now())
            return await asyncio.sleep(1, len(runs))

        return lock.single_flight("k", refresh)

    callers = [await spawn(caller()) for _ in range(10)]
    callers[0].cancel()
    assert await asyncio.gather(*callers[1:]) == [1] * 9
    assert await caller() == 2
    assert runs == [0, 1]
    await assert_idle(lock)


async def test_a_flight_shares_its_failure(lock):
    error = OSError()
    callers = [lock.single_flight("k", fail, error) for _ in range(3)]
    assert await asyncio.gather(*callers, return_exceptions=True) == [error] * 3


async def test_other_functions_objects_and_keys_get_their_own_flights(lock):
    class Client:
        async def refresh(self):
            return self

    a, b = Client(), Client()
    calls = [("k", a.refresh), ("k", b.refresh), ("k", functools.partial(echo, 1)), ("k", lambda: echo(2))]
    calls += [("j", functools.partial(echo, 3)), ("k", functools.partial(echo, 4))]
    assert await asyncio.gather(*(lock.single_flight(*call) for call in calls)) == [a, b, 1, 2, 3, 4]


async def test_a_started_flight_runs_on_with_no_callers(lock):
    caller = await spawn(lock.single_flight("k", asyncio.sleep, 4, "token"))
    caller.cancel()
    await asyncio.sleep(1)
    assert await lock.single_flight("k", asyncio.sleep, 4, "token") == "token"
    assert now() == 4


async def test_an_unstarted_flight_goes_with_its_last_caller(lock):
    hold = await lock.acquire("k")
    callers = [await spawn(lock.single_flight("k", pytest.fail)) for _ in range(2)]
    for caller, waiting in zip(callers, (1, 0), strict=True):
        caller.cancel()
        await until_blocked()
        assert (await lock.status("k")).waiting == waiting
    await hold.release()
    await assert_idle(lock)


async def test_each_caller_of_a_flight_keeps_its_own_timeout(lock):
    holder = await spawn(hold_for(lock("k"), 2))
    callers = [lock.single_flight("k", asyncio.sleep, 5, "ok", timeout=t) for t in (1, 0, 3, None)]
    results = await asyncio.gather(*callers, holder, return_exceptions=True)
    assert [type(result) for result in results[:4]] == [AcquireTimeout] * 3 + [str]
    assert await lock.single_flight("k", asyncio.sleep, 5, "slow", timeout=1) == "slow"


async def test_a_flight_that_joins_itself_is_a_deadlock(lock):
    async def recurse():
        await lock.single_flight("k", recurse)

    with pytest.raises(Deadlock):
        await lock.single_flight("k", recurse)


async def test_an_execution_gives_the_result_and_its_wait_can_be_cancelled(lock):
    assert lock.current_execution("k") is None
    for method in (lock.run, lock.submit):
        work = await spawn(method("k", asyncio.sleep, 1, "result"))
        execution = lock.current_execution("k")
        (await spawn(execution)).cancel()
        assert [await execution, await execution, await work] == ["result"] * 3


async def test_an_execution_gives_a_blocks_none_its_error_or_its_cancellation(lock):
    block = await spawn(hold_for(lock("k"), 1))
    assert await lock.current_execution("k") is None
    block = await spawn(lock.run("k", asyncio.wait_for, forever(), 1))
    with pytest.raises(TimeoutError):
        await lock.current_execution("k")
    assert isinstance(block.exception(), TimeoutError)
    block = await spawn(hold_for(lock("k"), 1))
    block.cancel()
    with pytest.raises(ExecutionCancelled):
        await lock.current_execution("k")


async def test_the_current_execution_is_the_oldest():
    limiter = Limiter(concurrency=2)
    futures = [limiter.submit("k", asyncio.sleep, seconds, seconds) for seconds in (2, 1)]
    assert await limiter.current_execution("k") == 2
    await asyncio.gather(*futures)


async def test_guard_reads_its_key_however_it_was_passed(one_slot):
    async def handle(order, user_id: int = 7, *, key=None, timeout=None) -> tuple:
        """Docs."""
        return one_slot.current_hold().key, key, timeout

    guarded = one_slot.guard(key="user_id")(handle)
    assert (inspect.signature(guarded), guarded.__doc__) == (inspect.signature(handle), "Docs.")
    assert inspect.iscoroutinefunction(guarded)
    assert await guarded("o") == (7, None, None)
    assert await guarded("o", 1, key="mine", timeout="also") == (1, "mine", "also")
    assert (await guarded(user_id=2, order="o"))[0] == 2
    assert (await one_slot.guard(key=lambda user_id, order: (order, user_id))(handle)("o"))[0] == ("o", 7)


async def test_guard_on_a_method_reads_the_cost():
    limiter = Limiter(Window(5, per=10))

    class Api:
        @limiter.guard(cost=lambda text: len(text))
        async def send(self, text):
            return now()

    assert [await Api().send(text) for text in ("abc", "de", "f")] == [0, 0, 10]
