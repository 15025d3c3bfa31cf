"""Small functions to run under a primitive, and ways to start and check them."""

import asyncio

from keyedlock import Status
from tests.support.clock import now, until_blocked


async def echo(value=None):
    return value


async def fail(error):
    raise error


async def append(log, value):
    log.append(value)


async def forever():
    await asyncio.Event().wait()


async def clock():
    return now()


async def spawn(awaitable):
    """Start a task and let it get as far as it can."""
    task = asyncio.ensure_future(awaitable)
    await until_blocked()
    return task


async def hold_for(request, seconds):
    """Return when the block began."""
    async with request:
        began = now()
        await asyncio.sleep(seconds)
    return began


async def assert_idle(primitive, *keys):
    assert primitive.active_keys == frozenset()
    for key in keys or ["k"]:
        assert await primitive.status(key) == Status((), 0)
    await primitive.wait_all(timeout=0)
