"""`Retry(None)` and lists of retries, on a limiter and on a pool."""

import asyncio
import logging

import pytest

from keyedlock import Closed, KeyedPool, Limiter, Retry
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock

OUTAGE_OR_BAD = [Retry(None, on=ConnectionError), Retry(3)]


class Script:
    """A function that raises each of `errors` in turn, and then returns."""

    def __init__(self, *errors):
        self.errors, self.times = list(errors), []

    async def __call__(self):
        self.times.append(now())
        if self.errors:
            raise self.errors.pop(0)
        return "done"


@pytest.fixture(params=["run", "submit", "guard", "pool"])
def run(request):
    def run(fn, retry):
        if request.param == "pool":
            return KeyedPool(retry=retry).submit("k", fn)
        limiter = Limiter(concurrency=1)
        if request.param == "guard":
            return limiter.guard(retry=retry)(fn.__call__)()
        return getattr(limiter, request.param)("k", fn, retry=retry)

    return run


async def test_with_no_limit_the_backoff_stays_under_its_cap_and_is_logged(run, caplog):
    script = Script(*[OSError] * 1100)  # 2.0 ** 1024 overflows.
    assert await run(script, Retry(None)) == "done"
    assert 15 <= script.times[-1] - script.times[-2] <= 30
    last = caplog.records[-1]
    assert last.levelno == logging.WARNING
    assert "attempt 1100 failed with OSError()" in last.getMessage()


async def test_a_flood_of_retries_is_counted_and_not_logged(run, caplog):
    await run(Script(*[OSError] * 1000), Retry(None, delay=0))
    assert len(caplog.records) == 6


async def test_an_outage_does_not_use_up_the_attempts_of_another_retry(run):
    outage = [ConnectionError] * 10
    assert await run(Script(ValueError, *outage, ValueError, *outage), OUTAGE_OR_BAD) == "done"
    script = Script(ValueError, *outage, ValueError, *outage, KeyError, ValueError)
    with pytest.raises(KeyError):
        await run(script, OUTAGE_OR_BAD)
    assert len(script.times) == 23


async def test_the_first_match_decides_even_when_it_is_used_up(run):
    script = Script(KeyError, KeyError)
    with pytest.raises(KeyError):
        await run(script, [Retry(1, on=lambda error: isinstance(error, KeyError)), Retry(None)])
    assert len(script.times) == 1


async def test_an_error_that_none_matches_is_raised(run):
    with pytest.raises(ValueError, match="bad"):
        await run(Script(OSError, ValueError("bad")), [Retry(None, on=OSError), Retry(None, on=KeyError)])


async def test_each_delay_is_given_its_own_count(run):
    script = Script(OSError, KeyError, OSError, KeyError)
    await run(script, [Retry(9, on=OSError, delay=lambda n, _: n), Retry(9, delay=lambda n, _: 100 * n)])
    assert script.times == pytest.approx([0, 1, 101, 103, 303])


async def test_a_later_change_to_the_list_has_no_effect(run):
    retries = [Retry(2)]
    work = asyncio.ensure_future(run(Script(OSError), retries))
    await asyncio.sleep(0)
    retries[0] = Retry(1)
    assert await work == "done"


@pytest.mark.parametrize(
    ("retry", "error", "text"),
    [
        ([Retry(3), 3], TypeError, "or a list of them, not int"),
        ({Retry(3)}, TypeError, "not set"),
        ([Retry(3), Retry(None, on=OSError)], ValueError, "would never apply"),
        ([Retry(3), Retry(None, on=callable)], ValueError, "would never apply"),
        ([Retry(3, on=OSError), Retry(None, on=ConnectionError)], ValueError, "would never apply"),
    ],
)
async def test_a_list_that_cannot_work_is_refused(run, retry, error, text):
    with pytest.raises(error, match=text):
        await run(Script(), retry)


@pytest.fixture(params=["limiter", "outer", "pool"])
def closable(request):
    """Return the `aclose` of something, and a function that submits work which that has to wait for."""
    if request.param == "pool":
        pool = KeyedPool(retry=OUTAGE_OR_BAD)
        return pool.aclose, pool.submit
    outer = Limiter(concurrency=9)
    limiter = Limiter(concurrency=1, within=outer)
    closed = limiter if request.param == "limiter" else outer
    return closed.aclose, lambda key, *call: limiter.submit(key, *call, retry=OUTAGE_OR_BAD)


async def down_until(moment):
    if now() < moment:
        raise ConnectionError
    return "done"


async def test_aclose_waits_out_an_outage(closable):
    aclose, submit = closable
    job = submit("k", down_until, 3600)
    await aclose()
    assert job.result() == "done"


async def test_the_timeout_of_aclose_ends_endless_retrying(closable):
    aclose, submit = closable
    job = submit("k", down_until, 10**6)
    with pytest.raises(TimeoutError):
        await aclose(5)
    assert now() == pytest.approx(5)
    assert job.cancelled() or isinstance(job.exception(), Closed)
