"""Replicas in real processes, which are killed, stopped and shut down."""

import subprocess
import sys

import pytest

from keyedlock.commands import CommandFailed
from tests.commands.replicas import LEASE, stuck_replica
from tests.commands.support import Gate, kinds
from tests.support.docs import ROOT
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture
def stuck(spawn, redis_url, prefix):
    def stuck(concurrency=1, **options):
        child = spawn(stuck_replica, redis_url, prefix, **options)
        child.send(concurrency)
        return child

    return stuck


async def test_a_long_handler_keeps_its_command_and_the_other_replica_is_refused(stuck, on_redis, serve):
    events = []
    queue = on_redis(lease=LEASE, on_event=events.append)
    gate = Gate(queue)
    await queue.enqueue("job")
    await stuck().receive()
    serve(queue)
    await eventually(lambda: kinds(events).count("rejected") >= 3)
    assert not gate.started


async def test_after_a_crash_handlers_run_again_and_only_external_jobs_are_checked(stuck, on_redis, serve):
    events, plain = [], ["wrapped", "inherited", "decorated"]
    queue = on_redis(lease=LEASE, on_event=events.append)
    for name in [*plain, "external"]:
        await queue.enqueue(name, name, id=name)
    child = stuck(concurrency=4)
    assert {(await child.receive())[0] for _ in range(4)} == {*plain, "external"}
    child.kill()
    for name in plain:
        Gate(queue, name).opened.set()

    async def check(command, handle):
        return [handle, command.attempt]

    queue.external("external", start=pytest.fail, check=check)
    serve(queue)
    assert [await queue.result(name, PATIENCE) for name in plain] == [2, 2, 2]
    assert await queue.result("external", PATIENCE) == ["handle", 1]
    assert kinds(events).count("retry") == 4


async def test_a_command_that_keeps_crashing_fails_at_max_attempts(stuck, on_redis, serve):
    queue = on_redis(lease=LEASE, max_attempts=2)
    gate = Gate(queue)
    command_id = await queue.enqueue("job")
    for attempt in (1, 2):
        child = stuck()
        assert await child.receive() == [None, attempt]
        child.kill()
    serve(queue)
    with pytest.raises(CommandFailed, match="TooManyCrashes"):
        await queue.result(command_id, PATIENCE)
    assert not gate.started


async def test_a_stalled_replica_learns_of_its_loss_and_leaves_its_heir_alone(stuck, on_redis, serve):
    queue = on_redis(lease=LEASE)
    gate = Gate(queue)
    command_id = await queue.enqueue("job")
    child = stuck()
    await child.receive()
    child.suspend()
    serve(queue)
    await gate.has_started()
    child.resume()
    with pytest.raises(CommandFailed, match="LookupError"):  # Its one worker is free again.
        await queue.result(await queue.enqueue("fail"), PATIENCE)
    assert "lost" in child.stderr
    gate.opened.set()
    assert await queue.result(command_id, PATIENCE) == 2


async def test_a_forced_shutdown_leaves_no_lock_and_needs_no_lease_to_run_out(stuck, on_redis, serve):
    queue = on_redis(max_attempts=1)
    gate = Gate(queue)
    command_id = await queue.enqueue("job")
    child = stuck(lease=600)
    await child.receive()
    serve(queue)
    child.send("close")
    assert await child.receive() == "closed"
    await gate.has_started()
    assert gate.started[0].attempt == 2
    gate.opened.set()
    await queue.result(command_id, PATIENCE)
    await queue.aclose()
    assert not (await queue._lock.status(command_id)).holders
    assert child.alive


def test_the_example_gets_every_result(own_redis, tmp_path):
    run = subprocess.run(
        [sys.executable, "-W", "error", ROOT / "examples" / "commands.py", own_redis.url],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert run.returncode == 0, run.stderr
    assert "8 of 8 results arrived" in run.stdout
    assert "attempt 2" in run.stdout
