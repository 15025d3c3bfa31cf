"""What an outage does to jobs that are queued or have just run."""

import asyncio

import pytest

from keyedlock import Duplicate, Limiter, Retry
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.remote import (
    LEASE,
    SLACK,
    in_every_outage,
    kinds,
    soon,
    unplug,
    until_waiting,
)
from tests.support.waiting import eventually

pytestmark = on_servers


async def test_a_failed_release_keeps_the_result_and_repeats_nothing(connect, proxy):
    events, calls = [], []
    limiter = Limiter(
        concurrency=1, name="n", backend=connect(proxy.url, lease=LEASE), on_event=events.append
    )

    async def job():
        calls.append(unplug(proxy))
        return "result"

    assert await soon(limiter.run("k", job, retry=Retry(3, delay=0))) == "result"
    assert len(calls) == 1
    await eventually(lambda: "error" in kinds(events))
    await Limiter(concurrency=1, name="n", backend=connect()).run("k", echo, timeout=LEASE + SLACK)


@in_every_outage
async def test_jobs_outlast_an_outage_longer_than_the_lease_with_their_order_and_ids(connect, proxy, outage):
    other = Limiter(concurrency=1, name="n", backend=connect())
    limiter = Limiter(concurrency=1, name="n", backend=connect(proxy.url, lease=LEASE, unavailable_after=60))
    ran = []

    async def job(number):
        ran.append(number)

    hold = await other.acquire("k")
    jobs = [limiter.submit("k", job, number, job_id=number) for number in range(5)]
    await until_waiting(other, 5)
    outage(proxy)
    await asyncio.sleep(1.3 * LEASE)
    proxy.heal()
    assert (await limiter.status("k")).waiting == 5
    with pytest.raises(Duplicate):
        await other.run("k", echo, job_id=3, timeout=0)
    await hold.release()
    await soon(asyncio.gather(*jobs))
    assert ran == list(range(5))


async def test_a_job_whose_id_was_taken_during_an_outage_does_not_run(connect, proxy):
    other = Limiter(concurrency=1, name="n", backend=connect())
    limiter = Limiter(concurrency=1, name="n", backend=connect(proxy.url, lease=LEASE, unavailable_after=60))
    async with other("k"):
        job = limiter.submit("k", echo, job_id="job")
        await until_waiting(other, 1)
        unplug(proxy)
        await until_waiting(other, 0)
        usurper = other.submit("k", echo, job_id="job")
        await until_waiting(other, 1)
        proxy.heal()
        with pytest.raises(Duplicate):
            await soon(job)
    await soon(usurper)
