"""What the queue promises on every backend."""

import asyncio
import pickle

import pytest

from keyedlock import Closed, Deadlock, Duplicate, ExecutionCancelled, KeyedLock, QueueFull
from keyedlock.commands import CommandFailed
from keyedlock.commands._store import CommandRecord, Delivery
from tests.commands.support import Gate, Jobs, echoing, outcome
from tests.support.waiting import PATIENCE, eventually


async def test_a_command_runs_on_another_replica_and_its_result_is_pushed(replica, serve):
    client, worker = replica(), replica()
    gate = Gate(worker)
    params = {"text": "é\ud800\x00", "big": 2**80, "empty": [[], {}], "fraction": 0.1 + 0.2}
    command_id = await client.enqueue("job", params)
    assert await client.state(command_id) == "queued"
    result = asyncio.create_task(client.result(command_id, PATIENCE))
    serve(worker)
    await gate.has_started()
    assert (gate.started[0].id, gate.started[0].params) == (command_id, params)
    assert await client.state(command_id) == "running"
    with pytest.raises(TimeoutError):
        await client.result(command_id, 0)
    gate.opened.set()
    assert await result == 1
    assert await client.state(command_id) == "succeeded"
    assert await outcome(client, "job") == 1


async def test_any_text_can_be_a_name_a_type_or_an_id(replica, serve):
    odd = "}{a}: %41 é\ud800"
    queue = echoing(replica(name=odd), odd)
    serve(queue)
    for command_id in (odd, "A", "%41", "\U0001f600" * 200):
        assert await queue.enqueue(odd, command_id, id=command_id) == command_id
        assert await queue.result(command_id, PATIENCE) == command_id


async def test_large_values_make_the_round_trip(replica, serve):
    queue = echoing(replica())
    serve(queue)
    values = [letter * (2**20 - 2) for letter in "abc"]
    assert await asyncio.gather(*[outcome(queue, "echo", value) for value in values]) == values


async def test_duplicates_unknown_ids_and_a_full_queue_are_refused(replica):
    queue = replica(max_pending=2)
    await queue.enqueue("job", id="a")
    with pytest.raises(Duplicate) as refused:
        await replica().enqueue("other", id="a")
    assert refused.value.job_id == "a"
    await queue.enqueue("job", id="b")
    with pytest.raises(QueueFull):
        await queue.enqueue("job", id="c")
    for method in (queue.state, queue.result, queue.cancel):
        with pytest.raises(KeyError, match="'c'"):
            await method("c")
    await queue.cancel("a")
    await queue.enqueue("job", id="c")


async def test_a_failure_names_its_type_and_is_not_run_again(replica, serve):
    queue, runs = replica(), []
    errors = {
        "LookupError": LookupError(),
        "CancelledError": asyncio.CancelledError(),
        "OSError": OSError("no"),
        "GeneratorExit": GeneratorExit(),
    }

    @queue.handler("job")
    async def job(command):
        runs.append(command.params)
        if command.params in errors:
            raise errors[command.params]
        return {1, 2}

    serve(queue)
    for name, error in errors.items():
        with pytest.raises(CommandFailed, match=name) as failed:
            await outcome(queue, "job", name)
        copy = pickle.loads(pickle.dumps(failed.value))
        assert (copy.error_type, copy.error_message) == (name, str(error))
    with pytest.raises(CommandFailed, match="result cannot be stored as JSON: JSON has no set"):
        await outcome(queue, "job", "set")
    assert runs == [*errors, "set"]


async def test_a_replica_takes_no_more_than_it_has_free_workers(replica, serve):
    busy, other = replica(), replica()
    slow, quick = Gate(busy), Gate(other)
    ids = [await busy.enqueue("job") for _ in range(6)]
    serve(busy, concurrency=2)
    await slow.has_started(2)
    quick.opened.set()
    serve(other, concurrency=1)
    for command_id in ids[2:]:
        await other.result(command_id, PATIENCE)
    assert [command.id for command in quick.started] == ids[2:]
    assert len(slow.started) == 2


async def test_cancelling_reaches_a_running_handler_and_keeps_a_queued_one_from_running(replica, serve):
    client, worker = replica(), echoing(replica())
    gate = Gate(worker)
    running, queued = await client.enqueue("job"), await client.enqueue("job")
    serve(worker, concurrency=1)
    await gate.has_started()
    waiting = asyncio.create_task(worker.result(queued, PATIENCE))
    assert await client.cancel(queued)
    assert await client.cancel(running)
    with pytest.raises(ExecutionCancelled):
        await waiting
    await client.result(done := await client.enqueue("echo"), PATIENCE)
    assert [command.id for command in gate.started] == [command.id for command in gate.cancelled] == [running]
    assert await client.state(running) == "cancelled"
    assert await client.cancel(running)
    assert not await client.cancel(done)


async def test_unknown_types_wait_for_a_replica_that_knows_them(replica, serve):
    events = []
    old, new = echoing(replica(on_event=events.append)), replica(max_attempts=1)
    serve(old, concurrency=1)
    ids = await asyncio.gather(*[old.enqueue("job") for _ in range(150)])
    assert await outcome(old, "echo", 1) == 1
    assert not {event.key for event in events} & set(ids)
    serve(echoing(new, "ready"))
    await outcome(new, "ready")
    Gate(new).opened.set()
    assert set(await asyncio.gather(*[old.result(each, PATIENCE) for each in ids])) == {1}


