"""One pool, and more than one event loop."""

import asyncio
import contextlib

import pytest

from keyedlock import KeyedPool
from tests.pool.helpers import echo
from tests.support.clock import until_blocked
from tests.support.loops import on_every_loop


def test_a_closed_pool_opens_again_on_the_next_loop():
    pool = KeyedPool(concurrency=1, max_pending=1)

    async def main():
        async with pool:
            return [await (await pool.enqueue("k", echo, n)) for n in range(3)]

    assert asyncio.run(main()) == asyncio.run(main()) == [0, 1, 2]


@pytest.mark.parametrize("swallows", [False, True])
def test_queued_jobs_end_with_their_loop_and_never_start(swallows):
    pool, started = KeyedPool(concurrency=2), []

    async def work(n):
        started.append(n)
        with contextlib.suppress(*[asyncio.CancelledError] * swallows):
            await asyncio.Event().wait()

    async def main():
        futures = [pool.submit(n % 3, work, n) for n in range(9)]
        await until_blocked()
        return futures

    assert all(future.cancelled() for future in asyncio.run(main()))
    assert started == [0, 1]
    assert pool.pending == 0


@on_every_loop
async def test_a_second_running_loop_is_refused():
    pool = KeyedPool()
    assert await pool.submit("k", echo, 1) == 1
    with pytest.raises(RuntimeError, match="another running event loop"):
        await asyncio.to_thread(asyncio.run, pool.wait_all())
