"""A topic and a group of a test's own, and handlers that a test can hold up."""

import asyncio
import contextlib
import uuid
from collections import defaultdict

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from keyedlock.kafka import KeyedConsumer
from tests.support.waiting import PATIENCE

QUICK = {
    "enable_auto_commit": False,
    "auto_offset_reset": "earliest",
    "heartbeat_interval_ms": 100,
    "retry_backoff_ms": 20,
    "fetch_max_wait_ms": 50,
    "rebalance_timeout_ms": 60_000,
}


class Topic:
    """Inside `async with`: a new topic, and a group of the same name. Consumers are ended at the exit."""

    def __init__(self, bootstrap):
        self.bootstrap = bootstrap
        self.name = f"t-{uuid.uuid4().hex[:12]}"
        self._admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap)
        self._runs = []

    async def __aenter__(self):
        await self._admin.start()
        return self

    async def __aexit__(self, *_):
        for run in self._runs:
            run.cancel()
        await asyncio.gather(*self._runs, return_exceptions=True)
        await self._admin.close()

    async def create(self, partitions):
        self.partitions = partitions
        await self._admin.create_topics([NewTopic(self.name, partitions, 1)])

    def producer(self, **options):
        return AIOKafkaProducer(bootstrap_servers=self.bootstrap, retry_backoff_ms=20, **options)

    async def fill(self, *partitions):
        """Create the topic, given the keys of each partition's records."""
        await self.create(len(partitions))
        for partition, keys in enumerate(partitions):
            await self.send(keys, partition)

    async def send(self, keys, partition=None, value=lambda number: b"%d" % number):
        # Idempotent, or a retry while the new partition elects its leader could reorder the batches.
        async with self.producer(enable_idempotence=True) as producer:
            for number, key in enumerate(keys):
                key = key.encode() if isinstance(key, str) else key
                await producer.send(self.name, value(number), key, partition)

    def consumer(self, kind=AIOKafkaConsumer, **options):
        return kind(**{"bootstrap_servers": self.bootstrap, "group_id": self.name, **QUICK, **options})

    def start(self, handler, consumer=None, **options):
        """Return a running `KeyedConsumer`, and the task that runs it."""
        options = {"commit_interval": 0.02, **options}
        keyed = KeyedConsumer(consumer or self.consumer(), [self.name], handler, **options)
        self._runs.append(asyncio.create_task(keyed.run()))
        return keyed, self._runs[-1]

    async def committed(self):
        """Return the group's offset for each partition, or `None` where it has none."""
        offsets = await self._admin.list_consumer_group_offsets(self.name)
        found = [offsets.get(TopicPartition(self.name, number)) for number in range(self.partitions)]
        return [each and each.offset for each in found]

    async def until_committed(self, *expected):
        found = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                while (found := await self.committed()) != list(expected):
                    await asyncio.sleep(0.02)
        assert found == list(expected)


class Handler:
    """Notes offsets. A record whose key is in `held` waits for `release`."""

    def __init__(self, held=()):
        self.started, self.finished, self.cancelled = [], [], []
        self.overlaps = []
        self._held = {key.encode() for key in held}
        self._gates = defaultdict(asyncio.Event)
        self._running = []

    def release(self, key):
        self._gates[key.encode()].set()

    async def __call__(self, record):
        lane = record.partition, record.key
        if lane in self._running:
            self.overlaps.append(record.offset)
        self._running.append(lane)
        self.started.append(record.offset)
        try:
            if record.key in self._held:
                await self.wait(record, self._gates[record.key])
            self.finished.append(record.offset)
        finally:
            self._running.remove(lane)

    async def wait(self, record, gate):
        try:
            await gate.wait()
        except asyncio.CancelledError:
            self.cancelled.append(record.offset)
            raise


class StubbornHandler(Handler):
    """Swallows its first cancellation, and goes on waiting."""

    async def wait(self, record, gate):
        try:
            await super().wait(record, gate)
        except asyncio.CancelledError:
            await asyncio.wait_for(gate.wait(), PATIENCE)


class WatchedConsumer(AIOKafkaConsumer):
    """Counts the records that it hands out, and notes when the group rebalances."""

    delivered = 0
    revoking = False
    assignments = 0

    async def getmany(self, *partitions, **options):
        batches = await super().getmany(*partitions, **options)
        self.delivered += sum(map(len, batches.values()))
        return batches

    def subscribe(self, topics, listener):
        revoked, assigned = listener.on_partitions_revoked, listener.on_partitions_assigned

        async def on_revoked(partitions):
            self.revoking = bool(partitions)
            await revoked(partitions)
            self.revoking = False

        async def on_assigned(partitions):
            await assigned(partitions)
            self.assignments += 1

        listener.on_partitions_revoked, listener.on_partitions_assigned = on_revoked, on_assigned
        super().subscribe(topics, listener=listener)
