"""Reapers and jobs in real processes, which are killed and stopped."""

import pytest

from keyedlock import GLOBAL, Duplicate, Reaper
from tests.support.backends import on_servers
from tests.support.waiting import eventually
from tests.unique.helpers import dead, is_free, owner
from tests.unique.programs import LEASE, reap_as_told, sweep_in_doubt, work

pytestmark = on_servers


async def test_a_check_that_raises_hangs_or_does_not_know_keeps_the_claim(unique, spawn, url, prefix):
    keys = ["raises", "hangs", "unknown", "dead"]
    for key in keys:
        await unique.claim(key, "a")
    assert await spawn(sweep_in_doubt, url, prefix).result() == [4, 1, 3]
    assert [await owner(unique, key) for key in keys] == ["a", "a", "a", None]


@pytest.mark.parametrize("fate", ["kill", "suspend"])
async def test_another_reaper_takes_over_and_there_are_never_two(unique, spawn, url, prefix, fate):
    await unique.claim("k", "a")
    leader_lock = unique._claims.leader_lock

    async def waiting():
        return (await leader_lock.status(GLOBAL)).waiting

    first = spawn(reap_as_told, url, prefix, LEASE)
    assert await first.receive() == "a"
    second = spawn(reap_as_told, url, prefix, 15)
    await eventually(waiting)
    for _ in range(3):
        first.send(True)
        assert await first.receive() == "a"
    assert second.drain() == []

    getattr(first, fate)()
    assert await second.receive() == "a"
    if fate == "suspend":
        first.send(False)  # It wakes with a verdict that it may no longer act on.
        first.resume()
        await eventually(waiting)
        assert first.drain() == []
    assert await owner(unique, "k") == "a"
    second.send(False)
    await eventually(lambda: is_free(unique, "k"))


@pytest.mark.parametrize("heir", ["a", "b"])
async def test_a_claim_taken_again_while_the_old_one_is_examined_stays(unique, spawn, url, prefix, heir):
    await unique.claim("k", "a")
    reaper = spawn(reap_as_told, url, prefix, 15)
    assert await reaper.receive() == "a"
    await unique.release("k", "a")
    await unique.claim("k", heir)
    reaper.send(False)
    assert await reaper.receive() == heir
    assert await owner(unique, "k") == heir


@pytest.mark.parametrize("ttl", [None, 0.001])
async def test_a_killed_workers_claim_is_freed_by_the_reaper_or_its_ttl(unique, spawn, url, prefix, ttl):
    reaper = Reaper(unique, dead, grace=0)
    worker = spawn(work, url, prefix, ttl)
    await worker.receive()
    assert (await reaper.sweep()).kept == 1
    assert await owner(unique, "k") == "a"
    worker.kill()

    async def is_freed():
        if ttl is None:
            await reaper.sweep()
        return await is_free(unique, "k")

    await eventually(is_freed, interval=0.05)


async def test_a_stalled_worker_is_interrupted_and_leaves_the_next_run_alone(unique, spawn, url, prefix):
    worker = spawn(work, url, prefix, None)
    await worker.receive()
    worker.suspend()

    async def run_again():
        try:
            async with unique.running("k", "a"):
                worker.resume()
                assert (await worker.result()).startswith("UniqueJobs 'reports', key 'k': the hold was lost")
                return await owner(unique, "k") or "nobody"
        except Duplicate:
            return None

    assert await eventually(run_again, interval=0.05) == "a"
    assert await is_free(unique, "k")
