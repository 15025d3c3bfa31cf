"""A member whose loop stands still for long enough that the group may drop it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keyedlock import Semaphore
from keyedlock.kafka import KeyedConsumer
from keyedlock.kafka._member import Member
from tests.kafka.support import Handler, on_aiokafka, on_every_protocol, taking_plain
from tests.support.waiting import eventually


def impatient(topic, ms):
    limits = {"session_timeout_ms": ms}
    if topic.client != "aiokafka":
        limits["max_poll_interval_ms"] = ms
    return topic.consumer(**limits)


async def take_over_and_leave(topic, records):
    handler = Handler()
    consumer = KeyedConsumer(topic.consumer(), [topic.name], taking_plain(handler))
    run = asyncio.create_task(consumer.run())
    await eventually(lambda: len(handler.finished) == records)
    await consumer.aclose()
    await run


async def check_that_a_dropped_member_starts_nothing(topic, **options):
    await topic.fill("aabab")
    started = []

    async def handle(record):
        started.append(record.offset)
        if len(started) == 1:
            await topic.until_committed(0)
            with ThreadPoolExecutor() as thread:
                thread.submit(asyncio.run, take_over_and_leave(topic, 5)).result()

    topic.start(handle, impatient(topic, 2500), concurrency=1, **options)
    await topic.until_committed(5)
    await topic.send("a")
    await topic.until_committed(6)
    assert started == [0, 5]


@on_every_protocol
async def test_a_member_that_was_dropped_starts_no_record_and_does_not_undo_its_successors_commit(topic):
    await check_that_a_dropped_member_starts_nothing(topic)


@on_aiokafka
async def test_a_member_that_was_dropped_starts_no_record_that_waited_for_the_limiter(topic):
    await check_that_a_dropped_member_starts_nothing(topic, limiter=Semaphore(1))


@on_every_protocol
@pytest.mark.parametrize("stalls", [[2.6], [0.9] * 3], ids=["one", "several in a row"])
async def test_a_member_that_kept_its_place_asks_the_group_and_goes_on(topic, stalls, monkeypatch):
    await topic.fill("aab")
    steps, send_commit = [], Member._send_commit

    async def noting_commit(member, commits):
        await send_commit(member, commits)
        steps.append("commit")
        return True

    async def handle(record):
        steps.append(record.offset)
        if record.offset == 0:
            await eventually(lambda: consumer.stats()[topic.name, 0].committed == 0)
            for seconds in stalls:
                time.sleep(seconds)
                await asyncio.sleep(0)
            steps.append("woke")

    monkeypatch.setattr(Member, "_send_commit", noting_commit)
    consumer, _ = topic.start(handle, impatient(topic, 6000), concurrency=1, commit_interval=1000)
    await eventually(lambda: 2 in steps)
    assert steps[steps.index("woke") :][:2] == ["woke", "commit"]
