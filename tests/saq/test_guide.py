"""The guide's own code, on real SAQ workers."""

import asyncio
import contextlib
import time
import types

import pytest
from saq import Status, Worker

from keyedlock import Reaper, Sweep
from tests.support import children
from tests.support.docs import ROOT, python_blocks, run_block
from tests.support.waiting import eventually

[CODE] = python_blocks(ROOT / "docs/guides/saq.md")


def load_guide(url, code=CODE):
    module = types.ModuleType("guide")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REDIS_URL", url)
        exec(code, vars(module))
    return module


@pytest.fixture
async def guide(own_redis):
    guide = load_guide(own_redis.url)
    async with guide.backend:
        yield guide
    await guide.queue.disconnect()


@contextlib.asynccontextmanager
async def working(guide, attempts):
    """Make that many attempts, without the worker's upkeep, whose sweep can abort a job that is starting."""
    worker = Worker(guide.queue, [guide.report])

    async def work():
        for _ in range(attempts):
            await worker.process()

    task = asyncio.create_task(work())
    try:
        yield
    except BaseException:
        task.cancel()
        raise
    await task


async def sweep(guide):
    return await Reaper(guide.unique, guide.is_alive, grace=0).sweep()


async def until(guide, job_id, status, attempts=1):
    async def has_it():
        job = await guide.queue.job(job_id)
        return (job.status, job.attempts) == (status, attempts)

    await eventually(has_it)


def test_the_guide_runs(own_redis, tmp_path):
    run_block(CODE, {"REDIS_URL": own_redis.url}, tmp_path)


async def test_is_alive_sees_queued_scheduled_retrying_and_running_jobs(guide):
    async def build_report(account):
        if account == "retrying":
            raise OSError
        await finish.wait()

    finish = asyncio.Event()
    guide.build_report = build_report
    jobs = {
        "scheduled": await guide.request_report("scheduled", scheduled=int(time.time()) + 600),
        "retrying": await guide.request_report("retrying", retry_delay=600),
        "running": await guide.request_report("running", timeout=600),
    }
    assert await sweep(guide) == Sweep(3, 0, 3)
    async with working(guide, 2):
        await until(guide, jobs["retrying"], Status.QUEUED)
        await until(guide, jobs["running"], Status.ACTIVE)
        assert await guide.is_alive(types.SimpleNamespace(job_id=jobs["running"]))
        assert await sweep(guide) == Sweep(3, 0, 3)
        assert {account: await guide.request_report(account) for account in jobs} == jobs
        finish.set()


async def test_the_last_failure_frees_the_claim(guide):
    owners = []

    async def build_report(account):
        owners.append(await guide.request_report(account))
        raise OSError

    guide.build_report = build_report
    job_id = await guide.request_report(7, retry_delay=0)
    async with working(guide, 3):
        await until(guide, job_id, Status.FAILED, attempts=3)
    assert owners == [job_id] * 3
    assert await guide.request_report(7) != job_id


async def test_the_reaper_frees_jobs_that_were_aborted_or_never_enqueued(guide):
    job_id = await guide.request_report("aborted")
    await (await guide.queue.job(job_id)).abort("not wanted")
    await guide.unique.claim("never enqueued", "job")
    assert await sweep(guide) == Sweep(2, 2, 0)


async def hang_in_a_job(url):
    async def build_report(account):
        children.send("running")
        await asyncio.Event().wait()

    guide = load_guide(
        url, CODE.replace('RedisBackend(os.environ["REDIS_URL"]', f"RedisBackend({url!r}, lease=1")
    )
    guide.build_report = build_report
    await Worker(guide.queue, [guide.report]).process()


async def test_a_killed_workers_job_keeps_its_claim_until_its_retry_ends(guide, spawn, own_redis):
    job_id = await guide.request_report(7, timeout=600, retry_delay=0)
    worker = spawn(hang_in_a_job, own_redis.url)
    await worker.receive()
    worker.kill()

    async def lease_has_ended():
        return not (await guide.unique._claims.run_lock.status((7, job_id))).holders

    await eventually(lease_has_ended)
    assert await sweep(guide) == Sweep(1, 0, 1)
    await (await guide.queue.job(job_id)).retry("as SAQ's own sweep does after the job's timeout")
    async with working(guide, 1):
        await until(guide, job_id, Status.COMPLETE, attempts=2)
    assert await sweep(guide) == Sweep(0, 0, 0)
