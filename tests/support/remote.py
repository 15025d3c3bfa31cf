"""What the tests on real servers share."""

import asyncio
import traceback

import pytest

from tests.support.proxy import REPLIES, REQUESTS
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


def is_exposed(lock):
    return any(shard._lease.is_exposed for shard in lock._factory.backend._links.get().shards)


async def until_replicated(lock, master, replica):
    """Wait until `replica` has the lease of `lock`, and `lock` has heard so, which can be a second later."""
    await lock.status("k")
    await asyncio.to_thread(master.wait_for_replica, replica)
    await eventually(lambda: not is_exposed(lock))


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


def unplug(proxy):
    proxy.refuse()
    proxy.cut()


OUTAGES = {
    "refused": unplug,
    "requests lost": lambda proxy: proxy.swallow(REQUESTS),
    "replies lost": lambda proxy: proxy.swallow(REPLIES),
    "requests late": lambda proxy: proxy.hold(REQUESTS),
    "replies late": lambda proxy: proxy.hold(REPLIES),
}


in_every_outage = pytest.mark.parametrize("outage", OUTAGES.values(), ids=OUTAGES)
