"""A handler's `retry` and `timeout`, and `info`, `find` and `retry`, on every backend."""

import asyncio

import pytest

from keyedlock import QueueFull, Retry
from keyedlock.commands import CommandFailed
from tests.commands.support import Gate, echoing, found, kinds, outcome
from tests.support.waiting import PATIENCE, eventually


async def test_a_retry_is_waited_out_in_the_store_and_any_replica_makes_it(replica, serve):
    events = []
    first, second = echoing(replica(on_event=events.append)), replica(max_attempts=1)

    async def job(command):
        if command.attempt < 3:
            raise OSError("try later")
        return command.attempt

    first.handler("job", retry=Retry(3, delay=lambda attempt, error: 600 if attempt == 2 else 0))(job)
    await first.enqueue("job", {"n": 1}, id="a")
    serve(first, concurrency=1)
    await eventually(lambda: kinds(events).count("retry") == 2)
    assert await outcome(first, "echo", 1) == 1
    await first.aclose()
    info = await second.info("a")
    assert (info.state, info.attempt, info.error, info.params) == (
        "queued",
        2,
        "OSError: try later",
        {"n": 1},
    )
    assert await second.cancel("a")
    assert await second.retry("a")
    second.handler("job")(job)
    serve(second)
    assert await second.result("a", PATIENCE) == 3
    assert (await second.info("a")).error is None


async def test_retries_end_and_count_from_zero_when_the_command_is_queued_again(replica, serve):
    queue, attempts = replica(), []

    @queue.handler("job", retry=Retry(2, on=OSError, delay=0))
    async def job(command):
        attempts.append(command.attempt)
        raise OSError if command.attempt < 5 else LookupError

    serve(queue)
    await queue.enqueue("job", id="a")
    for error, runs in [("OSError", 2), ("OSError", 4), ("LookupError", 5)]:
        with pytest.raises(CommandFailed, match=error):
            await queue.result("a", PATIENCE)
        assert attempts == [*range(1, runs + 1)]
        assert runs == 5 or await queue.retry("a")


async def test_a_timeout_cancels_one_run_and_can_be_retried(replica, serve):
    queue, cancelled = replica(), []

    @queue.handler("job", timeout=0.01, retry=Retry(2, on=TimeoutError, delay=0))
    async def job(command):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(command.attempt)

    serve(queue)
    with pytest.raises(CommandFailed, match=r"TimeoutError: .* longer than timeout=0\.01"):
        await outcome(queue, "job")
    assert cancelled == [1, 2]


async def test_a_command_that_is_queued_again_goes_behind_its_keys_others(replica, serve):
    queue = replica(max_pending=2)
    gate = Gate(queue)
    gate.opened.set()
    await queue.enqueue("job", key="k", id="a")
    await queue.cancel("a")
    for command_id in "bc":
        await queue.enqueue("job", key="k", id=command_id)
    with pytest.raises(QueueFull):
        await queue.retry("a")
    await queue.cancel("c")
    assert sorted(await asyncio.gather(queue.retry("a"), replica().retry("a"))) == [False, True]
    assert [each.id for each in await found(queue)] == ["b", "c", "a"]
    serve(queue)
    await queue.result("a", PATIENCE)
    assert [command.id for command in gate.started] == ["b", "a"]
    assert not await queue.retry("a")
    for method in (queue.retry, queue.info):
        with pytest.raises(KeyError):
            await method("unknown")


async def test_cancelling_and_retrying_a_running_command_starts_it_afresh(replica, serve):
    queue = replica()
    gate = Gate(queue)
    serve(queue)
    await queue.enqueue("job", id="a")
    await gate.has_started()
    await queue.cancel("a")
    await queue.retry("a")
    await gate.has_started(2)
    gate.opened.set()
    assert await queue.result("a", PATIENCE) == 2
    assert len(gate.cancelled) == 1


async def test_find_filters_and_info_tells_all(replica, serve):
    queue = echoing(replica())
    queue.handler("fail")(lambda command: [][0])
    await queue.enqueue("echo", 1, id="good", key=7)
    await queue.enqueue("fail", {"é": 2}, id="bad", key=7)
    await queue.enqueue("unknown", id="left")
    serve(queue)
    with pytest.raises(CommandFailed):
        await queue.result("bad", PATIENCE)
    info = await queue.info("bad")
    assert (info.id, info.type, info.key, info.state, info.attempt) == ("bad", "fail", 7, "failed", 1)
    assert (info.error, info.params) == ("IndexError: list index out of range", {"é": 2})
    assert 0 <= info.age < PATIENCE
    for search, ids in [
        ({}, ["good", "bad", "left"]),
        ({"state": "succeeded"}, ["good"]),
        ({"state": "failed"}, ["bad"]),
        ({"state": "running"}, []),
        ({"type": "unknown"}, ["left"]),
        ({"key": 7}, ["good", "bad"]),
        ({"key": "7"}, []),
        ({"key": 7, "type": "fail", "state": "queued"}, []),
    ]:
        assert [each.id for each in await found(queue, **search)] == ids, search


async def test_find_gives_each_command_once_while_they_end_and_are_retried(replica):
    queue = replica()
    ids = await asyncio.gather(*[queue.enqueue("job") for _ in range(450)])
    await asyncio.gather(*map(queue.cancel, ids[::2]))
    seen = []
    async for info in queue.find():
        seen.append(info.id)
        if len(seen) == 100:
            await asyncio.gather(*map(queue.cancel, ids))
            await asyncio.gather(*map(queue.retry, seen))
    assert seen == ids


async def test_find_reads_large_commands(replica):
    queue, values = replica(), [letter * 600_000 for letter in "abc"]
    for value in values:
        await queue.enqueue("job", value)
    assert [each.params for each in await found(queue)] == values


async def test_each_of_a_list_of_retries_keeps_its_own_count_in_the_store(replica, serve, caplog):
    queue, errors = replica(), [KeyError, *[OSError] * 4, KeyError, OSError, KeyError] * 2

    @queue.handler("job", retry=[Retry(None, on=OSError, delay=0), Retry(3, delay=0)])
    async def job(command):
        raise errors[command.attempt - 1]

    serve(queue)
    await queue.enqueue("job", id="a")
    for runs in 8, 16:
        with pytest.raises(CommandFailed, match="KeyError"):
            await queue.result("a", PATIENCE)
        assert (await queue.info("a")).attempt == runs
        assert runs == 16 or await queue.retry("a")
    assert "command 'a': attempt 2 failed with OSError()" in caplog.text


@pytest.mark.parametrize(
    "before", [Retry(None, delay=0), [Retry(None, on=OSError, delay=0)] + [Retry(9, on=callable)] * 2]
)
async def test_a_list_counts_from_zero_after_a_replica_with_other_retries(replica, serve, before):
    old, new = replica(), replica()

    async def job(command):
        if command.attempt == 3:
            closing.set_result(asyncio.create_task(old.aclose()))
            await asyncio.sleep(0)
        raise OSError("down")

    closing = asyncio.Future()
    old.handler("job", retry=before)(job)
    new.handler("job", retry=[Retry(2, on=OSError, delay=0), Retry(None)])(job)
    await new.enqueue("job", id="a")
    serve(old)
    await (await closing)
    assert (await new.info("a")).error == "OSError: down"
    serve(new)
    with pytest.raises(CommandFailed):
        await new.result("a", PATIENCE)
    assert (await new.info("a")).attempt == 5
