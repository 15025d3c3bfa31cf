"""A cancellation must end our work even where the code below us loses it."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from keyedlock.redis._listener import Listener
from keyedlock.redis._scripts import Script
from keyedlock.redis._server import Server
from keyedlock.redis._timing import Timing
from tests.support.clock import until_blocked


@pytest.mark.parametrize("turns", range(5))
async def test_a_cancellation_as_the_connection_fails_ends_the_listener(turns):
    """Otherwise `asyncio.run`, which cancels each task once, would wait for it for ever."""
    cut = asyncio.Event()

    async def nothing(*args, **options):
        pass

    async def read_response(**options):
        await cut.wait()
        cut.clear()
        raise ConnectionError

    async def new_connection():
        return SimpleNamespace(send_command=nothing, disconnect=nothing, read_response=read_response)

    listener = Listener(
        SimpleNamespace(new_connection=new_connection, translate=str), Timing(15, 10), "c", 0, 0
    )
    others = asyncio.all_tasks()
    listener.start()
    [task] = asyncio.all_tasks() - others
    await until_blocked()
    cut.set()
    await until_blocked(turns)
    task.cancel()
    await until_blocked()
    has_ended = task.done()
    await listener.aclose()
    assert has_ended


async def test_a_cancellation_that_the_client_swallows_still_reaches_the_caller(redis_url):
    """On Python 3.11, `asyncio.wait_for` does that when redis-py's send ends in the same turn."""

    async def swallow(*command, **options):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    async with contextlib.aclosing(Server(redis_url)) as server:
        server.client.execute_command = swallow
        task = asyncio.create_task(server.run(Script("return 1"), ["k"], []))
        await until_blocked()
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
