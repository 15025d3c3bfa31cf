"""A job that is cancelled by anyone but its owner is reported."""

import asyncio
import contextlib

import pytest

from keyedlock import ExecutionCancelled, KeyedLock, KeyedPool, Limiter, Retry
from tests.support.calls import fail, forever
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock

RETRY = Retry(3, delay=60)


@pytest.fixture(params=["limiter", "pool"])
def jobs(request):
    return Limiter(concurrency=1) if request.param == "limiter" else KeyedPool(retry=RETRY)


def submit(jobs, *call):
    return jobs.submit(*call, **({"retry": RETRY} if isinstance(jobs, Limiter) else {}))


async def slow_to_stop():
    try:
        await forever()
    finally:
        for _ in range(10):
            await asyncio.sleep(0)


async def await_cancelled_child():
    child = asyncio.create_task(forever())
    child.cancel()
    await child


@pytest.mark.parametrize("queued", [0, 1, 5])
def test_the_loops_end_counts_every_loss_in_one_line(jobs, queued, caplog):
    error = ConnectionError()

    async def main():
        submit(jobs, "a", forever)
        submit(jobs, "b", slow_to_stop)
        submit(jobs, "c", fail, error)
        for _ in range(queued):
            submit(jobs, "a", forever)
        await until_blocked()

    asyncio.run(main())
    (record,) = caplog.records
    assert "2 running jobs were cut short, 1 failed jobs were not retried" in record.getMessage()
    assert (f"{queued} queued jobs never ran" in record.getMessage()) == bool(queued)
    assert record.exc_info[1] is error


@pytest.mark.parametrize("way", ["cancel", "aclose", "awaiting task"])
def test_work_that_its_owner_cancelled_is_no_loss(jobs, way, caplog):
    async def wait(futures):
        await asyncio.gather(*futures, return_exceptions=True)

    async def main():
        futures = [submit(jobs, "a", slow_to_stop) for _ in range(3)] + [submit(jobs, "b", fail, OSError())]
        task = None if way == "cancel" else asyncio.create_task(wait(futures))
        await until_blocked()
        if way == "cancel":
            for future in futures:
                future.cancel()
        elif way == "aclose":
            with contextlib.suppress(TimeoutError):
                await jobs.aclose(timeout=0)
            await task
        return futures, task

    futures, _ = asyncio.run(main())
    assert all(future.done() for future in futures)
    assert not caplog.records


@on_virtual_clock
async def test_a_job_that_awaits_a_cancelled_child_has_failed(jobs, caplog):
    with pytest.raises(ExecutionCancelled):
        await submit(jobs, "k", await_cancelled_child)
    assert not caplog.records
    submit(jobs, "k", await_cancelled_child)
    await jobs.wait_all()  # A pool retries it first.
    await until_blocked()
    (record,) = caplog.records
    assert isinstance(record.exc_info[1].__cause__, asyncio.CancelledError)


async def test_jobs_that_the_task_factory_refuses_fail_and_leave_their_key_free():
    lock, loop = KeyedLock(), asyncio.get_running_loop()
    usual = loop.get_task_factory()

    def refuse(loop, coroutine, **options):
        raise RuntimeError("no more tasks")

    loop.set_task_factory(refuse)
    try:
        jobs = [lock.submit("k", asyncio.sleep, 0) for _ in range(2000)]
        errors = await asyncio.gather(*jobs, return_exceptions=True)
    finally:
        loop.set_task_factory(usual)
    assert {str(error) for error in errors} == {"no more tasks"}
    assert not (await lock.status("k")).holders
