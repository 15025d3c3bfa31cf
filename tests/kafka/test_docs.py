"""The guide and the example, against the broker."""

import asyncio
import subprocess
import sys

import pytest

from keyedlock.kafka import KeyedConsumer
from tests.kafka.network import proxy_to
from tests.kafka.support import DeadLetters, Handler, on_aiokafka, on_confluent, source
from tests.support.docs import ROOT, python_blocks, run_block
from tests.support.waiting import eventually

PROGRAM, CONFLUENT_PARKING, BATCHES = python_blocks(ROOT / "docs/guides/kafka.md")
POOL_LOOP, LOCK_LOOP, PROBE = python_blocks(ROOT / "docs/internals/details/kafka.md")

on_both_loops = pytest.mark.parametrize("code", [POOL_LOOP, LOCK_LOOP], ids=["pool", "lock"])


def defined_by(code, name):
    exec(code, names := {})
    return names[name]


@on_aiokafka
async def test_the_first_program_rides_out_its_outage_and_parks_one_record_with_its_origin(topic, tmp_path):
    code = PROGRAM.replace('f"orders-{uuid.uuid4()}"', repr(topic.name))
    await asyncio.to_thread(run_block, code, {"KAFKA_BOOTSTRAP": topic.bootstrap}, tmp_path)
    reader = topic.consumer(group_id=None)
    reader.subscribe([f"{topic.name}-dead"])
    async with reader:
        parked = await reader.getone()
        assert [reader.highwater(each) for each in reader.assignment()] == [1]
    headers = {name.removeprefix("origin."): value.decode() for name, value in parked.headers}
    assert headers.pop("error").startswith("UnicodeDecodeError")
    assert (parked.key, headers) == (b"7", {"topic": topic.name, "partition": "0", "offset": "0"})


async def parked_in(topic):
    async with source("aiokafka", topic.bootstrap, None) as reader:
        reader.subscribe([f"{topic.name}-dead"])
        return await reader.getone()


@on_aiokafka
async def test_the_first_program_parks_its_record_once_the_broker_answers_again(topic, tmp_path):
    outage = """
from aiokafka.errors import UnknownTopicOrPartitionError
failures, send = [UnknownTopicOrPartitionError()], AIOKafkaProducer.send_and_wait

async def send_after_an_outage(*args, **options):
    if failures:
        raise failures.pop()
    return await send(*args, **options)

AIOKafkaProducer.send_and_wait = send_after_an_outage
asyncio.run(main())
"""
    code = PROGRAM.replace('f"orders-{uuid.uuid4()}"', repr(topic.name)).replace(
        "asyncio.run(main())", outage
    )
    await asyncio.to_thread(run_block, code, {"KAFKA_BOOTSTRAP": topic.bootstrap}, tmp_path)
    assert (await parked_in(topic)).key == b"7"


@on_confluent
async def test_a_message_is_parked_on_confluent_once_the_broker_answers_again(topic, start):
    await topic.fill("ab")

    async def handle(message):
        return 1 / message.offset()

    async with proxy_to(topic.bootstrap) as (proxy, address):
        proxy.refuse()
        park = defined_by(CONFLUENT_PARKING, "parking_in")(address, f"{topic.name}-dead")
        consumer = KeyedConsumer(
            topic.consumer(), [topic.name], handle, dead_letter=park, commit_interval=0.02
        )
        start(consumer.run())
        await topic.until_recorded(range(1, 2))
        proxy.heal()
        await topic.until_committed(2)
        await consumer.aclose()
    parked = await parked_in(topic)
    assert parked.key == b"a"
    assert dict(parked.headers)["origin.error"].startswith(b"ZeroDivisionError")


@on_aiokafka
@on_both_loops
async def test_a_loop_rides_out_an_outage_parks_a_poison_record_and_keeps_the_order(topic, code, start):
    await topic.fill(["a", "a", "a", None, "", "a"])
    handler, parked, outage = Handler(), DeadLetters(), [ConnectionError(), TimeoutError()]

    async def handle(record):
        if record.offset == 0 and outage:
            raise outage.pop()
        if record.offset == 1:
            raise ValueError
        await handler(record)

    async with topic.consumer() as consumer:
        consumer.subscribe([topic.name])
        loop = start(defined_by(code, "consume")(consumer, handle, parked))
        await topic.until_committed(6)
        assert not (await asyncio.wait([loop], timeout=1.2))[0]  # It outlives a fetch that brings nothing.
        loop.cancel()
        await asyncio.wait([loop])
    assert (handler.finished, parked) == ([3, 4, 0, 2, 5], [(1, ValueError)])


@on_aiokafka
@on_both_loops
async def test_a_loop_commits_nothing_of_a_batch_whose_poison_record_cannot_be_parked(topic, code):
    await topic.fill("ab")

    async def fail(*_):
        raise KeyError

    async with topic.consumer() as consumer:
        consumer.subscribe([topic.name])
        with pytest.raises((KeyError, ExceptionGroup)):
            await defined_by(code, "consume")(consumer, fail, fail)
    assert await topic.committed() == [None]


@on_confluent
async def test_the_readings_are_stored_in_batches(topic, start):
    await topic.fill([*(f"site-{number % 2}/sensor-{number % 10}" for number in range(5000)), None])
    readings = {}

    async def store(messages):
        readings.setdefault(messages[0].key(), []).extend(int(message.value()) for message in messages)

    start(defined_by(BATCHES, "readings_consumer")(topic.bootstrap, topic.name, store).run())
    await topic.until_committed(5001)
    assert readings[b"site-1/sensor-3"] == list(range(3, 5000, 10))


@on_aiokafka
async def test_the_probe_fails_once_the_consumer_has_ended(topic):
    await topic.fill("a")
    consumer, _ = topic.start(Handler())

    async def status():
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        answer = await reader.read()
        writer.close()
        return int(answer.split()[1])

    async with await defined_by(PROBE, "start_probe")(consumer, "127.0.0.1", 0) as server:
        await eventually(lambda: consumer.health().ok)
        _, only_connects = await asyncio.open_connection(*server.sockets[0].getsockname())
        only_connects.close()
        assert await status() == 200
        await consumer.aclose()
        assert await status() == 503


def test_the_example_runs(bootstrap):
    command = [sys.executable, ROOT / "examples/kafka_orders.py", bootstrap]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert "1000 of 1000 orders went through every step in order; 1 parked." in done.stdout
