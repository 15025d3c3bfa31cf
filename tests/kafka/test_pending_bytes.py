"""`max_pending_bytes`."""

import asyncio
import random

import pytest

from tests.kafka.support import Handler, first, on_every_protocol, paused_for
from tests.support.waiting import eventually


@pytest.mark.parametrize("part", ["key", "value", "headers"])
async def test_a_partition_pauses_when_its_records_fill_the_bytes(topic, part):
    await topic.create(1)
    large = {part: [("name", bytes(10_000))] if part == "headers" else bytes(10_000)}
    async with topic.producer(enable_idempotence=True) as producer:
        for _ in range(30):
            await producer.send(topic.name, **{"key": b"a", **large})
    go = asyncio.Event()
    consumer, _ = topic.start(lambda _: go.wait(), max_pending_bytes=95_000)
    await eventually(lambda: paused_for(consumer, "max_pending_bytes"))
    assert first(consumer).running + first(consumer).queued == 10
    go.set()
    await topic.until_committed(30)


@on_every_protocol
async def test_records_of_any_size_run_once_and_in_order_and_only_each_last_one_goes_over(topic):
    sizes = [0] * 300 + random.Random(1).choices([10, 5000, 60_000], [30, 10, 1], k=300)
    await topic.create(3)
    for partition in range(3):
        await topic.send("a" * len(sizes), partition, lambda number: bytes(sizes[number]))
    seen, totals = [[], [], []], []

    async def handle(record):
        seen[record.partition].append(record.offset)
        partitions = consumer._member._assignment.values()
        totals.append(sum(job.size for each in partitions for job in list(each.jobs)[:-1]))
        await asyncio.sleep(0)

    consumer, _ = topic.start(handle, max_pending_bytes=50_000)
    await topic.until_committed(*[len(sizes)] * 3)
    assert seen == [list(range(len(sizes)))] * 3
    assert max(totals) < 50_000


async def test_a_stuck_partition_leaves_bytes_for_the_others(topic):
    await topic.create(2)
    await topic.send(["stuck"] * 100, 0, lambda _: bytes(10_000))
    consumer, _ = topic.start(Handler(held=["stuck"]), max_pending_bytes=200_000)
    await eventually(lambda: paused_for(consumer, "max_pending_bytes"))
    await topic.send("a" * 100, 1, lambda _: bytes(10_000))
    await topic.until_committed(0, 100)


@pytest.mark.parametrize("client", ["cooperative", "new-protocol"])
@pytest.mark.parametrize(
    "bound", [{"max_pending": 20}, {"max_pending_bytes": 200}], ids=lambda each: min(each)
)
async def test_a_partition_that_is_added_beside_a_full_one_gets_its_reserve(topic, bound):
    await topic.create(2)
    other, _ = topic.start(Handler())
    await eventually(lambda: len(other.stats()) == 2)
    consumer, _ = topic.start(Handler(held=["stuck"]), **bound)
    await eventually(lambda: len(consumer.stats()) == 1)
    full = first(consumer).partition
    await topic.send(["stuck"] * 100, full)
    await eventually(lambda: first(consumer).paused)
    await other.aclose()
    await topic.send("a" * 50, 1 - full)
    await topic.until_committed(*[0 if partition == full else 50 for partition in range(2)])


async def test_a_stuck_record_that_is_larger_than_the_bound_does_not_hold_up_other_partitions(topic):
    await topic.create(2)
    await topic.send(["stuck"], 0, lambda _: bytes(10_000))
    consumer, _ = topic.start(Handler(held=["stuck"]), max_pending_bytes=1000)
    await eventually(lambda: paused_for(consumer, "max_pending_bytes"))
    await topic.send("ab", 1)
    await topic.until_committed(0, 2)
