"""The ids of `add` and the refunds of lost grants, on a key that the release uses too."""

import asyncio

import pytest

from tests.release.programs import OneKey
from tests.support.remote import LEASE
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CREDIT = ["Reservoir(100)"]


async def test_an_id_outlasts_the_releases_use_of_its_key(versions):
    old, ours = (versions[name].puppet(OneKey, None, CREDIT) for name in ("release", "ours"))
    await old.add(1)  # On PostgreSQL, the release makes the schema.
    await ours.add(10, id="payment")
    await old.queue(cost=5)
    await old.release()
    await ours.add(10, id="payment")
    assert [await old.left(), await ours.left()] == [106, 106]
    for version in "ours", "release":
        listing = await versions[version].inspect("ls")
        assert (len(listing["keys"]), listing["damaged"]) == (1, [])


@pytest.mark.parametrize(("sweeper", "left"), [(None, 90), ("ours", 90), ("release", 80)])
async def test_a_lost_grant_of_the_releases_is_refunded_unless_the_release_swept_it(versions, sweeper, left):
    old, other = (versions[name].puppet(OneKey, 1, CREDIT) for name in ("release", sweeper or "ours"))
    await other.status()
    await old.queue(cost=0)
    waiter = versions["ours"].puppet(OneKey, 1, CREDIT, lease=2 * LEASE)
    await waiter.queue(cost=10)
    waiter.child.suspend()
    await old.release()
    assert await old.left() == 90

    async def is_swept():
        return not (await other.status())["tokens"]

    if sweeper is None:
        await asyncio.sleep(2.1 * LEASE)
    else:
        await eventually(is_swept)
        assert (await old.status())["tokens"] == []
        assert (await versions["release"].inspect("ls"))["damaged"] == []
    waiter.child.resume()
    await waiter.release()
    assert await old.left() == left
