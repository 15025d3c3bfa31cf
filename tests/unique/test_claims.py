"""What every backend promises of claims and `running` blocks."""

import asyncio
import itertools
import pickle
import uuid

import pytest

from keyedlock import Duplicate, KeyedLock, MemoryBackend, Reaper, UniqueJobs
from keyedlock.redis import RedisBackend
from keyedlock.testing import override_backend
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock
from tests.support.waiting import eventually
from tests.unique.helpers import dead, is_free, owner, start_job, stop


async def test_a_second_job_is_told_who_has_the_key(unique, events):
    await unique.claim(7, "a")
    await unique.claim(7, "a")
    with pytest.raises(Duplicate, match="UniqueJobs 'reports', key 7: job 'a' has the claim") as raised:
        await unique.claim(7, "b")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.name, error.key, error.job_id) == ("reports", 7, "a")
    assert [(event.kind, event.name, event.key) for event in events] == [("rejected", "reports", 7)]
    assert await is_free(unique, "7")


async def test_one_of_many_racing_jobs_wins(unique):
    outcomes = await asyncio.gather(*(unique.claim("k", n) for n in range(20)), return_exceptions=True)
    winner = outcomes.index(None)
    assert [error.job_id for error in outcomes if error] == [winner] * 19


async def test_release_frees_only_that_jobs_claim(unique):
    await unique.claim("k", "a")
    await unique.release("k", "b")
    assert await owner(unique, "k") == "a"
    await unique.release("k", "a")
    await unique.release("k", "a")
    assert await is_free(unique, "k")


async def test_names_are_apart_from_each_other_and_from_locks(unique, backend):
    await unique.claim("k", "a")
    assert await owner(UniqueJobs(name="reports", backend=backend), "k") == "a"
    assert await is_free(UniqueJobs(name="reports' ", backend=backend), "k")
    async with KeyedLock(name="unique:reports", backend=backend)(("k", "a")), unique.running("k", "a"):
        assert await owner(unique, "k") == "a"


async def test_awkward_keys_and_ids_come_back_as_they_went(unique):
    values = ["a b", "}{", "'\"\\\n", "é\U0001f600", b"\xff 0", -(2**70), uuid.UUID(int=5), ("a", (1, b"b"))]
    for value in values:
        await unique.claim(value, value)
        assert await owner(unique, value) == value
    seen = []

    async def is_alive(claim):
        seen.append((claim.key, claim.job_id))

    await Reaper(unique, is_alive, grace=0).sweep()
    assert sorted(seen, key=repr) == sorted(zip(values, values, strict=True), key=repr)


async def test_running_takes_a_missing_claim_and_frees_it(unique):
    async with unique.running("k", "a") as run:
        assert (run.key, run.job_id, run.lost) == ("k", "a", False)
        await unique.claim("k", "a")
        assert await owner(unique, "k") == "a"
    assert await is_free(unique, "k")


async def test_running_refuses_another_job_and_a_second_run(unique):
    await unique.claim("k", "a")
    with pytest.raises(Duplicate, match="'a' has the claim"):
        async with unique.running("k", "b"):
            pytest.fail("It ran.")
    async with unique.running("k", "a"):
        with pytest.raises(Duplicate, match="'a' is already running") as raised:
            async with unique.running("k", "a"):
                pytest.fail("It ran.")
        assert raised.value.job_id == await owner(unique, "k") == "a"
    async with unique.running("k", "b"):
        assert await owner(unique, "k") == "b"


@pytest.mark.parametrize(
    ("error", "left"), [(ValueError, None), (ConnectionResetError, "a"), (SystemExit, "a")]
)
async def test_an_error_frees_the_claim_unless_a_retry_is_coming(unique, error, left):
    with pytest.raises(error):
        async with unique.running("k", "a", keep_on=OSError):
            raise error
    assert await owner(unique, "k") == left


async def test_a_cancelled_job_keeps_its_claim_and_runs_again(unique):
    task, _ = await start_job(unique, "k", "a")
    await stop(task)
    assert await owner(unique, "k") == "a"
    async with unique.running("k", "a"):
        pass
    assert await is_free(unique, "k")


async def test_a_job_whose_clean_up_fails_as_it_is_cancelled_keeps_its_claim(unique):
    async def job():
        async with unique.running("k", "a"):
            try:
                asyncio.current_task().cancel()
                await asyncio.Event().wait()
            finally:
                raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        await asyncio.create_task(job())
    assert await owner(unique, "k") == "a"


@pytest.mark.parametrize("how", ["a task group", "a timeout"])
async def test_a_cancellation_of_the_jobs_own_making_is_an_error_like_any_other(unique, how):
    async def fail():
        raise OSError

    async def job():
        async with unique.running("k", "a"):
            if how == "a timeout":
                async with asyncio.timeout(0):
                    await asyncio.Event().wait()
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())

    with pytest.raises((ExceptionGroup, TimeoutError)):
        await asyncio.create_task(job())
    assert await is_free(unique, "k")


async def test_a_job_that_was_released_while_running_leaves_its_successor_alone(unique):
    async with unique.running("k", "a"):
        await unique.release("k", "a")
        await unique.claim("k", "b")
    assert await owner(unique, "k") == "b"


