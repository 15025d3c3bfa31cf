"""Closing a backend that is on the user's client, or that stores commands."""

import asyncio

import redis.asyncio

from keyedlock import KeyedLock
from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend
from tests.support.clock import until_blocked
from tests.support.waiting import eventually


async def test_entering_opens_a_closed_backend_again(redis_url, prefix):
    async with redis.asyncio.from_url(redis_url) as client:
        backend = RedisBackend(client, prefix=prefix)
        lock = KeyedLock(name="n", backend=backend)
        for _ in range(2):
            async with backend:
                await lock.acquire("k", timeout=0)


async def test_closing_waits_for_a_call_that_was_sent(proxy, connect):
    backend = connect(proxy.url)
    queue = CommandQueue(name="q", backend=backend)
    command_id = await queue.enqueue("render")
    proxy.hold()
    state = asyncio.create_task(queue.state(command_id))
    await eventually(proxy.held)
    closing = asyncio.create_task(backend.aclose())
    await until_blocked(200)
    assert not closing.done()
    proxy.deliver()
    assert await asyncio.gather(state, closing) == ["queued", None]
