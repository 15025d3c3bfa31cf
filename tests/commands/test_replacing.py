"""The place that a replacement takes, `max_delay`, and `due_in`."""

import asyncio
import itertools

import pytest

from keyedlock import Retry, blocking
from keyedlock.commands import RUNNING, CommandFailed, CommandQueue
from tests.commands.support import found
from tests.support.clock import now
from tests.support.loops import on_virtual_clock
from tests.support.waiting import PATIENCE, eventually


def recording(queue):
    ran = []
    for command_type in ("deploy", "smoke"):
        queue.handler(command_type)(lambda command: ran.append(command.id))
    return ran


@pytest.mark.parametrize("ahead", [[], ["ahead"]])
@pytest.mark.parametrize("others", [0, 1, 450])
async def test_a_replacement_has_the_place_of_the_first_that_it_replaces(replica, serve, ahead, others):
    queue = replica()
    ran = recording(queue)
    for command_id in ahead:
        await queue.enqueue("smoke", id=command_id, key="k")
    await queue.enqueue("deploy", id="v1", key="k", delay=600)
    await queue.enqueue("smoke", id="smoke", key="k")
    await asyncio.gather(*[queue.enqueue("deploy", key="k") for _ in range(others)])
    for command_id in ("v2", "v3"):
        await queue.enqueue("deploy", id=command_id, key="k", replace=True)
    assert [each.id for each in await found(queue, state="queued")] == [*ahead, "v3", "smoke"]
    serve(queue)
    await queue.result("smoke", PATIENCE)
    assert ran == [*ahead, "v3", "smoke"]


async def test_a_replacement_stays_ahead_of_other_keys_in_the_wait_for_a_worker(replica, serve):
    queue = replica()
    ran = recording(queue)
    await queue.enqueue("deploy", id="v1", key="k")
    await queue.enqueue("deploy", id="other", key="j")

    async def a_millisecond_has_passed():
        return (await queue.info("other")).age > 0.002

    await eventually(a_millisecond_has_passed)
    await queue.enqueue("deploy", id="v2", key="k", replace=True)
    serve(queue, concurrency=1)
    await queue.result("other", PATIENCE)
    assert ran == ["v2", "other"]


async def test_a_replacement_in_memory_keeps_its_turn_however_slowly_it_is_stored(serve, monkeypatch):
    queue, loop = CommandQueue(), asyncio.get_running_loop()
    ran = recording(queue)
    await queue.enqueue("deploy", id="v1", key="k")
    await queue.enqueue("deploy", id="other", key="j")
    readings = itertools.count(loop.time() + 1)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "time", lambda: next(readings))
        await queue.enqueue("deploy", id="v2", key="k", replace=True)
    serve(queue, concurrency=1)
    await queue.result("other", PATIENCE)
    assert ran == ["v2", "other"]


@on_virtual_clock
async def test_a_debounce_that_never_goes_quiet_runs_every_max_delay(serve):
    queue, ran = CommandQueue(), []
    queue.handler("index")(lambda command: ran.append((command.params, round(now(), 3))))
    serve(queue)
    for edit in range(10):
        last = await queue.enqueue("index", edit, key="k", delay=1, replace=True, max_delay=1.75)
        await asyncio.sleep(0.5)
    await queue.result(last)
    assert ran == [(3, 1.75), (7, 3.75), (9, 5.5)]


async def test_max_delay_counts_from_the_first_that_was_replaced(replica, serve):
    queue = replica()
    recording(queue)
    serve(queue)
    first = await queue.enqueue("deploy", key="k", delay=900, replace=True, max_delay=600)
    assert 600 - PATIENCE < (await queue.info(first)).due_in <= 600.002

    async def has_aged():
        return (await queue.info(first)).age > 0.05

    await eventually(has_aged)
    for _ in range(2):
        later = await queue.enqueue("deploy", key="k", delay=900, replace=True, max_delay=600)
    assert 600 - PATIENCE < (await queue.info(later)).due_in < 599.96
    await queue.result(await queue.enqueue("deploy", key="k", delay=900, replace=True, max_delay=0), PATIENCE)


async def test_max_delay_needs_replace_and_a_duration():
    queue = CommandQueue()
    with pytest.raises(ValueError, match="needs replace=True"):
        await queue.enqueue("job", key="k", delay=5, max_delay=1)
    with pytest.raises(ValueError, match="max_delay"):
        await queue.enqueue("job", key="k", replace=True, max_delay=-1)


def test_a_thread_can_give_max_delay():
    queue = blocking.CommandQueue()
    command_id = queue.enqueue("job", key="k", delay=900, replace=True, max_delay=600)
    assert 600 - PATIENCE < queue.info(command_id).due_in < 601


async def test_due_in_is_set_only_while_a_delay_or_a_retry_is_to_come(replica, serve):
    queue = replica()
    queue.handler("flaky", retry=Retry(2, delay=300))(lambda command: 1 / 0)
    queue.external("far", start=lambda command: 0, check=lambda command, handle: RUNNING, every=600)
    for command_id, delay in [("far", None), ("flaky", None), ("plain", None), ("late", 600), ("gone", 600)]:
        await queue.enqueue(command_id, id=command_id, delay=delay)
    await queue.cancel("gone")
    serve(queue, concurrency=1)

    async def has_failed_once():
        return (await queue.info("flaky")).error

    await eventually(has_failed_once)
    due_in = {each.id: each.due_in for each in await found(queue) if each.due_in is not None}
    assert due_in == pytest.approx({"flaky": 300, "late": 600}, abs=PATIENCE)


async def test_a_command_that_has_run_is_not_replaced_when_it_is_queued_again(replica, serve):
    worker, queue = replica(), replica()

    @worker.handler("deploy")
    async def deploy(command):
        raise OSError

    await queue.enqueue("deploy", id="v1", key="k")
    serve(worker)
    with pytest.raises(CommandFailed):
        await queue.result("v1", PATIENCE)
    await worker.aclose()
    await queue.retry("v1")
    await queue.enqueue("deploy", id="v2", key="k", replace=True)
    assert [each.id for each in await found(queue, state="queued")] == ["v1", "v2"]
