"""An external job may be running though its `start` raised."""

import pytest

from keyedlock.commands import RUNNING, CommandFailed
from tests.support.waiting import PATIENCE


async def test_a_job_whose_start_lost_its_reply_keeps_its_key(replica, serve):
    queue, running, seen = replica(), set(), []

    def start(command):
        running.add(command.id)
        seen.append((command.id, command.attempt, len(running)))
        if command.id == "first" and command.attempt < 5:
            raise ConnectionError("the reply was lost")

    # Failed checks are counted apart from failed starts.
    answers = iter([ConnectionError, RUNNING, "done", "done"])

    def check(command, handle):
        if (answer := next(answers)) is ConnectionError:
            raise ConnectionError
        if answer is not RUNNING:
            running.remove(command.id)
        return answer

    queue.external("job", start=start, check=check, every=0.001)
    for command_id in "first", "second":
        await queue.enqueue("job", id=command_id, key="k")
    serve(queue)
    assert await queue.result("second", PATIENCE) == "done"
    assert seen == [*(("first", attempt, 1) for attempt in range(1, 6)), ("second", 1, 1)]
    assert await queue.result("first") == "done"


@pytest.mark.parametrize(
    ("start", "error", "attempts"),
    [(lambda _: 1 / 0, "ZeroDivisionError", 5), (lambda _: object(), "TypeError", 1)],
)
async def test_five_errors_fail_the_command_and_so_does_one_bad_handle(
    replica, serve, start, error, attempts
):
    queue = replica()
    queue.external("job", start=start, check=pytest.fail, every=0.001)
    serve(queue)
    command_id = await queue.enqueue("job")
    with pytest.raises(CommandFailed, match=error):
        await queue.result(command_id, PATIENCE)
    assert (await queue.info(command_id)).attempt == attempts
