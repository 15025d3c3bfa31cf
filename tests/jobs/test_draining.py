"""`wait_all` and `aclose`."""

import asyncio
import contextvars

import pytest

from keyedlock import Closed, ExecutionCancelled, Limiter, Reservoir, Retry
from tests.support.calls import assert_idle, clock, echo, fail, forever, hold_for, spawn
from tests.support.clock import now, until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


async def test_wait_all_is_not_held_up_by_later_work(lock):
    async def busy(key):
        while True:
            await hold_for(lock(key), 1)

    producers = [await spawn(busy(key)) for key in "aaab"]
    await lock.wait_all()
    assert now() == 3
    for producer in producers:
        producer.cancel()
    await asyncio.wait(producers)


async def test_wait_all_raises_no_error_of_the_work_and_always_yields(lock):
    future = lock.submit("k", fail, OSError())
    await lock.wait_all()
    assert isinstance(future.exception(), OSError)
    turned = []
    asyncio.get_running_loop().call_soon(turned.append, True)
    await lock.wait_all()
    assert turned


async def test_giving_up_on_wait_all_leaves_the_work_alone(lock):
    futures = [lock.submit("k", asyncio.sleep, 5, n) for n in range(2)]
    with pytest.raises(TimeoutError):
        await lock.wait_all(timeout=2)
    assert now() == 2
    (await spawn(lock.wait_all())).cancel()
    assert await asyncio.gather(*futures) == [0, 1]


async def test_aclose_drains_and_refuses_every_kind_of_request(lock):
    futures = [lock.submit("k", asyncio.sleep, 1) for _ in range(2)]
    closers = [await spawn(lock.aclose()) for _ in range(2)]
    for request in (
        lambda: hold_for(lock("new"), 0),
        lambda: hold_for(lock.many("new", "k"), 0),
        lambda: lock.acquire("new"),
        lambda: lock.try_acquire("new"),
        lambda: lock.run("new", echo),
        lambda: lock.submit("new", echo),
        lambda: lock.single_flight("new", echo),
    ):
        with pytest.raises(Closed):
            await request()
    await asyncio.gather(*closers)
    assert now() == 2
    assert all(future.done() for future in futures)
    await lock.aclose()


async def test_work_being_drained_may_ask_for_more(lock):
    follow_ups = []

    async def work():
        await asyncio.sleep(1)
        await asyncio.gather(lock.run("child", echo), hold_for(lock.many("a", "b"), 1))
        follow_ups.append(lock.submit("k", asyncio.sleep, 1, "done"))

    lock.submit("k", work)
    await lock.aclose()
    assert (now(), follow_ups[0].result()) == (3, "done")


async def test_aclose_out_of_time_ends_waiters_and_submitted_work_but_not_blocks(lock, caplog):
    async def slow_to_stop():
        try:
            await forever()
        finally:
            await asyncio.sleep(1)

    running = lock.submit("k", slow_to_stop)
    waiters = [lock.submit("k", pytest.fail), await spawn(lock.run("k", pytest.fail))]
    waiters.append(await spawn(lock.single_flight("k", pytest.fail)))
    flight, block = await spawn(lock.single_flight("f", forever)), await spawn(hold_for(lock("b"), 10))
    with pytest.raises(TimeoutError):
        await lock.aclose(timeout=2)
    assert now() == 3
    assert running.cancelled()
    assert [type(waiter.exception()) for waiter in waiters] == [Closed] * 3
    assert isinstance(flight.exception(), ExecutionCancelled)
    await lock.aclose()
    assert (now(), await block) == (10, 0)
    assert ["nobody is awaiting it" in message for message in caplog.messages] == [True]
    caplog.clear()
    await assert_idle(lock)


async def test_aclose_out_of_time_admits_nobody_on_the_way():
    limiter = Limiter(Reservoir(2))
    futures = [limiter.submit("k", pytest.fail, cost=3, priority=-1), limiter.submit("k", pytest.fail)]
    futures += [limiter.submit("k", pytest.fail, cost=3, priority=-2)]
    with pytest.raises(TimeoutError):
        await limiter.aclose(timeout=0)
    assert [type(future.exception()) for future in futures] == [Closed] * 3


async def test_a_cancelled_aclose_stays_closed_and_leaves_the_work(lock):
    futures = [lock.submit("k", asyncio.sleep, 5), lock.submit("k", clock)]
    (await spawn(lock.aclose(timeout=1))).cancel()
    with pytest.raises(Closed):
        lock.submit("k", echo)
    assert await futures[1] == 5


@pytest.mark.parametrize("method", ["run", "submit"])
@pytest.mark.parametrize(("timeout", "error", "end"), [(None, OSError, 20), (15, Closed, 15)])
async def test_aclose_drains_retries_for_as_long_as_it_may(method, timeout, error, end):
    limiter = Limiter()
    job = await spawn(getattr(limiter, method)("k", fail, OSError(), retry=Retry(3, delay=10)))
    await asyncio.gather(limiter.aclose(timeout=timeout), job, return_exceptions=True)
    await until_blocked()
    assert (now(), type(job.exception())) == (end, error)


async def test_a_task_spawned_between_two_blocks_is_a_newcomer(lock):
    async def newcomer():
        await asyncio.sleep(1)
        await lock.run("new", echo)

    async def parent():
        await hold_for(lock("k"), 0)
        child = asyncio.create_task(newcomer())
        await hold_for(lock("k"), 2)
        return await child

    task = await spawn(parent())
    await lock.aclose()
    with pytest.raises(Closed):
        await task


async def test_a_server_spawned_by_a_task_that_has_ended_serves_newcomers(lock):
    """A handler can be given the `id()` of the start-up task, whose context they all inherit."""

    async def start_up():
        await hold_for(lock("k"), 0)
        return contextvars.copy_context()

    server = await asyncio.create_task(start_up())
    await until_blocked()
    handlers = [asyncio.create_task(hold_for(lock(n), 1), context=server.copy()) for n in range(1, 100)]
    closing = await spawn(lock.aclose())
    with pytest.raises(Closed):
        await asyncio.create_task(lock.run("new", echo), context=server.copy())
    await asyncio.gather(closing, *handlers)
