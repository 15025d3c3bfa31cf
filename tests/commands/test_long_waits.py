"""Waits for a command, or for the handlers to end, that must not be silent."""

import asyncio
import contextlib

import pytest

from keyedlock import BackendUnavailable
from keyedlock.commands import CommandQueue
from keyedlock.commands._memory_store import MemoryCommandStore
from tests.commands.support import echoing
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock

DAY = 86_400


@pytest.fixture
async def queue(serve):
    """A queue whose "stuck" commands outlast any cancellation, until the test ends."""
    queue, gate = echoing(CommandQueue()), asyncio.Event()

    @queue.handler("stuck")
    async def stuck(command):
        while not gate.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await gate.wait()

    yield queue
    gate.set()


async def the_warning(caplog, after=0):
    """Return the one line that is logged, ten minutes from `after` at the soonest."""
    await asyncio.sleep(after + 599)
    assert not caplog.messages
    await asyncio.sleep(5000)
    [message] = caplog.messages
    return message


@pytest.mark.parametrize("way", ["aclose", "aclose with a timeout", "cancelled serve"])
async def test_a_shutdown_behind_a_stuck_handler_is_logged_once(queue, way, serve, start, caplog):
    serving = serve(queue)
    await queue.enqueue("stuck", id="a")
    await until_blocked()
    if way == "cancelled serve":
        serving.cancel()
    else:
        start(queue.aclose(None if way == "aclose" else 5))
    assert f"held up by task 'keyedlock-command-a' at {__file__}:" in await the_warning(caplog)


async def test_a_handler_that_awaits_aclose_in_another_task_is_logged(queue, serve, caplog):
    queue.handler("close")(lambda command: asyncio.create_task(queue.aclose()))
    await queue.enqueue("close", id="a")
    serve(queue)
    assert "held up by task 'keyedlock-command-a'" in await the_warning(caplog)


async def test_a_shutdown_whose_handlers_keep_ending_is_not_logged(queue, serve, caplog):
    queue.handler("sleep")(lambda command: asyncio.sleep(command.params))
    for seconds in range(500, 3000, 500):
        await queue.enqueue("sleep", seconds)
    serve(queue)
    await until_blocked()
    await queue.aclose()
    assert not caplog.messages


@pytest.mark.parametrize(
    ("types", "reason"),
    [
        (["stuck"], "It has the type 'stuck', and is running."),
        (["typo"], "It has the type 'typo', and is queued. Check that a replica serves that type"),
        (["stuck", "echo"], "It is behind command '0' on the key 'k', which has the type 'stuck', and is r"),
        (["typo", "echo"], "It is behind command '0' on the key 'k', which has the type 'typo', and is q"),
    ],
)
async def test_a_long_wait_for_a_result_is_logged_once(queue, types, reason, serve, start, caplog):
    serve(queue)
    ids = [await queue.enqueue(each, id=str(number), key="k") for number, each in enumerate(types)]

    async def wait():
        await queue.result(ids[-1])

    start(wait())
    message = await the_warning(caplog)
    assert f"seconds at {__file__}:" in message
    assert f"for CommandQueue, command {ids[-1]!r}. {reason}" in message


@pytest.mark.parametrize("delayed", ["own", "ahead"])
@pytest.mark.parametrize("command_type", ["echo", "typo"])
async def test_a_delay_does_not_count(queue, delayed, command_type, serve, start, caplog):
    serve(queue)
    await queue.enqueue("echo", key="k", delay=DAY if delayed == "ahead" else 0)
    waiting = start(queue.result(await queue.enqueue(command_type, key="k", delay=DAY * (delayed == "own"))))
    if command_type == "typo":
        assert "'typo'" in await the_warning(caplog, after=DAY)
    else:
        await waiting
        assert not caplog.messages


async def test_a_wait_behind_a_command_that_keeps_being_put_off_is_logged(queue, serve, start, caplog):
    serve(queue)
    await queue.enqueue("stuck", key="k", delay=100)
    start(queue.result(await queue.enqueue("echo", key="k")))
    for _ in range(100):
        await queue.enqueue("stuck", key="k", delay=100, replace=True)
        await asyncio.sleep(50)
    [message] = caplog.messages
    assert "has the type 'stuck', and is due in" in message


async def test_a_wait_with_a_timeout_is_not_logged(queue, caplog):
    with pytest.raises(TimeoutError):
        await queue.result(await queue.enqueue("typo"), 5000)
    assert not caplog.messages


async def test_a_wait_is_logged_and_goes_on_if_the_reason_cannot_be_read(queue, start, caplog, monkeypatch):
    async def details(self, command_id):
        raise BackendUnavailable("it is down")

    monkeypatch.setattr(MemoryCommandStore, "details", details)
    waiting = start(queue.result(await queue.enqueue("typo", id="a")))
    assert (await the_warning(caplog)).endswith("for CommandQueue, command 'a'.")
    assert not waiting.done()
