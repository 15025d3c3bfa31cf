"""Memory under a backlog of large records, the clients' own buffers included."""

import asyncio
import os
import re
import uuid
from pathlib import Path

import pytest
from aiokafka import AIOKafkaConsumer
from confluent_kafka import Producer

from keyedlock.kafka import KeyedConsumer
from tests.kafka.support import Topic
from tests.support import children

RECORDS = 10_000
VALUE_BYTES = 100_000


def send(topic):
    producer, value = Producer({"bootstrap.servers": topic.bootstrap}), os.urandom(VALUE_BYTES)
    for number in range(RECORDS):
        producer.produce(topic.name, value, b"%d" % (number % 1000))
        if number % 500 == 0:
            producer.flush(60)
    assert producer.flush(60) == 0


@pytest.fixture(scope="module", params=[1, 12, 48], ids="{} partitions".format)
def backlog(bootstrap, request):
    async def fill():
        async with Topic(bootstrap) as topic:
            await topic.create(request.param)
            await asyncio.to_thread(send, topic)
            return topic.name

    return asyncio.run(fill())


async def peak_megabytes(client, bootstrap, name):
    """With every setting at its default, stall until all buffers are full, and then handle the backlog."""
    left, flowing, done = RECORDS, asyncio.Event(), asyncio.Event()

    async def handle(record):
        nonlocal left
        await flowing.wait()
        await asyncio.sleep(0.1)
        left -= 1
        if not left:
            done.set()

    group = uuid.uuid4().hex
    inner = {"bootstrap.servers": bootstrap, "group.id": group, "auto.offset.reset": "earliest"}
    if client == "aiokafka":
        inner = AIOKafkaConsumer(
            bootstrap_servers=bootstrap,
            group_id=group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
        )
    consumer = KeyedConsumer(inner, [name], handle)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(consumer.run())
        await asyncio.sleep(6)
        flowing.set()
        await done.wait()
        await consumer.aclose()
    # Not `getrusage`, whose peak starts from the parent's.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


async def test_a_backlog_of_a_gigabyte_takes_under_200_megabytes(bootstrap, backlog, client):
    with children.Child(peak_megabytes, client, bootstrap, backlog) as child:
        peak = await child.result(timeout=300)
    print(f"peak: {peak:.0f} MB")
    assert peak < 200
