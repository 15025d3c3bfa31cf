"""Arguments, timing on the virtual clock, event loops and `override_backend`."""

import asyncio
import math
import subprocess
import sys

import anyio
import pytest

from keyedlock import Closed, MemoryBackend
from keyedlock.commands import CommandFailed, CommandQueue
from keyedlock.testing import override_backend
from tests.commands.support import Gate, Jobs, echoing, outcome
from tests.support.clock import now, until_blocked
from tests.support.loops import on_every_loop, on_virtual_clock
from tests.support.waiting import eventually


def nested(depth, width=1):
    value = 0
    for _ in range(depth):
        value = [value] * width
    return value


def circular():
    value = []
    value.append(value)
    return value


BAD_PARAMS = {
    "bytes": (lambda: b"x", TypeError, "JSON has no bytes"),
    "int key": (lambda: {1: "would come back as a str"}, TypeError, "key must be a str"),
    "nan": (lambda: [math.nan], ValueError, "JSON has no nan"),
    "long": (lambda: "x" * (2**20 - 1), ValueError, "1 MiB"),
    "long once escaped": (lambda: "é" * 2**18, ValueError, "1 MiB"),
    "exponential": (lambda: nested(60, width=2), ValueError, "1 MiB"),
    "huge int": (lambda: 1 << 10**7, ValueError, "1 MiB"),
    "deep": (lambda: nested(65), ValueError, "64 deep"),
    "circular": (circular, ValueError, "contains itself"),
}


@pytest.mark.parametrize("case", BAD_PARAMS)
async def test_params_that_cannot_be_stored_are_refused(case):
    make, kind, reason = BAD_PARAMS[case]
    queue = CommandQueue()
    with pytest.raises(kind, match=reason):
        await queue.enqueue("job", make(), id="a")
    await queue.enqueue("job", nested(64), id="a")


async def test_bad_arguments_are_plain_errors(serve):
    class Other:
        def keyspace(self, name, on_reaped): ...

    with pytest.raises(TypeError, match="Other cannot store commands"):
        CommandQueue(name="q", backend=Other())
    for options in (
        {"backend": MemoryBackend()},
        {"max_pending": 0},
        {"max_attempts": 0},
        {"retention": 0.01},
    ):
        with pytest.raises(ValueError, match="CommandQueue"):
            CommandQueue(**options)
    queue = echoing(CommandQueue())
    with pytest.raises(ValueError, match="already registered"):
        echoing(queue)
    with pytest.raises(TypeError, match="Write @queue"):
        queue.handler(echoing)
    with pytest.raises(ValueError, match="every"):
        Jobs().register(queue, every=0)
    with pytest.raises(ValueError, match="an id"):
        await queue.enqueue("echo", id="")
    with pytest.raises(ValueError, match="concurrency"):
        await queue.serve(concurrency=0)
    serve(queue)
    await until_blocked()
    with pytest.raises(RuntimeError, match="already serving"):
        await queue.serve()


@on_virtual_clock
async def test_checks_are_spaced_by_every_and_the_record_lasts_for_retention(serve):
    jobs = Jobs()
    queue = jobs.register(CommandQueue(retention=60), every=5)
    serve(queue)
    began = now()
    await queue.enqueue("job", id="a")
    with pytest.raises(TimeoutError):
        await queue.result("a", 17)
    assert len(jobs.checked) == 3
    jobs.results["a"] = "done"
    assert await queue.result("a") == "done"
    assert now() - began == pytest.approx(20)
    await asyncio.sleep(59)
    assert await queue.state("a") == "succeeded"
    await asyncio.sleep(2)
    with pytest.raises(KeyError):
        await queue.state("a")
    await queue.enqueue("job", id="a")


@on_virtual_clock
@pytest.mark.parametrize("turns", range(12))
async def test_serve_can_be_cancelled_at_any_step_and_called_again(serve, turns):
    queue = CommandQueue(max_attempts=1)
    gate = Gate(queue)
    command_id = await queue.enqueue("job")
    serving = serve(queue)
    await until_blocked(turns)
    serving.cancel()
    await asyncio.wait([serving])
    assert gate.started == gate.cancelled
    assert await queue.state(command_id) == "queued"
    gate.opened.set()
    serve(queue)
    assert await queue.result(command_id) == len(gate.started)


