import asyncio

import pytest

from keyedlock import Duplicate, Limiter
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.remote import LEASE, soon, until_waiting


@on_servers
async def test_a_job_that_comes_back_from_the_fallback_has_its_id_again(connect, proxy):
    other = Limiter(concurrency=1, name="n", backend=connect())
    local, backend = Limiter(concurrency=1), connect(proxy.url, lease=LEASE, unavailable_after=0.1)
    limiter = Limiter(concurrency=1, fallback=local, name="n", backend=backend)
    proxy.refuse()
    async with other("k"), local("k"):
        job = limiter.submit("k", echo, job_id=1)
        await until_waiting(local, 1)
        proxy.heal()
        await until_waiting(other, 1)
        with pytest.raises(Duplicate):
            await soon(asyncio.gather(other.submit("k", echo, job_id=1)), 5)
    await soon(job)
