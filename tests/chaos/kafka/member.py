"""One member process. Its database is the group's history, a file that no fault of the network reaches."""

import asyncio
import json
import logging
import os
import signal
from collections import Counter
from pathlib import Path
from random import Random

import aiokafka
import confluent_kafka

from keyedlock import Retry
from keyedlock.kafka import KeyedConsumer
from tests.chaos.history import Recorder
from tests.chaos.kafka.plants import PLANTS
from tests.kafka.support import plain, source

SESSION_SECONDS = 5
# Files in the run's folder. While the first exists the downstream is away, and with the second work is quick.
OUTAGE, HURRY = "outage", "hurry"

_RETRIES = [Retry(None, on=ConnectionError, delay=0.3), Retry(3, delay=0.05)]


class _Handler:
    """A record's value is "good", "flaky" (it fails twice in each process), "bad", or not JSON at all."""

    def __init__(self, name, seed, folder, recorder):
        self._name, self._folder, self._recorder = name, folder, recorder
        self._pace = Random(f"{seed} {name}")
        self._flakes = Counter()

    async def handle(self, given):
        records = plain(given if isinstance(given, list) else [given])
        self._note("start", records)
        if not (self._folder / HURRY).exists():
            # A few are slow, so that there are finished records past the commit, and running ones at a fault.
            is_slow = self._pace.random() < 0.01
            await asyncio.sleep(2 if is_slow else self._pace.uniform(0.05, 0.25) * len(records))
        if (self._folder / OUTAGE).exists():
            raise ConnectionError("the downstream is away")
        for record in records:
            self._validate(record)
        self._note("done", records)

    async def park(self, record, error):
        await asyncio.sleep(0.02)
        self._note("parked", [plain(record)], error=repr(error))

    def _validate(self, record):
        kind = json.loads(record.value) if isinstance(record.value, bytes) else record.value
        if kind == "flaky":
            self._flakes[record.partition, record.offset] += 1
        if kind == "bad" or 0 < self._flakes[record.partition, record.offset] <= 2:
            raise ValueError(kind)

    def _note(self, kind, records, **details):
        offsets = [record.offset for record in records]
        self._recorder.note(kind, self._name, partition=records[0].partition, offsets=offsets, **details)


def _watched_aiokafka(note):
    """Return a kind of consumer that calls `note` with each assignment, before the library hears of it."""

    class Listener(aiokafka.ConsumerRebalanceListener):
        def __init__(self, inner):
            self._inner = inner

        async def on_partitions_revoked(self, revoked):
            await self._inner.on_partitions_revoked(revoked)

        async def on_partitions_assigned(self, assigned):
            note(assigned)
            await self._inner.on_partitions_assigned(assigned)

    class Watched(aiokafka.AIOKafkaConsumer):
        def subscribe(self, topics, listener):
            super().subscribe(topics, listener=Listener(listener))

    return Watched


def _watch_confluent(note):
    """Do the same for the consumer that the library will make."""

    class Watched(confluent_kafka.Consumer):
        def subscribe(self, topics, on_assign, *others):
            def noting(consumer, assigned):
                note(assigned)
                on_assign(consumer, assigned)

            super().subscribe(topics, noting, *others)

    confluent_kafka.Consumer = Watched


def _source(client, address, group, note):
    options = {"session_timeout_ms": SESSION_SECONDS * 1000, "heartbeat_interval_ms": 500}
    # A dozen members that poll as fast as the tests' do would starve a broker that is starting.
    options |= {"retry_backoff_ms": 200, "fetch_max_wait_ms": 200}
    if client == "aiokafka":
        return source(
            client, address, group, _watched_aiokafka(note), value_deserializer=json.loads, **options
        )
    _watch_confluent(note)
    if client == "new-protocol":  # The only way to tell the library of so short a session.
        options["max_poll_interval_ms"] = SESSION_SECONDS * 1000
    return source(client, address, group, reconnect_backoff_max_ms=1000, **options)


async def member(name, client, address, topic, group, options, seed, folder, plant):
    """Consume until SIGTERM. SIGUSR1 stops the process, as SIGSTOP does."""
    folder, loop = Path(folder), asyncio.get_running_loop()
    logging.basicConfig(filename=folder / f"{name}.log", format="%(asctime)s %(name)s %(message)s")
    if plant:
        PLANTS[plant]()
    recorder = Recorder(folder / f"{client}.history")
    handler = _Handler(name, seed, folder, recorder)

    def note(assigned):
        recorder.note("assigned", name, partitions=[each.partition for each in assigned])

    consumer = KeyedConsumer(
        _source(client, address, group, note),
        [topic],
        handler.handle,
        max_pending=600,
        retry=_RETRIES,
        dead_letter=handler.park,
        **options,
    )
    leaving = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, leaving.set)
    # Between two callbacks of the loop. A stop in the microseconds between the library's call of the handler
    # and the handler's first line would make a start look later than it was.
    loop.add_signal_handler(signal.SIGUSR1, os.kill, os.getpid(), signal.SIGSTOP)
    run = asyncio.create_task(consumer.run())
    run.add_done_callback(lambda _: leaving.set())
    await leaving.wait()
    await consumer.aclose()
    await run
