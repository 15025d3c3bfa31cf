"""Handlers that wait for other commands."""

import asyncio

import pytest

from keyedlock import Deadlock, KeyedLock
from keyedlock.commands import CommandQueue
from tests.commands.support import Gate, echoing, outcome
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("concurrency", [1, 10])
async def test_handlers_that_await_their_children_finish_within_the_concurrency(replica, serve, concurrency):
    queue, at_work, most = replica(), set(), []

    async def work(command):
        at_work.add(command.id)
        most.append(len(at_work))
        await asyncio.sleep(0.002)
        at_work.remove(command.id)
        return command.params

    @queue.handler("parent")
    async def parent(command):
        first, second = await asyncio.gather(outcome(queue, "child", 1), outcome(queue, "child", 2))
        await work(command)
        return first + second + await outcome(queue, "child", command.params)

    queue.handler("child")(work)
    ids = [await queue.enqueue("parent", n) for n in range(10)]
    serve(queue, concurrency=concurrency)
    assert [await queue.result(each, PATIENCE) for each in ids] == [3 + n for n in range(10)]
    assert max(most) <= concurrency


async def test_waiting_for_a_command_behind_ones_own_key_is_a_deadlock(replica, serve):
    queue = echoing(replica())

    @queue.handler("parent")
    async def parent(command):
        await queue.enqueue("echo", 2, key=command.key, id="behind")
        for wait in (queue.result, lambda each: asyncio.gather(queue.result(each))):
            with pytest.raises(Deadlock, match="behind the caller"):
                await wait("behind")
        return await queue.result("ahead") + await queue.result(await queue.enqueue("echo", 4, key="other"))

    await queue.enqueue("echo", 1, key="k", id="ahead")
    serve(queue, concurrency=1)
    assert await queue.result(await queue.enqueue("parent", key="k"), PATIENCE) == 5
    assert await queue.result("behind", PATIENCE) == 2


@on_virtual_clock
@pytest.mark.parametrize("how", ["timeout", "cancelled", "left behind"])
async def test_no_worker_is_gained_or_lost_however_a_wait_ends(serve, how):
    queue, waits = CommandQueue(), []
    gate = Gate(queue)

    @queue.handler("parent")
    async def parent(command):
        waits.append(asyncio.create_task(queue.result("unknown", 5 if how == "timeout" else None)))
        await asyncio.wait(waits, timeout=10)

    await queue.enqueue("unknown", id="unknown")
    await queue.enqueue("parent", id="parent")
    for _ in range(3):
        await queue.enqueue("job")
    serve(queue, concurrency=2)
    await asyncio.sleep(1)
    assert len(gate.started) == 2
    if how == "cancelled":
        await queue.cancel("parent")
    await asyncio.sleep(20)
    waits[0].cancel()
    await asyncio.gather(*waits, return_exceptions=True)
    assert len(gate.started) == 2
    await queue.cancel(gate.started[0].id)
    await until_blocked()
    assert len(gate.started) == 3


@on_virtual_clock
async def test_a_handler_that_holds_a_lock_does_not_wait_for_the_worker_of_one_that_wants_it(serve):
    queue, lock = echoing(CommandQueue()), KeyedLock()

    @queue.handler("holder")
    async def holder(command):
        async with lock("k"):
            return await queue.result("child")

    @queue.handler("rival")
    async def rival(command):
        async with lock("k"):
            return "ran"

    for command_type, command_id in [("holder", "holder"), ("echo", "child"), ("rival", "rival")]:
        await queue.enqueue(command_type, id=command_id)
    serve(queue, concurrency=1)
    assert await queue.result("rival", PATIENCE) == "ran"


@on_virtual_clock
@pytest.mark.parametrize(("timeout", "warnings"), [(None, 2), (1000, 0)])
async def test_handlers_that_wait_in_a_circle_are_logged_once_each(serve, caplog, timeout, warnings):
    queue = echoing(CommandQueue())

    @queue.handler("parent")
    async def parent(command):
        await queue.result(await queue.enqueue("echo", id=f"for {command.id}", key=command.params), timeout)

    await queue.enqueue("parent", "b", id="first", key="a")
    await queue.enqueue("parent", "a", id="second", key="b")
    serve(queue)
    await asyncio.sleep(29)
    assert not caplog.messages
    await asyncio.sleep(500)
    assert len(caplog.messages) == warnings
    expected = "command 'first': it has waited 30 seconds for command 'for first', which has the key 'b'"
    assert (expected in caplog.text) == bool(warnings)
