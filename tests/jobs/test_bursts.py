"""Many jobs at once on a server."""

import asyncio

from keyedlock import Limiter
from tests.support.backends import on_servers

pytestmark = on_servers


async def test_a_burst_keeps_each_keys_order(connect):
    limiter, ran = Limiter(concurrency=1, name="n", backend=connect()), {key: [] for key in range(20)}

    async def job(key, number):
        ran[key].append(number)

    await asyncio.gather(*(limiter.submit(key, job, key, n, job_id=n) for n in range(120) for key in ran))
    assert all(numbers == list(range(120)) for numbers in ran.values())
