"""Only the bad record is parked, and a mistake in the wiring parks nothing."""

import asyncio
import json

import pytest

from tests.kafka.support import Handler, on_aiokafka
from tests.support.waiting import eventually


def tombstone_at(offset):
    return lambda number: None if number == offset else b'{"n": %d}' % number


@on_aiokafka
@pytest.mark.parametrize("batch", [None, 10])
async def test_a_record_that_a_deserializer_refuses_is_parked_as_bytes_in_its_turn(topic, batch):
    await topic.create(1)
    await topic.send("aaa", value=tombstone_at(1))
    seen = []

    async def handle(records):
        await asyncio.sleep(0)
        seen.extend((each.key, each.value) for each in (records if batch else [records]))

    async def park(record, error):
        seen.append((record.key, record.value, type(error)))

    inner = topic.consumer(key_deserializer=bytes.decode, value_deserializer=json.loads)
    topic.start(handle, inner, batch=batch, dead_letter=park)
    await topic.until_committed(3)
    assert seen == [("a", {"n": 0}), (b"a", None, TypeError), ("a", {"n": 2})]


@on_aiokafka
async def test_without_a_dead_letter_the_records_before_an_unreadable_one_are_handled_and_it_is_named(topic):
    await topic.create(1)
    await topic.send([*"a" * 50, "b", "b", "c"], value=tombstone_at(50))
    handler = Handler(held="a")
    _, run = topic.start(handler, topic.consumer(value_deserializer=json.loads), concurrency=2)
    await eventually(lambda: handler.finished == [52] or run.done())
    handler.release("a")
    with pytest.raises(TypeError, match="offset 50 is not committed"):
        await run
    assert (await topic.committed(), handler.finished) == ([50], [52, *range(50)])
