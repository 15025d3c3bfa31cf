"""One command queue, with clients and replicas of both versions."""

import time

from tests.release import programs
from tests.release.conftest import only_on_redis
from tests.release.programs import Commands
from tests.release.test_together import SHORT_LEASE
from tests.support.children import run_together
from tests.support.waiting import eventually

pytestmark = only_on_redis


async def test_each_command_runs_once_and_its_outcome_is_read(sides):
    replicas = [side.start(programs.serve) for side in sides[::-1]]
    echoes = [[f"echo-{number}", "echo", {"é": [number, None]}] for number in range(40)]
    await sides[0].run(programs.enqueue, *echoes, ["bad", "divide", 0])
    ids, _, params = zip(*echoes, strict=True)
    assert await sides[1].run(programs.outcomes, *ids, "bad") == [*params, "ZeroDivisionError"]
    here, there = await run_together(*replicas)
    assert sorted(here + there) == sorted(ids)


async def test_a_running_command_is_cancelled(sides):
    replica = sides[0].start(programs.serve)
    await sides[1].run(programs.enqueue, ["slow", "hang-once", None])
    assert [await replica.receive(), await replica.receive()] == ["ready", "hanging"]
    assert await sides[1].run(programs.cancel, "slow")
    assert await replica.receive() == "stopped"


async def test_a_dead_replicas_commands_are_taken_over(sides):
    replica = sides[0].start(programs.serve, lease=SHORT_LEASE)
    await sides[0].run(programs.enqueue, ["slow", "hang-once", None], ["far", "external", None])
    await programs.until_heard(replica, "hanging", "checking")
    replica.kill()
    sides[1].start(programs.serve, lease=SHORT_LEASE)
    assert await sides[0].run(programs.outcomes, "slow", "far") == [2, "finished by the other version"]


async def test_a_keys_line_passes_between_the_versions_in_order(sides):
    both = [side.puppet(Commands) for side in sides]
    ids = [f"step-{number}" for number in range(8)]
    for number, command_id in enumerate(ids):
        await both[number // 2 % 2].enqueue(f"type-{number % 2}", id=command_id, key="k")
    assert await both[1].found(key="k") == ids
    # Each knows one type, so every command is offered by the version that cannot run it.
    for number, replica in enumerate(both):
        await replica.serve(f"type-{number}")
    await both[0].result(ids[-1])
    runs = sorted([run for each in both for run in await each.runs()], key=lambda run: run[1])
    assert [command_id for command_id, _ in runs] == ids


async def test_the_others_keyed_commands_are_cancelled_replaced_and_retried(sides):
    first, second = (side.puppet(Commands) for side in sides)
    await first.enqueue("unknown", id="head", key="k")
    await first.enqueue("job", id="old", key="k")
    await second.enqueue("job", id="new", key="k", replace=True)
    assert [(each["name"], each["backlog"]) for each in (await sides[1].inspect("ls"))["commands"]] == [
        ("work", 2)
    ]
    await first.serve("job")
    assert await second.cancel("head")
    await second.result("new")
    assert await first.found(state="cancelled") == ["head", "old"]
    assert await first.retry("head")
    await second.serve("unknown")
    await first.result("head")
    assert [command_id for command_id, _ in await first.runs()] == ["new"]


async def test_the_others_retry_and_delay_are_waited_out(sides):
    first, second = (side.puppet(Commands, lease=2 * SHORT_LEASE) for side in sides)
    await first.enqueue("job", 1, id="retried", key="k")
    await first.serve("job")
    await eventually(lambda: first.error("retried"))
    [[_, failed_at], *_] = await first.runs()
    due = {"retried": failed_at + 1, "delayed": time.time() + 1}
    await first.enqueue("job", id="delayed", delay=1)
    await first.aclose()
    await second.serve("job")
    assert [await second.result(each) for each in due] == [2, 1]
    runs = (await first.runs())[1:] + await second.runs()
    assert sorted(command_id for command_id, _ in runs) == sorted(due)
    assert all(moment >= due[command_id] for command_id, moment in runs)


async def test_the_release_runs_our_replacement_in_the_place_that_it_took(versions):
    release, ours = (versions[name].puppet(Commands) for name in ("release", "ours"))
    await release.enqueue("deploy", id="v1", key="k", delay=600)
    await release.enqueue("smoke", id="smoke", key="k")
    await ours.enqueue("deploy", id="v2", key="k", delay=600, replace=True, max_delay=0.1)
    assert await release.found(state="queued") == ["v2", "smoke"]
    assert await release.found(state="cancelled") == ["v1"]
    await ours.serve("smoke")
    await release.serve("deploy")
    await release.result("smoke")
    [[_, deployed_at]], [[_, tested_at]] = await release.runs(), await ours.runs()
    assert deployed_at < tested_at
    assert await release.found(state="succeeded") == ["v2", "smoke"]


async def test_a_failure_is_read_and_retried_between_our_list_of_retries_and_the_release(versions):
    release, ours = (versions[name].puppet(Commands) for name in ("release", "ours"))
    await release.found()  # Each must have started, as the retry is due in a second.
    await ours.enqueue("job", 1, id="ours-first")
    await ours.serve("job", True)
    await eventually(lambda: release.error("ours-first"))
    assert (await release.error("ours-first")).startswith("OSError")
    await ours.aclose()
    await release.serve("job")
    assert await release.result("ours-first") == 2

    ours = versions["ours"].puppet(Commands)
    await ours.found()
    await release.enqueue("job", 2, id="release-first")
    await eventually(lambda: ours.error("release-first"))
    await release.aclose()
    await ours.serve("job", True)
    assert await ours.result("release-first") == 3  # Our counts began at zero.
