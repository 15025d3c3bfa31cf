"""A process whose loop was blocked while another went on admitting its waiters."""

import asyncio
import threading
import time

from keyedlock import Limiter, Window
from tests.support.backends import on_servers
from tests.support.remote import soon, until_waiting

RATE = Window(2, per=0.3)


@on_servers
async def test_its_starts_keep_to_the_rate_and_to_their_order(store):
    done, starts = threading.Event(), []

    async def keep_the_key_busy():
        async with store.backend() as backend:
            while not done.is_set():
                await Limiter(RATE, name="n", backend=backend).status("k")
                await asyncio.sleep(0.01)

    async def job(number):
        starts.append((number, time.monotonic()))

    other = asyncio.ensure_future(asyncio.to_thread(asyncio.run, keep_the_key_busy()))
    async with store.backend() as backend:
        limiter = Limiter(RATE, name="n", backend=backend)
        await limiter.pause("k", 0.5)
        jobs = [limiter.submit("k", job, number) for number in range(12)]
        try:
            await until_waiting(limiter, 12)
            time.sleep(1.6)
            woke_at = time.monotonic()
            await soon(asyncio.gather(*jobs))
        finally:
            done.set()
            await other
    assert [number for number, _ in starts] == list(range(12))
    # The first two may have been admitted just before the loop woke.
    assert all(at - woke_at >= (number // 2 - 1) * RATE.per for number, at in starts)
