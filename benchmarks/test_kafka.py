"""KeyedConsumer on a real broker, against one task for each partition."""

import asyncio
import random
import time
import tracemalloc
import uuid

import pytest
from aiokafka import AIOKafkaConsumer

from keyedlock.kafka import KeyedConsumer
from tests.kafka.conftest import bootstrap, broker  # noqa: F401
from tests.kafka.support import Topic

PARTITIONS = 4


@pytest.fixture(scope="module")
def topics(bootstrap):  # noqa: F811
    """The name of a topic for each backlog, with values of 200 bytes on 1,000 keys."""

    async def fill(count):
        choose = random.Random(1)
        async with Topic(bootstrap) as topic:
            await topic.create(PARTITIONS)
            await topic.send((f"k{choose.randrange(1000)}" for _ in range(count)), value=lambda _: bytes(200))
            return topic

    return {count: asyncio.run(fill(count)) for count in (20_000, 200_000)}


def source(topic):
    """Return a consumer in a new group, with aiokafka's defaults."""
    return AIOKafkaConsumer(
        bootstrap_servers=topic.bootstrap,
        group_id=uuid.uuid4().hex,
        enable_auto_commit=False,
        auto_offset_reset="earliest",
    )


class Meter:
    """A handler that times its first `count` records, from the start of the first."""

    def __init__(self, count, seconds):
        self.done = asyncio.Event()
        self._count = self._left = count
        self._seconds = seconds
        self._began = None

    async def __call__(self, record):
        self._began = self._began or time.perf_counter()
        await asyncio.sleep(self._seconds)
        self._left -= 1
        if not self._left:
            self.rate = self._count / (time.perf_counter() - self._began)
            self.done.set()


async def keyed(topic, meter):
    consumer = KeyedConsumer(source(topic), [topic.name], meter, concurrency=256)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(consumer.run())
        await meter.done.wait()
        await consumer.aclose()
    return meter.rate


async def task_per_partition(topic, meter):
    consumer = source(topic)

    async def work(partition):
        while not meter.done.is_set():
            for record in (await consumer.getmany(partition, timeout_ms=100)).get(partition, []):
                if not meter.done.is_set():
                    await meter(record)

    consumer.subscribe([topic.name])
    async with consumer:
        await asyncio.gather(*map(work, consumer.assignment()))
    return meter.rate


def test_throughput(compare, topics):
    topic = topics[200_000]
    rates = compare.run(
        rounds=3,
        keyed=lambda: asyncio.run(keyed(topic, Meter(40_000, 0.01))),
        plain=lambda: asyncio.run(task_per_partition(topic, Meter(800, 0.01))),
    )
    work = "Kafka, 4 partitions, 10 ms handler, 1,000 keys, concurrency=256: against a task per partition"
    compare.ratio(work, rates["keyed"], rates["plain"], unit="records/s", at_least=25)


def test_memory_with_ten_times_the_backlog(compare, topics):
    def peak(count):
        tracemalloc.start()
        try:
            asyncio.run(keyed(topics[count], Meter(count, 0.01)))
            return tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()

    peaks = compare.run(rounds=1, short=lambda: peak(20_000), long=lambda: peak(200_000))
    work = "Kafka, peak memory: a backlog of 200,000 records against 20,000"
    compare.ratio(work, peaks["long"], peaks["short"], unit="MB", at_most=1.2)
