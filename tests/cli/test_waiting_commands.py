"""What the command line says a queued command waits for."""

import re

import pytest

from keyedlock import Retry
from keyedlock.commands import CommandQueue
from tests.cli.helpers import on_a_cluster_too
from tests.support.waiting import PATIENCE, eventually


@on_a_cluster_too
async def test_a_queued_command_says_what_it_waits_for_and_when_it_is_due(cli, backend, start):
    queue = CommandQueue(name="q", backend=backend)
    queue.handler("flaky", retry=Retry(2, delay=300))(lambda command: 1 / 0)
    await queue.enqueue("job", id="late one", key="k", delay=600)
    await queue.enqueue("job", id="next", key="k")
    await queue.enqueue("job", id="ready")
    await queue.cancel(await queue.enqueue("job", id="gone", key="k", delay=600))
    await queue.enqueue("flaky", id="flaky")
    start(queue.serve())

    async def has_failed_once():
        return (await queue.info("flaky")).error

    await eventually(has_failed_once)
    commands = (await cli("commands", "ls", "q", "--json")).json["commands"]
    assert [(each["waits_for"], each["behind"], each["due_in"]) for each in commands] == [
        ("delay", None, pytest.approx(600, abs=PATIENCE)),
        ("key", "late one", None),
        ("worker", None, None),
        (None, None, None),
        ("retry", None, pytest.approx(300, abs=PATIENCE)),
    ]
    assert re.search(r"DUE IN +WAITS FOR.*command late one", (await cli("commands", "ls", "q")).out, re.S)
    assert re.search(
        r"due in +\d+m.*\nwaits for +delay", (await cli("commands", "show", "q", "late one")).out
    )
    await queue.aclose()
