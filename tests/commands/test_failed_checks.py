"""An external job outlives a `check` that raises."""

import pytest

from keyedlock.commands import RUNNING, CommandFailed, CommandQueue
from tests.support.clock import now
from tests.support.loops import on_virtual_clock
from tests.support.waiting import PATIENCE


async def test_a_job_keeps_its_key_through_failed_checks_that_are_not_in_a_row(replica, serve):
    queue, started, seen = replica(), [], []
    answers = iter([*[ConnectionError] * 4, RUNNING, *[ConnectionError] * 4, "first", "second"])

    async def check(command, handle):
        info = await queue.info(command.id)
        seen.append((len(started), info.state, info.attempt, info.error))
        if (answer := next(answers)) is ConnectionError:
            raise ConnectionError("down")
        return answer

    queue.external("job", start=started.append, check=check, every=0.001)
    ids = [await queue.enqueue("job", key="k") for _ in range(2)]
    serve(queue)
    assert [await queue.result(each, PATIENCE) for each in ids] == ["first", "second"]
    errors = [None, *["ConnectionError: down"] * 4] * 2
    assert seen[:-1] == [(1, "running", 1, error) for error in errors]


async def test_five_failed_checks_in_a_row_fail_the_command(replica, serve):
    events = []
    queue = replica(on_event=events.append)
    queue.external("job", start=lambda command: 0, check=lambda command, handle: 1 / handle, every=0.001)
    serve(queue)
    with pytest.raises(CommandFailed, match="ZeroDivisionError"):
        await queue.result(await queue.enqueue("job"), PATIENCE)
    assert [type(each.error) for each in events if each.kind == "retry"] == [ZeroDivisionError] * 4


@on_virtual_clock
@pytest.mark.parametrize(("every", "times"), [(5, [5, 15, 35, 75, 135]), (100, [100, 200, 300, 400, 500])])
async def test_failed_checks_back_off_and_the_job_is_running_meanwhile(serve, every, times):
    queue, checked = CommandQueue(), []

    def check(command, handle):
        checked.append(now())
        raise ConnectionError

    queue.external("job", start=lambda command: 0, check=check, every=every)
    serve(queue)
    command_id = await queue.enqueue("job")
    with pytest.raises(TimeoutError):
        await queue.result(command_id, every + 1)
    assert await queue.state(command_id) == "running"
    with pytest.raises(CommandFailed):
        await queue.result(command_id)
    assert checked == pytest.approx(times)
