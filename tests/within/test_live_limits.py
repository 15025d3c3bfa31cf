"""A request that reaches a backend long after its function was asked goes by the newest answer."""

import asyncio
import gc
import weakref

import pytest

from keyedlock import GLOBAL, KeyedLock, KeyedPool, Limiter, NeverFits, Retry, Semaphore, Window
from keyedlock._primitives.primitive import factory_of
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.remote import soon, until_waiting


@pytest.fixture
def plan():
    return {GLOBAL: Window(100, per=3600)}


@pytest.fixture
def outer(connect, plan):
    return Limiter(plan.get, name="outer", backend=connect())


def cancel(jobs):
    for job in jobs:
        job.cancel()


@pytest.mark.parametrize("brought_by", ["refresh", "the outer's request", "the inner's request"])
@pytest.mark.parametrize("has_middle", [False, True])
async def test_a_stricter_outer_holds_back_work_that_was_submitted_before(
    outer, plan, brought_by, has_middle
):
    inner = Limiter(concurrency=1, within=Limiter(within=outer) if has_middle else outer)
    async with inner("k"):
        jobs = [inner.submit("k", echo) for _ in range(5)]
        plan[GLOBAL] = Window(2, per=3600)
        if brought_by == "refresh":
            await outer.refresh()
        elif brought_by == "the outer's request":
            await outer.run(GLOBAL, echo, cost=0)
        else:
            jobs.append(inner.submit("k", echo))
    await until_waiting(outer, 1, GLOBAL)
    await soon(jobs[0])
    assert sum(job.done() for job in jobs) == 1
    cancel(jobs)


async def test_work_that_no_longer_fits_the_outer_is_refused_when_it_gets_there(outer, plan):
    inner = Limiter(concurrency=1, within=outer)
    async with inner("k"):
        large, small = inner.submit("k", echo, cost=50), inner.submit("k", echo)
        plan[GLOBAL] = Window(2, per=3600)
        await outer.refresh()
    with pytest.raises(NeverFits) as caught:
        await soon(large)
    assert caught.value.name == "outer"
    await soon(small)


async def test_work_that_waits_for_its_own_key_passes_on_the_outers_new_limits(outer, plan):
    inner = Limiter(concurrency=1, within=outer)
    plan[GLOBAL] = Window(1, per=3600)
    async with inner("k"):
        waiter = outer.submit(GLOBAL, echo)
        await until_waiting(outer, 1, GLOBAL)
        plan[GLOBAL] = Window(2, per=3600)
        job = inner.submit("k", echo)
        await soon(waiter)
        job.cancel()


@pytest.mark.parametrize("cost", [1, 3])
async def test_work_in_the_backlog_goes_by_the_newest_limits_of_its_own_key(connect, cost):
    plan, outer = {"k": Window(100, per=3600)}, Semaphore(1)
    inner = Limiter(plan.get, name="n", backend=connect(), within=outer)
    await inner.run("k", echo, cost=2)
    async with outer():
        jobs = [inner.submit("k", echo, cost=cost) for _ in range(3)]
        await until_waiting(outer, 1, GLOBAL)
        await until_waiting(inner, 2)
        plan["k"] = Window(2, per=3600)
        await inner.refresh("k")
        jobs[0].cancel()
        await until_waiting(outer, 0, GLOBAL)
    if cost == 3:
        errors = await soon(asyncio.gather(*jobs[1:], return_exceptions=True))
        assert [type(error) for error in errors] == [NeverFits] * 2
    else:
        await until_waiting(inner, 2)
        assert (await inner.status("k")).holders == ()
    cancel(jobs)


@pytest.mark.parametrize("is_within", [False, True])
async def test_a_retry_on_an_idle_key_goes_by_the_newest_limits(outer, plan, is_within):
    attempts = []

    async def flaky():
        attempts.append(None)
        plan[GLOBAL] = Window(1, per=3600)
        await outer.refresh()
        raise OSError

    limiter = Limiter(within=outer) if is_within else outer
    job = limiter.submit(GLOBAL, flaky, retry=Retry(3, delay=0))
    await until_waiting(outer, 1, GLOBAL)
    assert len(attempts) == 1
    job.cancel()


async def test_no_key_is_remembered_once_its_work_has_ended():
    class Key:
        pass

    key, outer = Key(), Semaphore(lambda key: 1)
    inner = Limiter(concurrency=1, within=outer, outer_key=lambda key: key)
    await asyncio.gather(*[inner.submit(key, echo, retry=Retry(2)) for _ in range(3)])
    await asyncio.sleep(0)
    key = weakref.ref(key)
    gc.collect()
    assert key() is None


@pytest.mark.parametrize("level", ["its own", "the outer's"])
async def test_many_asks_for_its_later_keys_under_the_newest_limits(connect, level):
    plan = dict.fromkeys(["a", "b", GLOBAL], 2)
    outer = None if level == "its own" else Semaphore(plan.get, name="outer", backend=connect())
    slots = Semaphore(plan.get, name="n", backend=connect(), within=outer)

    async def take_both():
        async with slots.many("a", "b", weight=2):
            pass

    first, last = sorted("ab", key=factory_of(slots).states.get().keyspace.rank)
    async with slots(first):
        taker = asyncio.create_task(take_both())
        await until_waiting(slots, 1, first)
        primitive, key = (slots, last) if outer is None else (outer, GLOBAL)
        plan[key] = 1
        await primitive.refresh(key)
    with pytest.raises(NeverFits):
        await soon(taker)
    assert (await slots.status(first)).holders == ()


@pytest.mark.parametrize("through", ["limiter", "lock"])
async def test_a_pools_queued_jobs_go_by_the_newest_limits(outer, plan, through):
    async def tighten():
        plan[GLOBAL] = Window(1, per=3600)
        await outer.refresh()

    pool = KeyedPool(concurrency=1, **{through: outer if through == "limiter" else KeyedLock(within=outer)})
    jobs = [pool.submit("k", work) for work in (tighten, echo, echo)]
    await until_waiting(outer, 1, GLOBAL)
    assert [job.done() for job in jobs[1:]] == [False, False]
    cancel(jobs)
    await soon(pool.aclose())


@on_servers
async def test_a_waiter_that_moves_to_its_fallback_goes_by_the_newest_limits(connect, proxy):
    plan = {"k": Window(100, per=3600)}
    local = Limiter(plan.get)
    backend = connect(proxy.url, unavailable_after=0.3)
    limiter = Limiter(Window(1, per=3600), fallback=local, name="n", backend=backend)
    await limiter.run("k", echo)
    jobs = [limiter.submit("k", echo) for _ in range(3)]
    await until_waiting(limiter, 3)
    plan["k"] = Window(1, per=3600)
    await local.refresh("k")
    proxy.refuse()
    proxy.cut()
    await limiter.try_acquire("k")  # Notices the outage.
    await until_waiting(local, 2)
    await soon(jobs[0])
    assert [job.done() for job in jobs] == [True, False, False]
    cancel(jobs)
