"""Handlers that await other commands while `aclose` waits for them."""

import asyncio

import pytest

from keyedlock import Closed, MemoryBackend, Retry
from keyedlock.commands import RUNNING, CommandQueue
from tests.commands.support import Gate, echoing
from tests.support.loops import on_virtual_clock
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture
def drain(serve):
    """`await drain(queue, work)` gives what a handler gets from `work()`, once `aclose` has been called."""

    async def drain(queue, work):
        started, closing = asyncio.Event(), asyncio.Event()

        @queue.handler("parent")
        async def parent(command):
            started.set()
            await closing.wait()
            return await work()

        command_id = await queue.enqueue("parent")
        serving = serve(queue, concurrency=1)
        await started.wait()
        closing.set()
        await queue.aclose(PATIENCE)
        await serving
        return await queue.result(command_id)

    return drain


async def test_awaited_commands_are_run_and_no_others(replica, drain):
    queue = echoing(replica())

    @queue.handler("count")
    async def count(command):
        return command.params and 1 + await queue.result(await queue.enqueue("count", command.params - 1))

    async def work():
        await queue.enqueue("echo", id="bystander")
        return await asyncio.gather(*[queue.result(await queue.enqueue("count", n)) for n in range(4)])

    assert await drain(queue, work) == [0, 1, 2, 3]
    assert await queue.state("bystander") == "queued"


async def test_the_commands_ahead_on_its_key_are_run_first(replica, drain):
    queue, ran = replica(), []
    queue.handler("step")(lambda command: ran.append(command.id))

    async def work():
        for command_id in "abcd":
            await queue.enqueue("step", id=command_id, key="k")
        await queue.result("c")

    await drain(queue, work)
    assert ran == ["a", "b", "c"]


async def test_a_delay_a_retry_and_an_external_job_are_seen_through(replica, drain):
    queue, answers = replica(), iter([RUNNING, "done"])
    queue.handler("flaky", retry=Retry(2, delay=0.02))(lambda command: 1 / (command.attempt - 1))
    queue.external("far", start=lambda command: 0, check=lambda command, handle: next(answers), every=0.02)

    async def work():
        return [await queue.result(await queue.enqueue(each, delay=0.02)) for each in ("flaky", "far")]

    assert await drain(queue, work) == [1, "done"]


async def test_a_wait_that_began_before_aclose_is_served(replica, serve):
    queue = echoing(replica())
    blocker = Gate(queue)
    queue.handler("parent")(lambda command: queue.result("child"))
    await queue.enqueue("job", key="k")
    await queue.enqueue("echo", 7, id="child", key="k")
    await queue.enqueue("parent", id="parent")
    serve(queue)
    await blocker.has_started()
    await eventually(lambda: any(run.slot.awaited for run in queue._states.get().replicas[0].runs.values()))
    blocker.opened.set()
    await queue.aclose(PATIENCE)
    assert await queue.result("parent") == 7


async def test_a_wait_for_a_type_that_only_others_know_is_logged(replica, serve, drain, start, caplog):
    queue, other = replica(), echoing(replica())

    async def work():
        return await queue.result(await queue.enqueue("echo", 7))

    draining = start(drain(queue, work))
    await eventually(lambda: "no handler for 'echo'" in caplog.text)
    serve(other)
    assert await draining == 7
    assert caplog.text.count("no handler") == 1


@on_virtual_clock
async def test_a_command_that_a_drain_found_running_elsewhere_is_still_retried(serve, drain):
    backend = MemoryBackend()
    queue, other = CommandQueue(name="q", backend=backend), CommandQueue(name="q", backend=backend)

    async def flaky(command):
        await asyncio.sleep(2.05)
        return 1 / (command.attempt - 1)

    async def work():
        with pytest.raises(TimeoutError):
            await queue.result("flaky", 1)

    for each in queue, other:
        each.handler("flaky", retry=Retry(2, delay=5))(flaky)
    serve(other)
    await other.enqueue("flaky", id="flaky")
    await drain(queue, work)
    assert await other.result("flaky", 600) == 1


async def test_a_cancelled_handlers_clean_up_cannot_wait_for_a_queued_command(replica, serve):
    queue, started, errors = echoing(replica()), asyncio.Event(), []

    @queue.handler("parent")
    async def parent(command):
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            with pytest.raises(Closed) as raised:
                await queue.result(await queue.enqueue("echo", id="undo"), PATIENCE)
            errors.append(raised.value)

    await queue.enqueue("parent", id="parent")
    serve(queue)
    await started.wait()
    with pytest.raises(TimeoutError):
        await queue.aclose(0)
    assert errors
    assert await queue.state("parent") == await queue.state("undo") == "queued"
