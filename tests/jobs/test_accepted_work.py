"""Work that was accepted with no `timeout` waits out an outage in its place."""

import asyncio

import pytest

from keyedlock import BackendUnavailable, KeyedLock, KeyedPool, Limiter
from tests.support.backends import on_servers
from tests.support.remote import LEASE, soon

pytestmark = on_servers


@pytest.fixture
def backend(connect, proxy):
    proxy.refuse()
    return connect(proxy.url, lease=LEASE, unavailable_after=0.1)


async def until_callers_give_up(primitive):
    with pytest.raises(BackendUnavailable):
        await soon(primitive.acquire("k"))


@pytest.mark.parametrize("way", ["alone", "job ids", "within", "outer"])
async def test_submitted_jobs_run_in_order_afterwards(backend, proxy, way, caplog):
    limiter, ran, jobs = Limiter(concurrency=1, name="n", backend=backend), [], []
    if way == "within":
        limiter = Limiter(concurrency=1, within=limiter, name="tenants", backend=backend)
    elif way == "outer":
        limiter = Limiter(concurrency=1, within=limiter)

    async def job(number):
        ran.append(number)

    for first in 0, 30:
        for number in range(first, first + 30):
            jobs.append(limiter.submit("k", job, number, job_id=number if way == "job ids" else None))
        await until_callers_give_up(limiter)
    with pytest.raises(BackendUnavailable):
        await soon(limiter.submit("k", job, "impatient", timeout=600))
    with pytest.raises(BackendUnavailable):
        await soon(limiter.single_flight("k", job, "awaited"))
    assert not any(job.done() for job in jobs)
    assert "queued work waits" in caplog.text
    proxy.heal()
    await soon(asyncio.gather(*jobs))
    assert ran == list(range(60))


@pytest.mark.parametrize("option", ["lock", "limiter"])
async def test_a_pools_jobs_run_in_order_afterwards(backend, proxy, option):
    shared = {"lock": KeyedLock, "limiter": Limiter}[option](name="n", backend=backend)
    ran = {key: [] for key in range(1, 11)}

    async def job(key, number):
        ran[key].append(number)

    async with KeyedPool(concurrency=4, **{option: shared}) as pool:
        jobs = [pool.submit(key, job, key, number) for number in range(10) for key in ran]
        for _ in range(3):
            await until_callers_give_up(shared)
        proxy.heal()
        await soon(asyncio.gather(*jobs))
    assert list(ran.values()) == [list(range(10))] * 10
