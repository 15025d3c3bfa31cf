"""What child processes run. This imports no pytest, so that they start quickly."""

import asyncio
import dataclasses

from keyedlock import HoldLost, Reaper, UniqueJobs
from tests.support import children
from tests.support.programs import backend_at

LEASE = 1.5


def unique_at(url, prefix, **options):
    return UniqueJobs(name="reports", backend=backend_at(url, prefix, **options))


async def sweep_in_doubt(url, prefix):
    async def is_alive(claim):
        if claim.key == "raises":
            raise OSError
        if claim.key == "hangs":
            await asyncio.Event().wait()
        return False if claim.key == "dead" else None

    return dataclasses.astuple(await Reaper(unique_at(url, prefix), is_alive, grace=0, timeout=2).sweep())


async def reap_as_told(url, prefix, lease):
    async def is_alive(claim):
        children.send(claim.job_id)
        return await children.receive()

    await Reaper(unique_at(url, prefix, lease=lease), is_alive, grace=0, interval=0.01, timeout=60).run()


async def work(url, prefix, ttl):
    try:
        async with unique_at(url, prefix, lease=LEASE).running("k", "a", ttl=ttl):
            children.send("running")
            await asyncio.Event().wait()
    except HoldLost as error:
        return str(error)
