"""Combinations of features that once went wrong."""

import asyncio
import contextlib
import gc
import sys
import weakref

import pytest

from keyedlock import (
    GLOBAL,
    AcquireTimeout,
    BackendUnavailable,
    KeyedLock,
    Limiter,
    MemoryBackend,
    Semaphore,
    Window,
)
from tests.combinations.flaky import FlakyBackend, ServerGone
from tests.support.calls import append
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


@pytest.fixture
def backend():
    return FlakyBackend(0.001, unavailable_after=0.25)


async def test_job_that_the_outers_hook_cancels_never_runs_beside_the_next_holder():
    to_cancel, running, seen_running = [], set(), []

    def cancel_once(event):
        if event.kind == "acquired" and to_cancel:
            to_cancel.pop().cancel()

    async def work(name):
        running.add(name)
        seen_running.append(set(running))
        try:
            await asyncio.sleep(1)
        finally:
            await asyncio.sleep(1)  # A rollback, which needs the key too.
            running.remove(name)

    lock = KeyedLock(within=Semaphore(1, on_event=cancel_once))
    first, second = lock.submit("k", work, "first"), lock.submit("k", work, "second")
    to_cancel.append(first)
    await asyncio.sleep(10)
    assert seen_running in ([{"first"}, {"second"}], [{"second"}])
    assert first.cancelled()
    assert second.result() is None
    assert not lock.active_keys


@pytest.mark.parametrize("is_within", [False, True])
async def test_request_whose_own_hook_lets_it_in_starts_in_its_turn(is_within, start):
    started = []

    def make_room(event):
        if event.kind == "queued" and to_cancel:
            to_cancel.pop().cancel()
            semaphore.submit("k", note, "later")

    async def note(name):
        started.append(name)

    to_cancel = []
    semaphore = Semaphore(5, on_event=make_room, within=Limiter() if is_within else None)
    semaphore.submit("k", asyncio.sleep, 10)
    heavy = semaphore.submit("k", note, "heavy", weight=5)
    start(semaphore.run("k", note, "earlier"))
    await asyncio.sleep(1)
    to_cancel.append(heavy)
    await semaphore.run("k", note, "own")
    await semaphore.aclose()
    assert started == ["earlier", "own", "later"]


async def test_waiters_at_a_fallback_return_to_the_backend_in_order(backend, start):
    limiter = Limiter(Window(50, per=60), fallback=Limiter(Window(2, per=60)), name="api", backend=backend)
    started = []

    async def call(number):
        async with limiter() as hold:
            started.append((number, hold.is_fallback))

    backend.disconnect()
    for number in range(6):
        start(call(number))
    await asyncio.sleep(1)
    assert started == [(0, True), (1, True)]
    backend.reconnect()
    await asyncio.sleep(1)
    assert started[2:] == [(number, False) for number in range(2, 6)]


async def test_fallback_adds_nothing_to_the_limit_once_the_backend_is_back(backend, start):
    limiter = Limiter(Window(50, per=1), fallback=Limiter(Window(25, per=1)), name="api", backend=backend)
    starts = []

    async def call():
        async with limiter():
            starts.append(now())

    backend.disconnect()
    calls = [start(call()) for _ in range(200)]
    await asyncio.sleep(1)
    backend.reconnect()
    await asyncio.gather(*calls, *(call() for _ in range(200)))
    assert sum(3 <= each < 4 for each in starts) == 50


async def test_tenant_is_not_held_up_by_its_waiter_at_the_outers_fallback(backend, start):
    provider = Limiter(Window(500, per=60), fallback=Limiter(Window(2, per=60)), name="api", backend=backend)
    tenants = Limiter(within=provider)

    async def call(**options):
        async with tenants("acme", **options) as hold:
            return hold.is_fallback

    backend.disconnect()
    calls = [start(call()) for _ in range(4)]
    await asyncio.sleep(1)
    backend.reconnect()
    assert await call(timeout=5) is False
    assert await asyncio.gather(*calls) == [True, True, False, False]


async def test_fallback_admits_a_short_timeout_that_waits_behind_longer_ones():
    backend = FlakyBackend(0.001, unavailable_after=10)
    provider = Limiter(
        Window(500, per=60), fallback=Limiter(Window(100, per=60)), name="api", backend=backend
    )
    tenants = Limiter(within=provider)

    async def call(timeout):
        async with tenants("acme", timeout=timeout) as hold:
            return hold.is_fallback

    backend.disconnect()
    calls = [call(timeout) for timeout in [2] * 20 + [0.5] * 20]
    assert await asyncio.gather(*calls, return_exceptions=True) == [True] * 40


