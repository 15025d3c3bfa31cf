"""The released consumer in one group with ours."""

import asyncio
import contextlib

import pytest

from tests.kafka import released
from tests.kafka.support import QUICK, Handler
from tests.support import children
from tests.support.release import unpack_release
from tests.support.waiting import eventually

KEYS = ["hung", "a", "b", "hung", "c"]


@pytest.fixture
def start_released(topic, tmp_path):
    release_folder = unpack_release(tmp_path)

    def start():
        settings = {"bootstrap_servers": topic.bootstrap, "group_id": topic.name, **QUICK}
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(release_folder)  # A child is given our path.
            return stack.enter_context(
                children.Child(released.consume, str(release_folder), topic.name, settings)
            )

    with contextlib.ExitStack() as stack:
        yield start


async def leave(child):
    child.send("leave")
    return [tuple(each) for each in await child.result()]


async def test_the_release_takes_over_from_us_and_loses_nothing(topic, start_released):
    await topic.fill(["first", *KEYS])
    _, run = topic.start(Handler(held=["hung"]))
    await topic.until_recorded(range(2, 4), range(5, 6))
    run.cancel()
    await asyncio.wait([run])

    child = start_released()
    await topic.until_committed(6)
    assert sorted(await leave(child)) == [(0, 1), (0, 4)]

    await topic.send("xy")
    successor = Handler()
    topic.start(successor)
    await topic.until_committed(8)
    assert successor.finished == [6, 7]


async def test_the_release_joins_and_leaves_beside_us_and_nothing_is_lost(topic, start_released):
    await topic.fill(KEYS, KEYS)
    handler, finished = Handler(held=["hung"]), []

    async def handle(record):
        await handler(record)
        finished.append((record.partition, record.offset))

    ours, _ = topic.start(handle, revoke_timeout=0)
    await eventually(lambda: len(finished) == 6)
    child = start_released()
    await eventually(lambda: len(ours.stats()) == 1)
    ((_, kept),) = ours.stats()
    await topic.until_committed(*[0 if partition == kept else 5 for partition in range(2)])
    assert sorted(await leave(child)) == [(1 - kept, 0), (1 - kept, 3)]

    await eventually(lambda: len(ours.stats()) == 2)
    handler.release("hung")
    await topic.until_committed(5, 5)
    assert finished[6:] == [(kept, 0), (kept, 3)]
