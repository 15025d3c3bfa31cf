"""A limiter's `retry`, `job_id` and `cancel`."""

import asyncio

import pytest

from keyedlock import AcquireTimeout, Duplicate, ExecutionCancelled, HoldLost, Limiter, Retry, Window
from tests.support.calls import assert_idle, clock, echo, fail, forever, spawn
from tests.support.clock import now, until_blocked
from tests.support.distant import DistantBackend
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]
both_ways = pytest.mark.parametrize("method", ["run", "submit"])


def flaky(failures):
    async def attempt():
        attempt.times.append(now())
        if len(attempt.times) <= failures:
            raise OSError(len(attempt.times))
        return "ok"

    attempt.times = []
    return attempt


@both_ways
async def test_each_attempt_queues_and_pays_again(method):
    events, fn = [], flaky(2)
    limiter = Limiter(Window(1, per=10), on_event=events.append)
    job = await spawn(getattr(limiter, method)("k", fn, retry=Retry(3, delay=1)))
    assert await limiter.submit("k", clock) == 10
    assert (await job, fn.times) == ("ok", [0, 20, 30])
    assert [event.error.args for event in events if event.kind == "retry"] == [(1,), (2,)]
    await assert_idle(limiter)


@both_ways
@pytest.mark.parametrize(
    ("retry", "expected"),
    [
        (Retry(1), [0]),
        (Retry(3, delay=lambda attempt, error: 10 * attempt), [0, 10, 30]),
        (Retry(3, on=KeyError), [0]),
        (Retry(5, on=lambda error: error.args == (1,), delay=0), [0, 0]),
    ],
)
async def test_the_policy_decides_and_the_last_error_is_raised(method, retry, expected):
    fn = flaky(9)
    with pytest.raises(OSError, match=str(len(expected))):
        await getattr(Limiter(), method)("k", fn, retry=retry)
    assert fn.times == expected


async def test_the_default_delay_grows_to_a_cap():
    fn = flaky(14)
    await Limiter().run("k", fn, retry=Retry(15))
    assert 0.05 <= fn.times[1] <= 0.1
    assert 15 <= fn.times[-1] - fn.times[-2] <= 30


@both_ways
async def test_only_the_functions_own_errors_are_retried(method):
    call = getattr(Limiter(Window(1, per=100), max_hold=1), method)
    with pytest.raises(HoldLost):
        await call("k", forever, retry=Retry(3))
    with pytest.raises(AcquireTimeout):
        await call("k", echo, retry=Retry(3), timeout=1)
    assert now() == 2


@both_ways
async def test_a_policy_that_raises_ends_the_job(method):
    limiter = Limiter()
    with pytest.raises(ZeroDivisionError) as caught:
        await getattr(limiter, method)("k", flaky(1), retry=Retry(2, on=lambda error: 1 / 0), job_id=1)
    assert isinstance(caught.value.__context__, OSError)
    await assert_idle(limiter)


async def test_a_duplicate_is_raised_at_the_call_and_leaks_no_slot():
    limiter = Limiter(concurrency=2)
    job = limiter.submit("k", asyncio.sleep, 1, job_id="a")
    for _ in range(3):
        with pytest.raises(Duplicate):
            limiter.submit("k", echo, job_id="a")
    assert await limiter.run("k", clock) == 0
    await job
    assert await limiter.submit("k", echo, 1, job_id="a") == 1
    await assert_idle(limiter)


@both_ways
@pytest.mark.parametrize("stage", ["queued", "running", "between attempts"])
async def test_cancel_ends_a_job_at_any_stage(method, stage):
    limiter = Limiter(concurrency=1)
    if stage == "queued":
        await limiter.pause("k", 1)
    fn = forever if stage == "running" else lambda: fail(OSError())
    job = await spawn(getattr(limiter, method)("k", fn, job_id="a", retry=Retry(2, delay=9)))
    assert limiter.cancel("k", "a")
    await until_blocked()
    assert job.cancelled() if method == "submit" else isinstance(job.exception(), ExecutionCancelled)
    assert not limiter.cancel("k", "a")
    await assert_idle(limiter)


async def test_cancelling_the_caller_too_is_a_real_cancellation():
    limiter = Limiter()
    job = await spawn(limiter.run("k", forever, job_id="a"))
    limiter.cancel("k", "a")
    job.cancel()
    await until_blocked()
    assert job.cancelled()


async def test_a_job_that_finishes_before_its_cancel_lands_keeps_its_result():
    limiter = Limiter(name="far", backend=DistantBackend(1))
    answer = asyncio.get_running_loop().create_future()
    job = asyncio.create_task(limiter.run("k", lambda: answer, job_id="a"))
    await asyncio.sleep(5)
    answer.set_result("paid for")
    limiter.cancel("k", "a")
    assert await job == "paid for"
