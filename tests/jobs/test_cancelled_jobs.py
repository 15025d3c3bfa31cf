"""A job that is being cancelled stays cancelled, whatever its function raises on the way out."""

import asyncio
import contextlib
import functools
import sys

import pytest

from keyedlock import AcquireTimeout, KeyedLock, Limiter, Retry, Window
from tests.support.calls import echo, fail, forever, spawn
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = pytest.mark.usefixtures("no_errors_logged")


@pytest.fixture
def runs():
    return []


@pytest.fixture
def fails_to_roll_back(runs):
    async def charge():
        runs.append("charge")
        try:
            await asyncio.sleep(10)
        except asyncio.CancelledError:
            raise ConnectionError("rollback") from None

    return charge


@on_virtual_clock
async def test_a_cancelled_caller_is_not_retried(fails_to_roll_back, runs):
    with pytest.raises(ConnectionError):
        async with asyncio.timeout(1):
            await Limiter().run("k", fails_to_roll_back, retry=Retry(3))
    assert runs == ["charge"]


@on_virtual_clock
@pytest.mark.parametrize("method", ["run", "submit"])
async def test_work_that_a_loss_interrupted_is_not_retried(method, fails_to_roll_back, runs):
    with pytest.raises(ConnectionError):
        await getattr(Limiter(max_hold=1), method)("k", fails_to_roll_back, retry=Retry(3))
    assert runs == ["charge"]


@on_virtual_clock
@pytest.mark.parametrize("method", ["run", "submit"])
async def test_a_failed_task_group_is_still_retried(method, runs):
    async def fail():
        await asyncio.sleep(1)
        raise ConnectionError

    async def fan_out():
        runs.append("fan out")
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    with pytest.raises(ExceptionGroup):
        await getattr(Limiter(), method)("k", fan_out, retry=Retry(3))
    assert len(runs) == 3


@on_virtual_clock
@pytest.mark.parametrize("method", ["run", "submit"])
async def test_a_retry_that_is_turned_away_shows_why_it_was_needed(method):
    async def fail():
        raise ConnectionError

    with pytest.raises(AcquireTimeout) as raised:
        await getattr(Limiter(Window(1, per=60)), method)("k", fail, retry=Retry(2), timeout=1)
    assert isinstance(raised.value.__context__, ConnectionError)


@pytest.mark.parametrize("ending", ["main returns", "a job exits"])
def test_work_queued_in_the_loops_last_turn_never_starts(ending, runs):
    lock = KeyedLock()

    async def job():
        runs.append("started")

    async def queue_one():
        lock.submit("k", job)

    async def leave():
        sys.exit(3)

    async def main():
        if ending == "main returns":
            lock.submit("k", asyncio.Event().wait)
            await until_blocked()
            return asyncio.create_task(queue_one())
        lock.submit("k", leave).add_done_callback(lambda future: future.cancelled() or future.exception())
        await queue_one()
        return await asyncio.Event().wait()

    with contextlib.suppress(SystemExit):
        asyncio.run(main())
    assert not runs


async def test_partials_over_different_functions_are_different_flights():
    async def call(fn):
        return await fn()

    async def first():
        return "first"

    async def second():
        return "second"

    lock = KeyedLock()
    flights = [lock.single_flight("k", functools.partial(call, fn)) for fn in (first, second)]
    assert await asyncio.gather(*flights) == ["first", "second"]


@pytest.mark.parametrize("stop", ["cancel", "aclose"])
async def test_a_job_that_released_early_is_still_cancelled_and_awaited(stop):
    limiter, cleaned = Limiter(), []

    async def work():
        await limiter.current_hold().release()
        try:
            await forever()
        finally:
            await asyncio.sleep(1)
            cleaned.append(True)

    future = await spawn(limiter.submit("k", work))
    if stop == "cancel":
        future.cancel()
    await asyncio.gather(limiter.aclose(timeout=0 if stop == "aclose" else None), return_exceptions=True)
    assert future.cancelled()
    assert cleaned


async def test_the_id_of_a_job_that_is_cancelled_between_attempts_is_free_at_once():
    limiter = Limiter()
    await spawn(limiter.submit("k", fail, OSError(), job_id=1, retry=Retry(2, delay=10)))
    assert limiter.cancel("k", 1)
    assert await limiter.submit("k", echo, "again", job_id=1) == "again"
