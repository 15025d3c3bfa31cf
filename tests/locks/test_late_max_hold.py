"""Grants with a `max_hold` that reach their process long after the server began to count it."""

import asyncio

import pytest

from keyedlock import KeyedLock, Limiter
from keyedlock._loop.cancellation import GRACE
from tests.support.backends import on_servers
from tests.support.proxy import REPLIES
from tests.support.remote import NO_RENEWAL, soon, unplug, until_free, until_waiting
from tests.support.waiting import eventually

pytestmark = on_servers

LATE = 1.5


@pytest.fixture
def far(connect, proxy):
    return connect(proxy.url, lease=NO_RENEWAL, unavailable_after=20)


async def holder_of(primitive):
    async def holders():
        return (await primitive.status("k")).holders

    [holder] = await eventually(holders, 5)
    return holder


async def grant_in_an_outage(proxy, hold, near):
    """Release `hold` to a waiter that cannot hear of it, and return the token that it was given."""
    unplug(proxy)
    await hold.release()
    return (await holder_of(near)).fencing_token


@pytest.fixture
def delay_the_grant(proxy, store_kind):
    async def delay(far, near, asking):
        """Have a free key granted, and lose the reply. Return the request's task, and the token."""
        await far.status("k")
        proxy.drop_next_reply(b"enter" if store_kind == "redis" else b"write_queues", cut=False)
        task = asyncio.ensure_future(asking)
        token = (await holder_of(near)).fencing_token
        await asyncio.sleep(LATE)
        return task, token

    return delay


async def test_a_late_grant_is_made_afresh_in_its_place(far, backend, proxy):
    lock, near = (KeyedLock(name="n", backend=each, max_hold=60) for each in (far, backend))
    tokens = []

    async def job(primitive):
        tokens.append((primitive, primitive.current_hold().fencing_token))

    hold = await near.acquire("k")
    jobs = [await each.enqueue("k", job, each) for each in (lock, near)]
    stale = await grant_in_an_outage(proxy, hold, near)
    await asyncio.sleep(LATE)
    proxy.heal()
    await soon(asyncio.gather(*jobs))
    assert [primitive for primitive, _ in tokens] == [lock, near]
    assert tokens[0][1] > stale


async def test_jobs_rejoin_in_order_if_the_first_ones_grant_expired_unheard(far, backend, proxy):
    lock, near = (KeyedLock(name="n", backend=each, max_hold=0.5) for each in (far, backend))
    ran = []

    async def job(number):
        ran.append(number)

    hold = await KeyedLock(name="n", backend=backend).acquire("k")
    jobs = [await lock.enqueue("k", job, number) for number in range(4)]
    await grant_in_an_outage(proxy, hold, near)
    await soon(until_waiting(near, 2), GRACE + 10)
    proxy.heal()
    await soon(asyncio.gather(*jobs))
    assert ran == [0, 1, 2, 3]
    await until_free(near)


@pytest.mark.parametrize("method", ["acquire", "try_acquire"])
async def test_a_late_grant_of_a_free_key_is_made_afresh(far, backend, proxy, delay_the_grant, method):
    events = []
    lock = KeyedLock(name="n", backend=far, max_hold=60, max_waiters=0, on_event=events.append)
    near = KeyedLock(name="n", backend=backend)
    asking, stale = await delay_the_grant(lock, near, getattr(lock, method)("k"))
    proxy.heal()
    hold = await soon(asking)
    assert (await holder_of(near)).fencing_token == hold.fencing_token > stale
    assert [event.kind for event in events] == ["acquired"]
    await hold.release()
    await until_free(near)


async def test_a_request_that_does_not_wait_is_not_queued_by_giving_back(
    far, backend, proxy, delay_the_grant
):
    lock, near = (KeyedLock(name="n", backend=each, max_hold=60) for each in (far, backend))
    asking, _ = await delay_the_grant(lock, near, lock.try_acquire("k"))
    heir = asyncio.ensure_future(near.acquire("k"))
    await until_waiting(near, 1)
    proxy.heal()
    assert await soon(asking) is None
    await (await soon(heir)).release()
    await until_free(near)


async def test_a_job_that_first_waits_after_giving_back_hears_when_its_turn_comes(
    far, backend, proxy, delay_the_grant
):
    limiter, near = (Limiter(concurrency=1, name="n", backend=each, max_hold=60) for each in (far, backend))
    enqueuing, _ = await delay_the_grant(limiter, near, limiter.enqueue("k", asyncio.sleep, 0, "done"))
    urgent = asyncio.ensure_future(near.acquire("k", priority=-1))
    await until_waiting(near, 1)
    proxy.heal()
    hold, job = await soon(asyncio.gather(urgent, enqueuing))
    assert not job.done()
    await hold.release()
    assert await soon(job) == "done"


async def test_a_link_that_has_turned_slow_still_gets_its_grant(far, proxy):
    lock = KeyedLock(name="n", backend=far, max_hold=60)
    await lock.status("k")
    proxy.delay(LATE, REPLIES, existing_only=True)
    hold = await soon(lock.acquire("k"), 60)
    assert not hold.lost
    proxy.heal()
    await hold.release()
