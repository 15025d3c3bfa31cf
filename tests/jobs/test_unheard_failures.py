"""Work that nobody awaits: its failure is logged when it happens, and so is its loss."""

import asyncio
import gc

import pytest

from keyedlock import KeyedLock, KeyedPool
from tests.support.calls import echo, fail, forever
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = pytest.mark.usefixtures("no_errors_logged")


@pytest.fixture(params=[KeyedLock, KeyedPool])
def jobs(request, caplog):
    yield request.param(name="jobs")
    caplog.get_records("call").clear()


@on_virtual_clock
async def test_a_failure_is_logged_at_once_and_only_once(jobs, caplog):
    future = jobs.submit("ada", fail, OSError("unheard"))
    await until_blocked()
    (record,) = caplog.records
    assert (record.levelname, str(record.exc_info[1])) == ("ERROR", "unheard")
    assert "'jobs', key 'ada'" in record.getMessage()
    del future
    gc.collect()
    assert len(caplog.records) == 1


@on_virtual_clock
async def test_a_failure_that_is_awaited_is_not_logged(jobs, caplog):
    await asyncio.gather(jobs.submit("a", fail, OSError()), return_exceptions=True)
    (done,), _ = await asyncio.wait([jobs.submit("a", fail, OSError())])
    await until_blocked()
    assert isinstance(done.exception(), OSError)
    assert not caplog.records


@on_virtual_clock
async def test_a_burst_of_failures_is_a_few_lines_and_a_count(jobs, caplog):
    for key in range(1, 501):
        jobs.submit(key, fail, OSError())
    await asyncio.sleep(10)
    assert len(caplog.records) == 7
    assert "500" in caplog.messages[-1]


def test_queued_work_that_the_loops_end_drops_is_counted(jobs, caplog):
    async def main():
        jobs.submit("k", forever)
        for _ in range(98):
            jobs.submit("k", echo)
        await until_blocked()

    asyncio.run(main())
    (line,) = caplog.messages
    assert "98 queued jobs" in line
    assert "aclose" in line
