"""A key across a slow link that is asked for more than it can serve."""

import asyncio
import contextlib

from keyedlock import (
    AcquireTimeout,
)
from tests.support.backends import on_servers
from tests.support.remote import (
    until_free,
)

pytestmark = on_servers


async def served_late_in_a_flood(lock):
    """Ask for far more than the key can serve, each with a timeout. Count the later half's holds."""

    async def call(number):
        await asyncio.sleep(number / 200)
        with contextlib.suppress(AcquireTimeout):
            return await lock.run("k", asyncio.sleep, 0.02, True, timeout=1)

    await lock.status("k")
    return sum(map(bool, (await asyncio.gather(*map(call, range(800))))[400:]))


async def test_a_flooded_key_is_not_granted_only_to_waiters_that_have_timed_out(new_lock, proxy):
    proxy.delay(0.02)
    lock = new_lock(proxy.url)
    assert await served_late_in_a_flood(lock) > 5
    await until_free(lock)
