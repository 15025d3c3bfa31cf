"""Order for each key, delays and replacing, on every backend."""

import asyncio
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from keyedlock import Duplicate, ExecutionCancelled, QueueFull, Retry
from keyedlock.commands import CommandFailed
from tests.commands.support import Gate, Jobs, echoing, found, outcome
from tests.support.waiting import PATIENCE, eventually


async def test_a_keys_commands_run_in_order_across_types_replicas_and_retries(replica, serve):
    client, log = replica(), []

    async def work(command):
        log.append(("start", command.params))
        await asyncio.sleep(0)
        log.append(("end", command.params))
        if command.params == 2 and command.attempt == 1:
            raise OSError

    for command_type in ("even", "odd", "even"):
        queue = replica()
        queue.handler(command_type, retry=Retry(2, delay=0.02))(work)
        serve(queue)
    ids = await asyncio.gather(*[client.enqueue("odd" if n % 2 else "even", n, key="prod") for n in range(8)])
    await client.result(ids[-1], PATIENCE)
    assert log == [(step, n) for n in [0, 1, 2, 2, 3, 4, 5, 6, 7] for step in ("start", "end")]


async def test_a_command_that_waits_for_its_key_takes_no_worker(replica, serve):
    events = []
    queue = echoing(replica(on_event=events.append))
    gate = Gate(queue)
    ids = [await queue.enqueue("job", key="busy") for _ in range(5)]
    serve(queue, concurrency=2)
    assert await queue.result(await queue.enqueue("echo", 1, key="other", id="other"), PATIENCE) == 1
    assert [(command.id, command.key) for command in gate.started] == [(ids[0], "busy")]
    assert {event.key for event in events} == {ids[0], "other"}
    gate.opened.set()
    await queue.result(ids[-1], PATIENCE)
    tokens = [command.fencing_token for command in gate.started]
    assert tokens == sorted(set(tokens))


async def test_keys_of_every_kind_are_kept_apart(replica, serve):
    queue = replica()
    gate = Gate(queue)
    keys = ["a", "a b", "a!", b"a", 0, "0", ("a",), ("a", 0), uuid.uuid4(), "}{ é\ud800"]
    for key in keys * 2:
        await queue.enqueue("job", key=key)
    serve(queue, concurrency=50)
    await gate.has_started(len(keys))
    assert {command.key for command in gate.started} == set(keys)
    assert [[each.state for each in await found(queue, key=key)] for key in keys] == [
        ["running", "queued"]
    ] * 10


async def test_a_key_goes_on_when_its_head_fails_or_is_cancelled(replica, serve):
    queue = echoing(replica())
    queue.handler("fail")(lambda command: 1 / 0)
    unknown, delayed = (
        await queue.enqueue("unknown", key="k"),
        await queue.enqueue("echo", key="k", delay=600),
    )
    failing, last = await queue.enqueue("fail", key="k"), await queue.enqueue("echo", 1, key="k")
    serve(queue)
    await outcome(queue, "echo")
    await queue.cancel(delayed)
    await outcome(queue, "echo")
    assert await queue.state(failing) == "queued"
    await queue.cancel(unknown)
    assert await queue.result(last, PATIENCE) == 1
    with pytest.raises(CommandFailed, match="ZeroDivisionError"):
        await queue.result(failing)


async def test_the_next_command_waits_for_a_cancelled_handler_to_finish(replica, serve):
    events, started, may_end = [], asyncio.Event(), asyncio.Event()
    first, second = replica(), replica(on_event=events.append)
    follower = Gate(second)

    @first.handler("slow")
    async def slow(command):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            await may_end.wait()

    head, behind = await first.enqueue("slow", key="k"), await first.enqueue("job", key="k")
    serve(first)
    serve(second)
    await started.wait()
    await first.cancel(head)
    try:
        await eventually(
            lambda: follower.started or ("rejected", behind) in [(e.kind, e.key) for e in events]
        )
        assert not follower.started
    finally:
        may_end.set()
    await follower.has_started()


async def test_an_external_job_keeps_its_key_between_checks(replica, serve):
    jobs = Jobs()
    queue = jobs.register(replica())
    first, second = [await queue.enqueue("job", key="k") for _ in range(2)]
    serve(queue)
    await eventually(lambda: len(jobs.checked) >= 2)
    assert jobs.started == [first]
    jobs.results = {first: 1, second: 2}
    assert await queue.result(second, PATIENCE) == 2