async def test_cancellation_at_every_turn_leaves_no_run_and_frees_a_finished_job(unique):
    async def job(key, reached):
        async with unique.running(key, "a"):
            reached.append("inside")
            await asyncio.sleep(0)
            reached.append("finished")

    for turns in itertools.count():
        await unique.claim(turns, "a")
        reached = []
        task = asyncio.create_task(job(turns, reached))
        await until_blocked(turns if turns < 60 else 2 ** (turns - 54))  # Doubling, for a slow server.
        if task.done():
            break
        before = list(reached)
        await stop(task)
        assert reached == before
        if "finished" in reached:
            await eventually(lambda key=turns: is_free(unique, key))
        else:
            assert await owner(unique, turns) == "a"
        async with unique.running(turns, "a"):
            pass
    task.result()
    assert turns > 2


async def test_a_cancelled_release_frees_the_claim_all_the_same(unique):
    await unique.claim("k", "a")
    task = asyncio.create_task(unique.release("k", "a"))
    await asyncio.sleep(0)
    await stop(task)
    await eventually(lambda: is_free(unique, "k"))


async def test_a_ttl_ends_a_claim_and_claiming_again_replaces_it(unique):
    await unique.claim("kept", "a", ttl=0.01)
    await unique.claim("kept", "a")
    await unique.claim("k", "a", ttl=0.01)
    await eventually(lambda: is_free(unique, "k"))
    assert await owner(unique, "kept") == "a"


@pytest.mark.parametrize("ending", ["finishes", "is cancelled"])
async def test_a_ttl_does_not_end_under_a_running_job(unique, ending):
    task, finish = await start_job(unique, "k", "a", ttl=0.01)
    await unique.claim("clock", "a", ttl=0.01)
    await eventually(lambda: is_free(unique, "clock"))
    assert await owner(unique, "k") == "a"
    assert (await Reaper(unique, dead, grace=0).sweep()).kept == 1
    if ending == "finishes":
        finish.set()
        await task
    else:
        await stop(task)
    assert await is_free(unique, "k")


@on_virtual_clock
async def test_a_run_keeps_the_ttl_for_its_retry():
    unique = UniqueJobs()
    await unique.claim("k", "a", ttl=10)
    task, _ = await start_job(unique, "k", "a")
    await stop(task)
    await asyncio.sleep(9.9)
    assert await owner(unique, "k") == "a"
    await asyncio.sleep(0.2)
    assert await is_free(unique, "k")


def test_claims_in_memory_outlive_their_loop():
    unique = UniqueJobs()
    asyncio.run(unique.claim("k", "a"))
    assert asyncio.run(owner(unique, "k")) == "a"


async def test_an_overridden_backend_needs_no_redis_and_keeps_its_rules(proxy):
    backend = RedisBackend(proxy.url)
    unique = UniqueJobs(name="reports", backend=backend)
    for _ in range(2):
        with override_backend(backend, MemoryBackend()):
            assert await is_free(unique, "k")
            async with unique.running("k", "a"):
                assert await owner(unique, "k") == "a"
            await unique.claim("k", "a")
            await unique.claim("orphan", "a")
            assert (await Reaper(unique, dead, grace=0, batch=1).sweep()).reaped == 1
            with pytest.raises(TypeError, match="float"):
                await unique.claim("k", 1.5)
    assert not proxy.connections()


def test_a_backend_that_cannot_keep_claims_is_refused():
    class Custom:
        def keyspace(self, name, on_reaped):
            raise NotImplementedError

    with pytest.raises(TypeError, match="Custom cannot keep claims"):
        UniqueJobs(name="reports", backend=Custom())


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda u: u.claim(None, "a"), ValueError, "missing id"),
        (lambda u: u.claim("k", ""), ValueError, "job_id"),
        (lambda u: u.release("k", []), TypeError, "job_id"),
        (lambda u: u.claim("k", "a", ttl=0), ValueError, "ttl"),
        (lambda u: u.running("k", "a", ttl="1"), TypeError, "ttl"),
        (lambda u: u.running("k", "a", keep_on=[OSError]), TypeError, "keep_on"),
        (lambda u: UniqueJobs(backend=MemoryBackend()), ValueError, "name="),
        (lambda u: UniqueJobs(on_lost="stop"), ValueError, "on_lost"),
        (lambda u: Reaper("reports", dead), TypeError, "UniqueJobs"),
        (lambda u: Reaper(u, None), TypeError, "is_alive"),
        (lambda u: Reaper(u, dead, batch=0), ValueError, "batch"),
        (lambda u: Reaper(u, dead, interval=float("nan")), ValueError, "interval"),
    ],
)
async def test_mistakes_get_a_plain_error(mistake, error, text):
    with pytest.raises(error, match=text):
        await mistake(UniqueJobs())


@pytest.mark.parametrize(
    "use", [lambda unique: unique.claim("k", "a"), lambda unique: Reaper(unique, dead).run()]
)
async def test_a_second_running_loop_is_refused_under_the_users_name(use):
    unique = UniqueJobs(name="reports")
    await unique.claim("k", "a")
    reaping = asyncio.create_task(Reaper(unique, dead).run())
    await until_blocked()
    with pytest.raises(RuntimeError, match=r"^UniqueJobs 'reports' is in use by another running event loop"):
        await asyncio.to_thread(asyncio.run, use(unique))
    await stop(reaping)
