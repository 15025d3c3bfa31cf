"""What the tests on real servers share."""

import asyncio
import contextlib
import traceback

from keyedlock import AcquireTimeout
from tests.support.waiting import eventually

# For tests that wait for a lease to run out. Those that must not lose a hold take a longer one.
LEASE = 1.0
# What a busy machine may add to a delay.
SLACK = 2.0
# So long that a renewal cannot be what made something happen.
NO_RENEWAL = 600


async def soon(awaitable, timeout=20):
    async with asyncio.timeout(timeout):
        return await awaitable


async def until_waiting(primitive, count, key="k"):
    async def is_reached():
        return (await primitive.status(key)).waiting == count

    await eventually(is_reached)


async def until_free(primitive, key="k"):
    async def is_free():
        status = await primitive.status(key)
        return not status.holders and not status.waiting

    await eventually(is_free)


async def hand_over(first, second, key="k"):
    """Pass `key` from one lock to the same lock on another backend."""
    hold = await first.acquire(key)
    heir = asyncio.ensure_future(second.acquire(key))
    await until_waiting(first, 1, key)
    assert not heir.done()
    await hold.release()
    successor = await soon(heir)
    assert successor.fencing_token > hold.fencing_token
    await successor.release()


def kinds(events):
    return [event.kind for event in events]


def all_text_of(error):
    """Return all that could be printed of an error, suppressed causes included."""
    text = ""
    while error is not None:
        text += repr(error) + "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__
    return text


async def served_late_in_a_flood(lock):
    """Ask for far more than the key can serve, each with a timeout. Count the later half's holds."""

    async def call(number):
        await asyncio.sleep(number / 200)
        with contextlib.suppress(AcquireTimeout):
            return await lock.run("k", asyncio.sleep, 0.02, True, timeout=1)

    await lock.status("k")
    return sum(map(bool, (await asyncio.gather(*map(call, range(800))))[400:]))
