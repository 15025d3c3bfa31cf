"""Waits for work rather than for a key: for a flight, an execution, or all that is unfinished."""

import asyncio
import contextlib

import pytest

from keyedlock import AcquireTimeout, Deadlock, HoldLost, KeyedLock, KeyedPool
from tests.deadlock.helpers import TIME_LIMITS, is_deadlock, kinds, outcomes
from tests.support.clock import now
from tests.support.loops import on_every_loop, on_virtual_clock


def opposite_flights(lock, around=lambda work: work, **options):
    """Return two flights that join each other. `around` and `options` apply to one of the joins."""
    barrier = asyncio.Barrier(2)

    async def user():
        await barrier.wait()
        return await around(lock.single_flight("team", team, **options))

    async def team():
        await barrier.wait()
        return await lock.single_flight("user", user)

    return lock.single_flight("user", user), lock.single_flight("team", team)


async def logged_by(work, caplog):
    """Return what work that hangs has logged, which must be nothing in its first ten minutes."""
    task = asyncio.ensure_future(work)
    await asyncio.sleep(599)
    assert not caplog.messages
    await asyncio.sleep(5000)
    assert task.cancel()
    return caplog.messages


@on_every_loop
async def test_flights_that_join_each_other_raise(backend):
    errors = await outcomes(*opposite_flights(KeyedLock(name="flights", backend=backend)))
    assert [type(error) for error in errors] == [Deadlock, Deadlock]
    for key in "user", "team":
        assert f"for the flight of KeyedLock 'flights', key {key!r}" in str(errors[0])


@on_virtual_clock
async def test_a_crawler_that_skips_the_links_that_lead_back_finishes_soon():
    lock, crawled = KeyedLock(), []

    async def follow(page):
        with contextlib.suppress(Deadlock):
            await lock.single_flight(page, crawl, page)

    async def crawl(page):
        await asyncio.sleep(1)
        await asyncio.gather(*map(follow, [0] if page else range(1, 500)))
        crawled.append(page)

    await outcomes(follow(0))
    assert sorted(crawled) == list(range(500))
    assert now() < 5


@on_virtual_clock
@pytest.mark.parametrize("limit", TIME_LIMITS)
async def test_a_timeout_around_a_join_is_left_to_end_the_circle(limit):
    flights = opposite_flights(KeyedLock(), lambda work: limit(work, 20))
    assert (await kinds(*flights), now()) == ([TimeoutError] * 2, 20)


@on_virtual_clock
async def test_a_joins_own_timeout_is_left_to_end_the_circle():
    assert (await kinds(*opposite_flights(KeyedLock(), timeout=20)), now()) == ([AcquireTimeout] * 2, 20)


@on_virtual_clock
async def test_max_hold_is_left_to_end_a_circle_of_flights():
    errors = await outcomes(*opposite_flights(KeyedLock(max_hold=20)))
    assert all(isinstance(error, HoldLost) for error in errors)


@on_virtual_clock
async def test_a_sibling_that_may_yet_fail_makes_a_circle_of_flights_uncertain():
    async def fail():
        await asyncio.sleep(20)
        raise KeyError

    errors = await outcomes(*opposite_flights(KeyedLock(), lambda work: asyncio.gather(work, fail())))
    assert (any(map(is_deadlock, errors)), now()) == (False, 20)


@on_virtual_clock
async def test_a_circle_of_flights_is_logged_once_if_it_may_not_raise(caplog):
    flights = asyncio.gather(*opposite_flights(KeyedLock(on_deadlock="log")))
    await asyncio.sleep(500)
    [message] = caplog.messages
    assert message.startswith("Deadlock: flights wait for one another")
    assert flights.cancel()
    await outcomes(flights)


@on_virtual_clock
async def test_only_a_later_caller_of_a_hung_flight_is_warned_of(caplog):
    lock, gate = KeyedLock(), asyncio.Event()
    callers = asyncio.gather(lock.single_flight("k", gate.wait), lock.single_flight("k", gate.wait))
    [message] = await logged_by(asyncio.wait([callers]), caplog)
    assert "for a flight to end. KeyedLock, key 'k' is held by job 'k' of KeyedLock" in message
    gate.set()
    assert await callers == [True, True]


@on_virtual_clock
async def test_holders_that_await_each_others_execution_are_warned_of(caplog):
    lock = KeyedLock()

    async def cross(mine, theirs):
        async with lock(mine):
            await asyncio.sleep(1)
            await lock.current_execution(theirs)

    first, second = await logged_by(asyncio.wait_for(asyncio.gather(cross(1, 2), cross(2, 1)), None), caplog)
    for key in 1, 2:
        assert f"for an execution to end. KeyedLock, key {key} is held by task" in first + second


@on_virtual_clock
@pytest.mark.parametrize("make", [KeyedLock, KeyedPool])
@pytest.mark.parametrize("method", ["wait_all", "aclose"])
@pytest.mark.parametrize("inside", [True, False])
async def test_a_drain_behind_a_hung_job_is_warned_of_once(make, method, inside, caplog):
    runner = make()

    async def job():
        await asyncio.gather(getattr(runner, method)() if inside else asyncio.Event().wait())

    future = runner.submit("k", job)
    [message] = await logged_by(asyncio.Event().wait() if inside else getattr(runner, method)(), caplog)
    assert f"600 seconds for the work of {make.__name__} to end" in message
    assert "'k'" in message
    assert f" at {__file__}:" in message
    future.cancel()
    await runner.wait_all()


@on_virtual_clock
@pytest.mark.parametrize("make", [KeyedLock, KeyedPool])
async def test_a_long_drain_of_work_that_moves_is_not_warned_of(make, caplog):
    runner = make()
    for _ in range(20):
        runner.submit("k", asyncio.sleep, 200)
    await runner.aclose()
    assert (caplog.messages, now()) == ([], 4000)


@on_virtual_clock
async def test_a_drain_is_warned_of_once_however_often_its_work_stalls(caplog):
    lock = KeyedLock()
    for key in 1, 2, 3:
        lock.submit(key, asyncio.sleep, 1000 * key)
    await lock.wait_all()
    assert len(caplog.messages) == 1


@on_virtual_clock
async def test_each_caller_of_a_hung_flight_has_its_own_ten_minutes(caplog):
    lock, gate, callers = KeyedLock(), asyncio.Event(), []
    for name in "first", "second", "third":
        callers.append(asyncio.create_task(lock.single_flight("k", gate.wait), name=name))
        await asyncio.sleep(250)
    for name in "second", "third":
        await asyncio.sleep(99)
        assert not caplog.messages
        await asyncio.sleep(151)
        [message] = caplog.messages
        assert message.startswith(f"task {name!r} has waited over 600 seconds")
        caplog.clear()
    gate.set()
    assert await asyncio.gather(*callers) == [True] * 3


@on_virtual_clock
async def test_a_pool_that_has_been_idle_is_still_warned_of(caplog):
    async with KeyedPool() as pool:
        for _ in range(2):
            await asyncio.gather(pool.submit("k", asyncio.sleep, 1000), pool.submit("k", asyncio.sleep, 1))
    assert len(caplog.messages) == 2