async def test_external_jobs_take_no_worker_between_checks_and_any_replica_checks(replica, serve):
    jobs = Jobs()
    first, second = echoing(jobs.register(replica())), jobs.register(replica(max_attempts=1))
    serve(first, concurrency=1)
    ids = [await first.enqueue("job") for _ in range(5)]
    await eventually(lambda: all(jobs.checked.count(each) >= 2 for each in ids))
    assert await outcome(first, "echo", 1) == 1
    await first.aclose()
    assert await second.state(ids[0]) == "running"
    assert await second.cancel(ids[0])
    jobs.checked.clear()
    jobs.results = dict(zip(ids, ["unheard", None, False, 0, "done"], strict=True))
    serve(second)
    assert [await second.result(each, PATIENCE) for each in ids[1:]] == [None, False, 0, "done"]
    assert jobs.started == ids
    assert sorted(jobs.checked) == sorted(ids[1:])


async def test_a_started_external_job_is_left_by_a_replica_that_has_its_type_as_a_handler(replica, serve):
    jobs, events = Jobs(), []
    old, new, last = jobs.register(replica()), replica(on_event=events.append), jobs.register(replica())
    gate = Gate(new)
    serve(old)
    command_id = await old.enqueue("job")
    await eventually(lambda: jobs.checked)
    await old.aclose()
    serve(new)
    await eventually(lambda: any(event.kind == "released" for event in events))
    await new.aclose()
    jobs.results[command_id] = "done"
    serve(last)
    assert await last.result(command_id, PATIENCE) == "done"
    assert not gate.started


async def test_a_graceful_shutdown_finishes_what_runs_and_leaves_the_rest(replica, serve):
    queue, gate, follow_ups = replica(), asyncio.Event(), []

    @queue.handler("job")
    async def job(command):
        for waits_for_itself in (queue.aclose, lambda: queue.result(command.id)):
            with pytest.raises(Deadlock):
                await waits_for_itself()
        follow_ups.append(None)
        await gate.wait()
        return await queue.enqueue("job", id="follow-up")

    running, queued = await queue.enqueue("job"), await queue.enqueue("job")
    serving = serve(queue, concurrency=1)
    await eventually(lambda: follow_ups)
    waiting = asyncio.create_task(queue.result(queued))
    closing = asyncio.create_task(queue.aclose())
    await asyncio.sleep(0)
    with pytest.raises(Closed):
        await queue.enqueue("job")
    gate.set()
    await closing
    await serving
    assert await queue.result(running) == "follow-up"
    assert await queue.state(queued) == await queue.state("follow-up") == "queued"
    with pytest.raises(Closed):
        await waiting


@pytest.mark.parametrize("how", ["aclose", "cancel"])
async def test_a_forced_shutdown_hands_commands_back_and_is_no_crash(replica, serve, how):
    leaving, heir = replica(), replica(max_attempts=1)
    stuck, finisher = Gate(leaving), Gate(heir)
    serving = serve(leaving)
    command_id = await leaving.enqueue("job")
    await stuck.has_started()
    if how == "aclose":
        with pytest.raises(TimeoutError, match="1 handler"):
            await leaving.aclose(timeout=0.01)
        await serving
    else:
        serving.cancel()
        await asyncio.wait([serving])
        assert serving.cancelled()
    assert stuck.cancelled
    assert await heir.state(command_id) == "queued"
    assert not (await heir._lock.status(command_id)).holders
    finisher.opened.set()
    serve(heir)
    assert await heir.result(command_id, PATIENCE) == 2
    assert finisher.started[0].fencing_token > stuck.started[0].fencing_token


async def test_a_handler_that_finishes_although_it_is_cancelled_keeps_its_result(replica, serve):
    queue, started = replica(), asyncio.Event()

    @queue.handler("job")
    async def job(command):
        started.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "saved"

    serve(queue)
    command_id = await queue.enqueue("job")
    await started.wait()
    with pytest.raises(TimeoutError):
        await queue.aclose(timeout=0)
    assert await queue.result(command_id) == "saved"


async def test_an_earlier_fencing_token_can_write_nothing(replica):
    queue = replica()
    command = Delivery("job", await queue.enqueue("job"))
    store = queue._states.get().context.store
    assert (await store.begin(command, 10, 3, 60)).attempt == 1
    assert (await store.begin(command, 20, 3, 60)).attempt == 2
    assert await store.begin(command, 15, 3, 60) is None
    await store.finish(command, 10, CommandRecord("succeeded", '"stale"'))
    await store.pause(command, 10, "stopped", 0, None)
    assert await queue.state(command.id) == "running"
    await store.finish(command, 20, CommandRecord("succeeded", '"fresh"'))
    assert await queue.result(command.id) == "fresh"


async def test_a_users_lock_never_meets_the_queues(replica, serve):
    queue = echoing(replica())
    serve(queue)
    for name in ("q", "commands:q", "$commands:q"):
        await KeyedLock(name=name, backend=queue._backend).acquire("a")
    assert await queue.result(await queue.enqueue("echo", 1, id="a"), PATIENCE) == 1
