"""Bad options, plain functions, and the timing of delays and suspects on the virtual clock."""

import asyncio
from datetime import datetime

import pytest

from keyedlock import Closed, Reaper, Retry, UniqueJobs
from keyedlock.commands import RUNNING, CommandFailed, CommandQueue
from keyedlock.commands._workers import ISOLATION_SECONDS
from tests.commands.support import found, outcome
from tests.support.clock import now
from tests.support.loops import on_virtual_clock


@pytest.mark.parametrize(
    ("options", "kind", "reason"),
    [
        ({"key": ""}, ValueError, "missing id"),
        ({"key": 1.5}, TypeError, "a command's key must be a str"),
        ({"key": []}, TypeError, "hashable"),
        ({"key": "x" * 5000}, ValueError, "Hash a longer one"),
        ({"delay": -1}, ValueError, "0 seconds or more"),
        ({"delay": float("inf")}, ValueError, "100 years"),
        ({"delay": "5"}, TypeError, "seconds or a timedelta"),
        ({"delay": datetime(2100, 1, 1)}, ValueError, "aware datetime"),
        ({"replace": True}, ValueError, "needs a key"),
        ({"replace": "no", "key": "k"}, TypeError, "True or False"),
    ],
)
async def test_a_bad_option_enqueues_nothing(options, kind, reason):
    queue = CommandQueue()
    with pytest.raises(kind, match=reason):
        await queue.enqueue("job", **options)
    assert not await found(queue)


async def test_other_mistakes_are_plain_errors():
    queue = CommandQueue()
    with pytest.raises(TypeError, match=r"such as Retry\(3\)"):
        queue.handler("job", retry=3)
    with pytest.raises(ValueError, match="timeout"):
        queue.handler("job", timeout=0)
    with pytest.raises(ValueError, match="state must be one of queued"):
        queue.find(state="done")
    await queue.cancel(await queue.enqueue("job", id="a"))
    await queue.aclose()
    with pytest.raises(Closed):
        await queue.retry("a")


@on_virtual_clock
async def test_the_value_of_a_plain_function_is_used(serve):
    queue, unique, answers = CommandQueue(), UniqueJobs(), iter([RUNNING, "done"])
    queue.handler("double")(lambda command: command.params * 2)
    queue.external("far", start=lambda command: "handle", check=lambda command, handle: next(answers))
    serve(queue)
    assert await outcome(queue, "double", 21) == 42
    assert await outcome(queue, "far") == "done"
    await unique.claim("a", "gone")
    await unique.claim("b", "alive")
    assert (await Reaper(unique, lambda claim: claim.job_id == "alive", grace=0).sweep()).reaped == 1


@on_virtual_clock
async def test_neither_a_bad_result_nor_a_retry_policy_that_raises_runs_the_handler_again(serve):
    queue = CommandQueue()
    queue.handler("set", retry=Retry(3))(lambda command: {1})
    queue.handler("fail", retry=Retry(3, on=lambda error: error.status))(lambda command: 1 / 0)
    serve(queue)
    for command_type, error in [("set", "JSON has no set"), ("fail", "ZeroDivisionError")]:
        with pytest.raises(CommandFailed, match=error):
            await outcome(queue, command_type)
    assert [each.attempt for each in await found(queue)] == [1, 1]


@on_virtual_clock
async def test_a_delay_with_replace_is_a_debounce(serve):
    queue, runs, began = CommandQueue(retention=60), [], now()
    queue.handler("index")(lambda command: runs.append((command.params, now() - began)))
    serve(queue)
    for edit in range(4):
        await queue.enqueue("index", edit, key="doc", delay=5, replace=True)
        await asyncio.sleep(3)
    await asyncio.sleep(70)
    assert runs == [(3, pytest.approx(14))]
    assert not await found(queue)


def test_a_delay_and_an_order_carry_over_to_the_next_loop():
    queue, runs = CommandQueue(), []
    queue.handler("job")(lambda command: runs.append(command.id))

    async def enqueue():
        for command_id, key, delay in [("late", None, 600), ("a", "k", 0.05), ("b", "k", 0)]:
            await queue.enqueue("job", id=command_id, key=key, delay=delay)

    async def run():
        serving = asyncio.create_task(queue.serve())
        await queue.result("b", 30)
        await queue.aclose()
        await serving

    asyncio.run(enqueue())
    asyncio.run(run())
    assert runs == ["a", "b"]


@on_virtual_clock
@pytest.mark.parametrize(("max_attempts", "gap"), [(3, ISOLATION_SECONDS), (2, 100)])
async def test_long_suspects_start_apart_and_run_apart_on_their_last_attempt(serve, max_attempts, gap):
    queue, starts, began = CommandQueue(max_attempts=max_attempts), [], now()

    @queue.handler("job")
    async def job(command):
        if command.attempt == 1:
            asyncio.current_task().cancel()  # This counts as a crash.
        await asyncio.sleep(0)
        starts.append(now() - began)
        await asyncio.sleep(100)

    queue.handler("quick")(lambda command: now() - began)
    ids = [await queue.enqueue("job") for _ in range(3)]
    serve(queue, concurrency=4)
    await asyncio.sleep(1)
    assert await outcome(queue, "quick") == pytest.approx(1)
    for command_id in ids:
        await queue.result(command_id)
    assert starts == pytest.approx([0, gap, 2 * gap])


@on_virtual_clock
async def test_suspects_that_wait_go_back_to_the_queue_at_a_shutdown(serve):
    queue = CommandQueue(max_attempts=2)

    @queue.handler("job")
    async def job(command):
        if command.attempt == 1:
            asyncio.current_task().cancel()
        await asyncio.sleep(100)

    ids = [await queue.enqueue("job") for _ in range(3)]
    serving = serve(queue)
    await asyncio.sleep(1)
    serving.cancel()
    await asyncio.wait([serving])
    serve(queue)
    assert [await queue.result(each, 1000) for each in ids] == [None] * 3


@on_virtual_clock
@pytest.mark.parametrize(("awaits", "gap"), [("another", 3), ("the suspect", 0)])
async def test_a_suspect_that_awaits_a_command_lets_in_only_that_one(serve, awaits, gap):
    queue, starts = CommandQueue(max_attempts=2), {}

    @queue.handler("job")
    async def job(command):
        if command.attempt == 1:
            asyncio.current_task().cancel()
        await asyncio.sleep(0)
        starts[command.id] = now()
        if command.id == "parent":
            await queue.result(await queue.enqueue("nap") if awaits == "another" else "neighbour")

    @queue.handler("nap")
    async def nap(command):
        await asyncio.sleep(3)

    ids = [await queue.enqueue("job", id=each) for each in ("parent", "neighbour")]
    serve(queue)
    for command_id in ids:
        await queue.result(command_id, 1000)
    assert starts["neighbour"] - starts["parent"] == pytest.approx(gap)