async def test_timeout_of_many_moves_the_request_ahead_of_it_to_the_outers_fallback(start):
    backend = FlakyBackend(unavailable_after=10)
    lock = KeyedLock(within=Semaphore(2, fallback=Semaphore(2), name="api", backend=backend))
    backend.disconnect()
    start(lock.run("a", asyncio.sleep, 5))
    await asyncio.sleep(0)
    with pytest.raises(AcquireTimeout) as raised:
        async with lock.many("a", "b", timeout=1):
            pass
    assert not isinstance(raised.value, BackendUnavailable)


class Result:
    pass


@pytest.mark.parametrize("option", ["within", "fallback"])
async def test_chain_of_jobs_keeps_no_finished_result(option):
    semaphore = Semaphore(1, name="chain", backend=MemoryBackend(), **{option: Semaphore(1)})
    results, kept = weakref.WeakSet(), asyncio.get_running_loop().create_future()

    async def job(left):
        await asyncio.sleep(1)
        if left:
            semaphore.submit("k", job, left - 1)
        else:
            gc.collect()
            kept.set_result(len(results))
        results.add(result := Result())
        return result

    semaphore.submit("k", job, 50)
    assert await kept <= 1  # The last job's context may have the job that submitted it.
    await semaphore.aclose()


@contextlib.contextmanager
def calls_in_each_turn(up_to):
    """Count function calls, as time would depend on the machine. Counting is slow, so it stops at `up_to`."""
    turns, before = [0], sys.getprofile()

    def count(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "select":
            turns.append(0)
        elif event in ("call", "c_call"):
            turns[-1] += 1
            if turns[-1] >= up_to:
                sys.setprofile(before)

    sys.setprofile(count)
    try:
        yield turns
    finally:
        sys.setprofile(before)


@contextlib.asynccontextmanager
async def nested_waiters(tasks, slots):
    """Have tasks hold a key of their own and wait for a pool, whose holders wait too. It is no deadlock."""
    users, pool, api = KeyedLock(), Semaphore(slots), Semaphore(1)

    async def call(user):
        async with users(user), pool(), api():
            return user

    async with api(GLOBAL):
        calls = [asyncio.create_task(call(user)) for user in range(tasks)]
        yield
    assert await asyncio.gather(*calls) == list(range(tasks))


async def test_looking_for_circles_is_linear_in_the_waiters():
    async def work_for(tasks):
        with calls_in_each_turn(up_to=10**7) as turns:
            async with nested_waiters(tasks, slots=tasks // 4):
                await asyncio.sleep(5)
        return sum(turns)

    assert await work_for(400) < 5 * await work_for(100)


async def test_looking_for_circles_among_many_waiters_holds_up_no_turn():
    too_many = 500_000  # 50 ms, at 100 ns a call.
    async with nested_waiters(10_000, slots=500):
        await asyncio.sleep(0.001)
        with calls_in_each_turn(up_to=too_many) as turns:
            await asyncio.sleep(5)
    assert max(turns) < too_many


@pytest.mark.parametrize("level", ["own", "outer"])
async def test_waiter_gets_the_backends_own_error_whatever_its_constructor(level, start):
    backend = FlakyBackend(has_own_error=True)
    remote = Semaphore(1, name="remote", backend=backend)
    primitive = remote if level == "own" else KeyedLock(within=remote)
    backend.disconnect()
    waiter = start(primitive.acquire("k"))
    await asyncio.sleep(10)
    assert waiter.done()
    assert isinstance(waiter.exception(), ServerGone)
    assert not primitive.active_keys


async def test_enqueue_keeps_order_at_a_fallback_with_more_slots():
    backend, outer, started = FlakyBackend(), Semaphore(1), []
    inner = Semaphore(1, name="inner", backend=backend, within=outer, fallback=Semaphore(4))
    backend.disconnect()
    blocker = await outer.acquire()
    first = inner.submit("k", append, started, "first")
    second = await inner.enqueue("k", append, started, "second", outer_key="free")
    await asyncio.sleep(10)
    await blocker.release()
    await asyncio.gather(first, second)
    assert started == ["first", "second"]
