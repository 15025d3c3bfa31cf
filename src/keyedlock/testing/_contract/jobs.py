"""Job ids, which a backend keeps in a keyspace of their own."""

import asyncio

import pytest

from keyedlock._api.errors import Duplicate
from keyedlock._api.rates import Reservoir
from keyedlock._api.retry import Retry
from keyedlock.testing._contract.rig import KEY, LONG, Rig, Topic, admits, drain, echo, until, until_status


class JobTests(Topic):
    @pytest.mark.parametrize("where", ["same primitive", "another primitive"])
    async def test_a_running_job_keeps_its_id_and_a_duplicate_costs_nothing(
        self, rig: Rig, where: str
    ) -> None:
        limiter = rig.limiter(Reservoir(5), concurrency=2)
        rival = limiter if where == "same primitive" else rig.limiter(Reservoir(5), concurrency=2)
        finish = asyncio.Event()
        job = limiter.submit(KEY, finish.wait, job_id="job")
        await until_status(limiter, holders=1, waiting=0)
        with pytest.raises(Duplicate) as caught:
            await rival.run(KEY, echo, 1, job_id="job")
        assert caught.value.job_id == "job"
        with pytest.raises(Duplicate):
            await rival.submit(KEY, echo, 1, job_id="job")
        await until_status(limiter, holders=1, waiting=0)
        finish.set()
        await job
        await limiter.wait_all()
        assert await rival.run(KEY, echo, 2, job_id="job") == 2
        assert await drain(limiter) == 3

    async def test_a_queued_job_keeps_its_id_until_it_is_cancelled(self, rig: Rig) -> None:
        limiter, rival = rig.limiter(Reservoir(0)), rig.limiter(Reservoir(0))
        job = limiter.submit(KEY, echo, 1, job_id="job")
        await until_status(limiter, holders=0, waiting=1)
        with pytest.raises(Duplicate):
            await rival.run(KEY, echo, 2, job_id="job")
        assert not rival.cancel(KEY, "job")
        assert limiter.cancel(KEY, "job")
        await limiter.wait_all()
        assert job.cancelled()
        await rival.add(KEY, 1)
        assert await rival.run(KEY, echo, 3, job_id="job") == 3

    async def test_a_job_keeps_its_id_between_attempts(self, rig: Rig) -> None:
        async def fail() -> None:
            raise OSError

        job = rig.limiter().submit(KEY, fail, job_id="job", retry=Retry(2, delay=LONG))
        await until(lambda: "retry" in rig.kinds())
        with pytest.raises(Duplicate):
            await rig.limiter().run(KEY, echo, 1, job_id="job")
        job.cancel()

    async def test_an_id_belongs_to_its_key_and_is_no_key_itself(self, rig: Rig) -> None:
        limiter, rival = rig.limiter(concurrency=2), rig.limiter(concurrency=2)
        job = limiter.submit(KEY, asyncio.Event().wait, job_id=7)
        await until_status(limiter, holders=1, waiting=0)
        assert await rival.run("other", echo, 1, job_id=7) == 1
        assert await rival.run(KEY, echo, 2, job_id="7") == 2
        assert await admits(rival, (KEY, 7), weight=2)
        job.cancel()
