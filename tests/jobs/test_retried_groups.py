"""`Retry(on=)` and the errors of a `TaskGroup`."""

import asyncio

import pytest

from keyedlock import KeyedPool, Limiter, Retry
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


async def fail_in_a_group(error, attempts):
    async def fail():
        await asyncio.sleep(0)  # Python 3.12's TaskGroup cancels its parent for good if an eager task fails.
        raise error

    attempts.append(error)
    async with asyncio.TaskGroup() as group:
        group.create_task(fail())


@pytest.mark.parametrize("runner", ["limiter", "pool"])
@pytest.mark.parametrize(
    ("error", "count"),
    [
        (ConnectionResetError(), 3),
        (ExceptionGroup("nested", [ValueError(), ConnectionError()]), 3),
        (ValueError(), 1),
    ],
)
async def test_one_such_error_anywhere_in_a_group_is_retried(runner, error, count):
    retry, attempts = Retry(3, on=ConnectionError), []
    if runner == "pool":
        job = KeyedPool(retry=retry).submit("k", fail_in_a_group, error, attempts)
    else:
        job = Limiter().submit("k", fail_in_a_group, error, attempts, retry=retry)
    with pytest.raises(ExceptionGroup):
        await job
    assert len(attempts) == count


@pytest.mark.parametrize(
    ("on", "kind"),
    [
        (ConnectionError, ConnectionError),
        (Exception, ExceptionGroup),
        (lambda error: isinstance(error, ExceptionGroup), ExceptionGroup),
    ],
)
async def test_delay_is_given_the_error_that_matched(on, kind):
    given = []
    retry = Retry(2, on=on, delay=lambda _, error: given.append(type(error)) or 1)
    with pytest.raises(ExceptionGroup):
        await Limiter().run("k", fail_in_a_group, ConnectionError(), [], retry=retry)
    assert given == [kind]
