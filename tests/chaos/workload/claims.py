"""Unique jobs. The job system is a folder with a file for each job that exists."""

import asyncio
import contextlib
import time

from keyedlock import Reaper, UniqueJobs
from tests.chaos import rules

KEYS = 8
BURST = 100
LAST_PATIENCE = 4 * rules.LEASE


class Claims:
    def __init__(self, context, folder):
        self._context, self._folder = context, folder
        self._unique = UniqueJobs(name="claims", backend=context.backend)

    def loops(self):
        return [self._run_jobs, self._run_jobs, self._send_bursts]

    async def reap(self):
        # An outage can leave a burst of claims from each worker, and freeing one takes three round trips.
        await Reaper(self._unique, self._is_alive, interval=0.5, grace=0.2, concurrency=BURST).run()

    async def try_every_key(self):
        async def insist(key):
            give_up_at = time.monotonic() + LAST_PATIENCE
            while time.monotonic() < give_up_at:
                if await self._run_job(key) == "done":
                    return
                await asyncio.sleep(0.2)
            await self._run_job(key, is_last=True)

        await asyncio.gather(*(insist(str(key)) for key in range(KEYS)))

    async def touch(self):
        await self._unique.release("nothing", "nobody")

    async def _is_alive(self, claim):
        has_died = (self._folder / f"{claim.job_id.partition('-')[0]}.dead").exists()
        return (self._folder / f"{claim.job_id}.job").exists() and not has_died

    @contextlib.contextmanager
    def _job(self):
        job_id = self._context.new_id()
        (path := self._folder / f"{job_id}.job").touch()
        try:
            yield job_id
        finally:
            path.unlink()

    async def _run_job(self, key, duration=0, is_last=False):
        context = self._context
        with self._job() as job_id, context.request("claims", key, job=job_id, is_last=is_last) as request:
            number, ending = request
            await self._unique.claim(key, job_id)
            context.note("admitted", number)
            await asyncio.sleep(duration)
            async with self._unique.running(key, job_id) as run:
                await asyncio.sleep(duration)
                context.look(number, run)
        return ending["outcome"]

    async def _run_jobs(self, random):
        while not self._context.is_stopping:
            await self._run_job(str(random.randrange(KEYS)), random.choice([0, 0.01, 0.05, 0.3]))
            await asyncio.sleep(random.uniform(0, 0.1))

    async def _send_bursts(self, random):
        again_at = 0
        while not self._context.is_stopping:
            if time.monotonic() > again_at:
                await asyncio.gather(*(self._run_job(self._context.new_id()) for _ in range(BURST)))
                again_at = time.monotonic() + random.uniform(3, 12)
            await asyncio.sleep(0.1)
