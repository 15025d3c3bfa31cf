"""Fleets on the other protocols, a million records, and a deploy during a backlog."""

import asyncio
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from confluent_kafka import Producer

from keyedlock.kafka import KeyedConsumer
from tests.kafka.fleet import come_and_go
from tests.kafka.support import Handler, Topic, on_aiokafka, on_every_protocol, plain, source
from tests.support import children
from tests.support.waiting import eventually


@on_aiokafka
@pytest.mark.parametrize("kills", [False, True], ids=["graceful", "with kills"])
@pytest.mark.parametrize(
    "clients", [["cooperative"], ["new-protocol"], ["aiokafka", "confluent"]], ids="+".join
)
async def test_a_fleet(topic, tmp_path, clients, kills):
    print("repeats:", await come_and_go(topic, tmp_path, clients, kills=kills))


def send_quickly(topic, count):
    producer = Producer({"bootstrap.servers": topic.bootstrap, "queue.buffering.max.messages": count})
    for number in range(count):
        producer.produce(topic.name, bytes(200), b"%d" % (number % 1000))
    assert producer.flush(120) == 0


async def pass_a_hung_record(client, bootstrap, name, count):
    left = count

    async def handle(record):
        nonlocal left
        await asyncio.sleep(1000 if plain(record).key == b"hung" else 0)
        left -= 1
        if not left:
            # Not `getrusage`, whose peak starts from the parent's.
            children.send(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]))

    await KeyedConsumer(source(client, bootstrap, name, group_instance_id="only"), [name], handle).run()


async def test_a_million_records_pass_a_hung_one_in_the_memory_of_200_000(bootstrap, client):
    peaks = []
    for count in 200_000, 1_000_000:  # Fewer would not always fill the client's buffers.
        async with Topic(bootstrap, client) as topic:
            await topic.fill(["hung"])
            await asyncio.to_thread(send_quickly, topic, count)
            with children.Child(pass_a_hung_record, client, bootstrap, topic.name, count) as child:
                peaks.append(await child.receive(timeout=400))
                await topic.until_recorded(range(1, count + 1))
            handler = Handler()
            topic.start(handler, topic.consumer(group_instance_id="only"))
            await topic.until_committed(count + 1)
            assert handler.started == [0]
    print("peak KB:", peaks)
    assert peaks[1] <= 1.2 * peaks[0]


@on_every_protocol
async def test_nothing_runs_twice_when_a_member_joins_during_a_backlog_of_slow_records(topic):
    choose, calls = random.Random(1), Counter()
    await topic.create(4)
    await topic.send(f"k{choose.randrange(1000)}" for _ in range(30_000))

    async def handle(record):
        calls[record.partition, record.offset] += 1
        await asyncio.sleep(1)

    old, _ = topic.start(handle, commit_interval=1)
    await eventually(lambda: len(calls) >= 1000)
    new, _ = topic.start(handle, commit_interval=1)
    await eventually(lambda: len(calls) >= 4096 and all(len(each.stats()) == 2 for each in (old, new)))
    await asyncio.gather(old.aclose(), new.aclose())
    assert set(calls.values()) == {1}
