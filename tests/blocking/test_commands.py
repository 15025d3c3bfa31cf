"""The command queue and the reaper, for threads."""

import asyncio
import threading

import pytest

import keyedlock
from keyedlock import Duplicate, MemoryBackend, blocking, commands
from keyedlock.redis import RedisBackend
from keyedlock.testing import override_backend
from tests.support.waiting import PATIENCE, eventually_sync


async def test_threads_enqueue_and_await_what_async_code_serves(redis_url, prefix, threads):
    async with RedisBackend(redis_url, prefix=prefix) as backend:
        queue, replica = (
            blocking.CommandQueue(name="q", backend=backend),
            commands.CommandQueue(name="q", backend=backend),
        )
        replica.handler("double")(lambda command: command.params * 2)
        serving = asyncio.create_task(replica.serve())

        def view(number):
            return queue.result(queue.enqueue("double", number, key=number % 2), PATIENCE)

        answers = [asyncio.wrap_future(threads.submit(view, number)) for number in range(8)]
        assert await asyncio.gather(*answers) == [2 * number for number in range(8)]
        with pytest.raises(RuntimeError, match=r"keyedlock\.commands\.CommandQueue"):
            queue.enqueue("double")
        await replica.aclose()
        await serving


@pytest.mark.parametrize("store_kind", ["memory", "redis"])  # PostgreSQL has no command queue.
def test_commands_are_found_cancelled_and_retried(where):
    queue = blocking.CommandQueue(**where)
    ids = [queue.enqueue("job", number, key="k") for number in range(120)]
    assert [info.id for info in queue.find(key="k")] == ids
    assert next(queue.find()).params == 0
    with pytest.raises(TimeoutError):
        queue.result(ids[0], 0.01)
    assert queue.cancel(ids[0])
    assert queue.state(ids[0]) == "cancelled"
    assert queue.retry(ids[0])
    assert queue.info(ids[0]).state == "queued"
    last = queue.enqueue("job", key="k", delay=60, replace=True)
    assert [info.id for info in queue.find(state="queued")] == [last]
    with pytest.raises(ValueError, match="state"):
        queue.find(state="done")


def test_override_backend_keeps_commands_off_redis(proxy):
    backend = RedisBackend(proxy.url)
    queue = blocking.CommandQueue(name="q", backend=backend)
    with override_backend(backend, MemoryBackend()):
        assert queue.state(queue.enqueue("job")) == "queued"
    assert proxy.accepted == 0


def test_a_sweep_asks_in_the_callers_thread_and_frees_only_the_dead(where):
    unique, asked_in = blocking.UniqueJobs(**where), set()
    answers = {"alive": True, "dead": False, "doubtful": None}

    def is_alive(claim):
        asked_in.add(threading.get_ident())
        return answers[claim.key]

    for key in [*answers, "raises"]:
        unique.claim(key, "job")
    sweep = blocking.Reaper(unique, is_alive, grace=0).sweep()
    assert (sweep.examined, sweep.reaped) == (4, 1)
    assert asked_in == {threading.get_ident()}
    unique.claim("dead", "next")
    with pytest.raises(Duplicate):
        unique.claim("raises", "next")


def test_one_reaper_runs_until_it_is_closed_and_the_next_takes_over(where, threads):
    unique, asked = blocking.UniqueJobs(**where), []
    unique.claim("k", "job")
    first, second = (
        blocking.Reaper(unique, lambda claim, name=name: asked.append(name), grace=0, interval=0.01)
        for name in "ab"
    )
    runs = [threads.submit(first.run)]
    eventually_sync(lambda: asked)
    runs.append(threads.submit(second.run))
    eventually_sync(lambda: len(asked) > 5)
    assert set(asked) == {"a"}
    first.close()
    eventually_sync(lambda: "b" in asked)
    second.close()
    assert [run.result(PATIENCE) for run in runs] == [None, None]
    first.run()


def test_an_interrupted_reaper_leaves_its_office(where):
    def interrupt(claim):
        raise KeyboardInterrupt

    unique = blocking.UniqueJobs(**where)
    unique.claim("k", "job")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            blocking.Reaper(unique, interrupt, grace=0).run()


def test_a_reapers_mistakes_are_refused_at_once():
    async def is_alive(claim): ...

    with pytest.raises(TypeError, match="plain function"):
        blocking.Reaper(blocking.UniqueJobs(), is_alive)
    with pytest.raises(TypeError, match=r"needs a keyedlock\.blocking\.UniqueJobs"):
        blocking.Reaper(keyedlock.UniqueJobs(), bool)
    with pytest.raises(ValueError, match="batch"):
        blocking.Reaper(blocking.UniqueJobs(), bool, batch=0)