async def test_a_forced_shutdown_keeps_a_command_at_the_head_of_its_key(replica, serve):
    leaving, heir = replica(), replica()
    stuck, finisher = Gate(leaving), Gate(heir)
    ids = [await heir.enqueue("job", key="k") for _ in range(2)]
    serve(leaving)
    await stuck.has_started()
    with pytest.raises(TimeoutError):
        await leaving.aclose(timeout=0)
    finisher.opened.set()
    serve(heir)
    assert [await heir.result(each, PATIENCE) for each in ids] == [2, 1]
    assert [command.id for command in finisher.started] == ids


@pytest.mark.parametrize("key", [None, "k"])
async def test_a_delayed_command_does_not_start_early(replica, serve, key):
    queue = replica()
    queue.handler("job")(lambda command: time.time())
    serve(queue)
    delays = [0.1, timedelta(seconds=0.2), datetime.now(UTC) + timedelta(seconds=0.3)]
    began = delays[2].timestamp() - 0.3
    ids = [await queue.enqueue("job", key=key, delay=delay) for delay in delays]
    await queue.result(await queue.enqueue("job", delay=datetime(2000, 1, 1, tzinfo=UTC)), PATIENCE)
    for command_id, delay in zip(ids, [0.1, 0.2, 0.3], strict=True):
        assert await queue.result(command_id, PATIENCE) - began >= delay - 0.001


async def test_replacing_cancels_only_that_keys_unstarted_commands_of_that_type(replica, serve):
    queue = replica()
    gate = Gate(queue)
    await queue.enqueue("job", key="k", id="running")
    serve(queue, concurrency=1)
    await gate.has_started()
    for command_id, command_type, key in [("a", "job", "k"), ("b", "other", "k"), ("c", "job", "j")]:
        await queue.enqueue(command_type, command_id, key=key, id=command_id)
    waiting = asyncio.create_task(replica().result("a", PATIENCE))
    await queue.enqueue("job", key="k", id="new", replace=True)
    with pytest.raises(ExecutionCancelled):
        await waiting
    assert [(each.id, each.state) for each in await found(queue)] == [
        ("running", "running"),
        ("a", "cancelled"),
        ("new", "queued"),
        ("b", "queued"),
        ("c", "queued"),
    ]
    assert (await queue.info("a")).params is None


async def test_a_command_that_waits_to_retry_is_not_replaced(replica, serve):
    queue = replica()
    queue.handler("job", retry=Retry(2, delay=600))(lambda command: 1 / 0)
    serve(queue)
    await queue.enqueue("job", key="k", id="tried")

    async def has_failed_once():
        return (await queue.info("tried")).error

    await eventually(has_failed_once)
    await queue.enqueue("job", key="k", replace=True)
    assert await queue.state("tried") == "queued"


async def test_racing_replacements_leave_exactly_one(replica, serve):
    racers = [echoing(replica(max_pending=1)) for _ in range(3)]
    await asyncio.gather(*[racers[n % 3].enqueue("echo", n, key="k", replace=True) for n in range(60)])
    [left] = await found(racers[0], state="queued")
    assert len(await found(racers[0], state="cancelled")) == 59
    serve(racers[0])
    assert await racers[0].result(left.id, PATIENCE) == left.params


async def test_a_refused_replacement_cancels_nothing(replica):
    queue = replica()
    await queue.enqueue("job", key="k", id="a")
    await queue.enqueue("job", id="b")
    with pytest.raises(Duplicate):
        await queue.enqueue("job", key="k", id="b", replace=True)
    with pytest.raises(QueueFull):
        await replica(max_pending=1).enqueue("job", key="k", replace=True)
    assert await queue.state("a") == "queued"


async def test_a_backlog_of_several_pages_is_replaced(replica, serve):
    queue = echoing(replica())
    await asyncio.gather(*[queue.enqueue("echo", key="k", delay=600) for _ in range(450)])
    last = await queue.enqueue("echo", 1, key="k", replace=True)
    assert [each.id for each in await found(queue, state="queued")] == [last]
    serve(queue)
    assert await queue.result(last, PATIENCE) == 1
