"""An outage that outlasts `unavailable_after` but not the lease, so queued jobs keep their tickets."""

import asyncio

import pytest

from keyedlock import BackendUnavailable, KeyedLock, Limiter, Window
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.remote import NO_RENEWAL, soon, unplug, until_waiting

pytestmark = on_servers

DUE_AFTER = 1.0


@pytest.fixture
def cut_off(connect, proxy):
    return connect(proxy.url, lease=NO_RENEWAL, unavailable_after=0.1)


async def until_given_up(limiter):
    """Wait until all that was asked so far has been given up on."""
    with pytest.raises(BackendUnavailable):
        await limiter.status("k")


async def go_down(proxy, limiter):
    """Begin an outage with a batch under way, and one that does not make the server review the key."""
    unplug(proxy)
    with pytest.raises(BackendUnavailable):
        await limiter.usage("k")


@pytest.mark.parametrize("obstacle", ["rate", "pause", "outer rate"])
async def test_jobs_run_though_their_wait_ended_in_the_outage(cut_off, proxy, obstacle):
    primitive = limiter = Limiter(Window(1, per=DUE_AFTER), name="n", backend=cut_off)
    if obstacle == "outer rate":
        primitive = KeyedLock(name="inner", backend=cut_off, within=limiter, outer_key=str)
    await (limiter.pause("k", DUE_AFTER) if obstacle == "pause" else primitive.run("k", echo))
    jobs = [primitive.submit("k", echo, number) for number in range(2)]
    await until_waiting(limiter, 1 if obstacle == "outer rate" else 2)
    await go_down(proxy, limiter)
    await asyncio.sleep(DUE_AFTER)
    await until_given_up(limiter)
    proxy.heal()
    assert await soon(asyncio.gather(*jobs), 10) == [0, 1]


async def test_limits_that_a_held_back_job_brought_in_the_outage_apply_after_it(cut_off, proxy):
    limit = 1
    outer = Limiter(lambda key: Window(limit, per=NO_RENEWAL), name="n", backend=cut_off)
    inner = Limiter(within=outer, outer_key=str)
    await inner.run("k", echo)
    jobs = [inner.submit("k", echo, number) for number in range(3)]
    await until_waiting(outer, 1)
    await go_down(proxy, outer)
    limit = 10
    jobs.append(inner.submit("k", echo, 3))
    await until_given_up(outer)
    proxy.heal()
    assert await soon(asyncio.gather(*jobs), 10) == [0, 1, 2, 3]