@on_virtual_clock
@pytest.mark.parametrize("turns", range(12))
async def test_a_command_can_be_cancelled_at_any_step(serve, turns):
    queue = echoing(CommandQueue())
    gate = Gate(queue)
    serve(queue, concurrency=1)
    command_id = await queue.enqueue("job")
    await until_blocked(turns)
    assert await queue.cancel(command_id)
    assert await outcome(queue, "echo", 1) == 1
    assert gate.started == gate.cancelled


@on_every_loop
async def test_commands_are_handed_back_under_a_cancel_scope():
    queue = CommandQueue()
    gate = Gate(queue)
    command_id = await queue.enqueue("job")
    async with anyio.create_task_group() as group:
        group.start_soon(queue.serve)
        await gate.has_started()
        group.cancel_scope.cancel()
    assert await queue.state(command_id) == "queued"


@on_virtual_clock
@pytest.mark.parametrize("how", ["by a cancel scope", "twice"])
async def test_serve_awaits_its_handlers_however_often_it_is_cancelled(how):
    queue, cleaned = CommandQueue(), []

    @queue.handler("job")
    async def job(command):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(10)
            cleaned.append(command.id)

    command_id = await queue.enqueue("job")
    if how == "twice":
        serving = asyncio.create_task(queue.serve())
        for _ in range(2):
            await asyncio.sleep(1)
            serving.cancel()
        await asyncio.wait([serving])
        assert serving.cancelled()
    else:
        with anyio.move_on_after(1):
            await queue.serve()
    assert cleaned == [command_id]
    assert await queue.state(command_id) == "queued"


def test_a_handler_that_raises_as_its_loop_ends_does_not_fail_its_command():
    queue, started = CommandQueue(max_attempts=1), []

    @queue.handler("job")
    async def job(command):
        started.append(command.id)
        try:
            await asyncio.Event().wait()
        finally:
            raise OSError("The connection is closed already.")

    async def start():
        serving = asyncio.create_task(queue.serve())
        await queue.enqueue("job", id="a")
        await eventually(lambda: started)
        return serving

    async def end(serving):
        # As `asyncio.run` does, in the order in which `serve` hears of it last.
        others = asyncio.all_tasks() - {asyncio.current_task(), serving}
        for task in others:
            task.cancel()
        await asyncio.wait([*others, serving])

    with asyncio.Runner() as runner:
        runner.run(end(runner.run(start())))
    assert asyncio.run(queue.state("a")) == "queued"


async def test_a_handler_that_cancels_its_own_task_is_not_run_for_ever(serve):
    queue = CommandQueue(max_attempts=2)

    @queue.handler("job")
    async def job(command):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    serve(queue)
    with pytest.raises(CommandFailed, match="TooManyCrashes"):
        await outcome(queue, "job")


def test_a_command_carries_over_to_the_next_loop():
    queue = CommandQueue(max_attempts=1)

    @queue.handler("job")
    async def job(command):
        await asyncio.sleep(3600 if command.attempt == 1 else 0)
        return command.attempt

    async def abandon():
        await queue.enqueue("job", id="a")
        serving = asyncio.create_task(queue.serve())
        await until_blocked()
        assert await queue.state("a") == "running"
        return serving

    async def resume():
        serving = asyncio.create_task(queue.serve())
        result = await queue.result("a", 30)
        await queue.aclose()
        await serving
        return result

    asyncio.run(abandon())
    assert asyncio.run(resume()) == 2


async def test_override_backend_keeps_commands_off_redis(on_redis, proxy, serve):
    queue = echoing(on_redis(proxy.url))
    with override_backend(queue._backend, MemoryBackend()):
        serving = serve(queue)
        assert await queue.result(await queue.enqueue("echo", 1, id="a")) == 1
        assert proxy.accepted == 0
    with pytest.raises(Closed):
        await serving
    with pytest.raises(KeyError):
        await queue.state("a")


def test_the_queue_in_memory_needs_no_redis():
    code = "import sys, keyedlock.commands as c; c.CommandQueue(); assert 'redis' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
