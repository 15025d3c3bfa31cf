"""Handle order events from Kafka in order for each order, hundreds of orders at once.

    python examples/kafka_orders.py localhost:9092

It makes two topics, fills one, consumes it and deletes both. One event is malformed, and ends up in
the other topic. Ctrl-C or SIGTERM stops it gracefully.
"""

import argparse
import asyncio
import json
import signal
import time
import uuid
from collections import defaultdict

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from keyedlock import Retry
from keyedlock.kafka import KeyedConsumer

ORDERS = 1000
STEPS = ["placed", "paid", "packed", "shipped"]


async def produce(producer, topic):
    await producer.send(topic, b"not JSON", key=b"order-7")
    for step in STEPS:
        for order in range(ORDERS):
            await producer.send(topic, json.dumps({"step": step}).encode(), key=b"order-%d" % order)
    await producer.flush()


async def consume(bootstrap, producer, topic, parked_topic):
    history, parked = defaultdict(list), []
    stop = asyncio.Event()
    left = ORDERS * len(STEPS)

    async def handle(record):
        nonlocal left
        event = json.loads(record.value)
        await asyncio.sleep(0.01)  # Stands for a database call.
        history[record.key].append(event["step"])
        left -= 1
        if not left:
            stop.set()

    async def park(record, error):
        headers = [("error", repr(error).encode())]
        await producer.send_and_wait(parked_topic, record.value, key=record.key, headers=headers)
        parked.append(record)

    source = AIOKafkaConsumer(
        bootstrap_servers=bootstrap, group_id=topic, enable_auto_commit=False, auto_offset_reset="earliest"
    )
    consumer = KeyedConsumer(source, [topic], handle, retry=Retry(5, on=ConnectionError), dead_letter=park)
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    began = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(consumer.run())
        await stop.wait()
        await consumer.aclose(timeout=30)

    in_order = sum(steps == STEPS for steps in history.values())
    print(f"{in_order} of {ORDERS} orders went through every step in order; {len(parked)} parked.")
    print(f"That took {time.monotonic() - began:.1f} s.")


async def main(bootstrap):
    topic = f"keyedlock-orders-{uuid.uuid4().hex[:8]}"
    parked_topic = f"{topic}-parked"
    admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap)
    try:
        await admin.start()
        await admin.create_topics([NewTopic(topic, 4, 1), NewTopic(parked_topic, 1, 1)])
        try:
            async with AIOKafkaProducer(bootstrap_servers=bootstrap, enable_idempotence=True) as producer:
                await produce(producer, topic)
                await consume(bootstrap, producer, topic, parked_topic)
        finally:
            await admin.delete_topics([topic, parked_topic])
    finally:
        await admin.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bootstrap", help="a broker's address, such as localhost:9092")
    asyncio.run(main(parser.parse_args().bootstrap))
