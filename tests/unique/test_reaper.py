"""What a cycle frees, what it keeps, and where the next one starts."""

import asyncio

import pytest

from keyedlock import Reaper, Sweep, UniqueJobs
from tests.support.clock import now
from tests.support.loops import on_virtual_clock
from tests.unique.helpers import dead, is_free, owner, start_job, stop


async def claim_all(unique, keys):
    await asyncio.gather(*(unique.claim(key, "a") for key in keys))


async def test_only_false_reaps(unique, events):
    async def is_alive(claim):
        if claim.key == "raises":
            raise OSError
        if claim.key == "cancelled":
            raise asyncio.CancelledError
        return {"dead": False, "alive": True, "unknown": None, "zero": 0}[claim.key]

    kept = ["raises", "cancelled", "alive", "unknown", "zero"]
    await claim_all(unique, ["dead", *kept])
    assert await Reaper(unique, is_alive, grace=0).sweep() == Sweep(examined=6, reaped=1, kept=5)
    assert {(event.kind, event.key) for event in events} == {
        ("reaped", "dead"),
        ("error", "raises"),
        ("error", "cancelled"),
        ("error", "zero"),
    }
    assert [await owner(unique, key) for key in ["dead", *kept]] == [None, *"aaaaa"]


async def test_a_new_claim_and_a_running_job_are_kept_whatever_the_answer(unique):
    await unique.claim("k", "a")
    assert await Reaper(unique, dead, grace=600).sweep() == Sweep(1, 0, 1)
    task, _ = await start_job(unique, "k", "a")
    assert await Reaper(unique, dead, grace=0).sweep() == Sweep(1, 0, 1)
    await stop(task)
    assert await Reaper(unique, dead, grace=0).sweep() == Sweep(1, 1, 0)


@pytest.mark.parametrize("change", ["another job", "the same job", "claimed again", "a failed run"])
async def test_a_claim_that_changes_while_it_is_examined_stays(unique, change):
    heir = "b" if change == "another job" else "a"

    async def is_alive(claim):
        if change == "a failed run":
            await stop((await start_job(unique, "k", "a"))[0])
            return False
        if change != "claimed again":
            await unique.release("k", "a")
        await unique.claim("k", heir)
        return False

    await unique.claim("k", "a")
    assert await Reaper(unique, is_alive, grace=0).sweep() == Sweep(1, 0, 1)
    assert await owner(unique, "k") == heir


async def test_a_job_that_runs_under_a_claim_made_after_it_started_is_kept(unique):
    async with unique.running("k", "a"):
        await unique.release("k", "a")
        await unique.claim("k", "a")
        assert await Reaper(unique, dead, grace=0).sweep() == Sweep(1, 0, 1)


async def test_cycles_go_on_from_each_other_even_in_another_reaper(unique, backend):
    seen = []

    async def is_alive(claim):
        seen.append(claim.key)
        return True

    await claim_all(unique, range(25))
    await UniqueJobs(name="reports2", backend=backend).claim("other", "a")
    counts = [(await Reaper(unique, is_alive, grace=0, batch=10).sweep()).examined for _ in range(4)]
    assert counts == [10, 10, 5, 10]
    assert sorted(seen[:25]) == list(range(25))


async def test_a_stream_of_new_claims_cannot_hide_an_orphan(unique):
    async def is_alive(claim):
        return claim.key != 0 or cycle == 0

    reaper = Reaper(unique, is_alive, grace=0, batch=10)
    await claim_all(unique, range(10))
    for cycle in range(20):
        if (await reaper.sweep()).reaped:
            return
        await claim_all(unique, range(cycle * 20 + 20, cycle * 20 + 40))
        await asyncio.gather(*(unique.release(key + 20 * cycle, "a") for key in range(not cycle, 20)))
    pytest.fail("The orphan was never examined again.")


async def test_a_sweep_clears_what_a_dead_run_left_overdue_without_asking(unique):
    await stop((await start_job(unique, "k", "a", ttl=1e-6))[0])
    await asyncio.sleep(0.001)
    assert await Reaper(unique, pytest.fail).sweep() == Sweep(0, 0, 0)
    assert await unique._claims.stores.get().read("k") is None


@on_virtual_clock
@pytest.mark.parametrize("concurrency", [1, 3])
async def test_checks_that_hang_keep_their_claims_and_hide_no_others(concurrency):
    async def is_alive(claim):
        await asyncio.sleep(10**6 if claim.key % 2 else 3)
        return False

    unique = UniqueJobs()
    await claim_all(unique, range(12))
    reaper = Reaper(unique, is_alive, grace=0, timeout=5, concurrency=concurrency)
    for _ in range(12):
        began = now()
        await reaper.sweep()
        assert now() - began <= 5
    assert [key for key in range(12) if await is_free(unique, key)] == [0, 2, 4, 6, 8, 10]


@on_virtual_clock
async def test_a_check_that_ignores_its_timeout_neither_reaps_nor_holds_up_the_cycle():
    async def is_alive(claim):
        try:
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            await asyncio.sleep(100)
        return False

    unique = UniqueJobs()
    await unique.claim("k", "a")
    assert await Reaper(unique, is_alive, grace=0, timeout=5).sweep() == Sweep(1, 0, 1)
    assert now() < 10
    await asyncio.sleep(200)
    assert await owner(unique, "k") == "a"


@on_virtual_clock
async def test_grace_counts_from_the_last_claim_and_age_from_the_first():
    ages = []

    async def is_alive(claim):
        ages.append(claim.age)

    unique = UniqueJobs()
    reaper = Reaper(unique, is_alive, grace=10)
    await unique.claim("k", "a")
    await asyncio.sleep(60)
    await unique.claim("k", "a")
    await reaper.sweep()
    await asyncio.sleep(10)
    await reaper.sweep()
    assert ages == [70]


@on_virtual_clock
async def test_one_reaper_is_active_and_the_next_takes_over():
    cycles = []

    def reaper(number):
        async def is_alive(claim):
            cycles.append((number, now()))

        return asyncio.create_task(Reaper(unique, is_alive, grace=0, interval=60).run())

    unique = UniqueJobs()
    await unique.claim("k", "a")
    first, second = reaper(1), reaper(2)
    await asyncio.sleep(100)
    await stop(first)
    await asyncio.sleep(100)
    await stop(second)
    assert cycles == [(1, 0), (1, 60), (2, 100), (2, 160)]
