"""A topic and a group of a test's own, and handlers that a test can hold up."""

import asyncio
import contextlib
import uuid
from collections import defaultdict
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from confluent_kafka import Message
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from keyedlock.kafka import KeyedConsumer, _metadata
from tests.support.waiting import PATIENCE

QUICK = {
    "enable_auto_commit": False,
    "auto_offset_reset": "earliest",
    "heartbeat_interval_ms": 100,
    "retry_backoff_ms": 20,
    "fetch_max_wait_ms": 50,
    "rebalance_timeout_ms": 60_000,
}
# What makes each flavour of confluent-kafka.
PROTOCOLS = {
    "confluent": {},
    "cooperative": {"partition.assignment.strategy": "cooperative-sticky"},
    "new-protocol": {"group.protocol": "consumer"},
}
on_aiokafka = pytest.mark.parametrize("client", ["aiokafka"])
on_confluent = pytest.mark.parametrize("client", ["confluent"])
on_every_protocol = pytest.mark.parametrize("client", ["aiokafka", *PROTOCOLS])


def source(client, bootstrap, group, kind=AIOKafkaConsumer, **options):
    """Return the first argument of a `KeyedConsumer`. Options have aiokafka's names for either client."""
    options = {"bootstrap_servers": bootstrap, "group_id": group, **QUICK, **options}
    if client == "aiokafka":
        return kind(**options)
    options["fetch_wait_max_ms"] = options.pop("fetch_max_wait_ms")
    del options["rebalance_timeout_ms"]
    if client == "new-protocol":  # The broker sets these.
        del options["heartbeat_interval_ms"]
        options.pop("session_timeout_ms", None)
    return {name.replace("_", "."): value for name, value in options.items()} | PROTOCOLS[client]


def impatient(topic, ms, **options):
    limits = {"session_timeout_ms": ms, **options}
    if topic.client != "aiokafka":
        limits["max_poll_interval_ms"] = ms
    return topic.consumer(**limits)


def plain(record):
    """Return either client's record, or a batch of them, with aiokafka's attributes."""
    if isinstance(record, list):
        return [plain(each) for each in record]
    if not isinstance(record, Message):
        return record
    names = "topic", "partition", "offset", "key", "value"
    return SimpleNamespace(**{name: getattr(record, name)() for name in names})


def taking_plain(fn):
    return lambda record, *rest: fn(plain(record), *rest)


async def warm_up(bootstrap):
    """The broker makes its offsets topic when the first group joins, and refuses questions until then."""
    async with Topic(bootstrap) as topic:
        await topic.fill("a")
        consumer = topic.consumer()
        consumer.subscribe([topic.name])
        async with consumer:
            await consumer.getone()


class Topic:
    """Inside `async with`: a new topic, and a group of the same name. Consumers are ended at the exit."""

    def __init__(self, bootstrap, client="aiokafka"):
        self.bootstrap = bootstrap
        self.client = client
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

    async def make_anew(self):
        await self._admin.delete_topics([self.name])
        async with asyncio.timeout(PATIENCE):
            while self.name in await self._admin.list_topics():
                await asyncio.sleep(0.02)
        await self.create(self.partitions)

    async def delete_before(self, offset):
        await self._admin.delete_records({TopicPartition(self.name, 0): RecordsToDelete(offset)})

    async def set_session_timeout(self, ms):
        """Set the group's session timeout for the new protocol, under which a member cannot choose it."""
        entry = ConfigEntry(
            "consumer.session.timeout.ms", str(ms), incremental_operation=AlterConfigOpType.SET
        )
        group = ConfigResource(ResourceType.GROUP, self.name, incremental_configs=[entry])
        admin = AdminClient({"bootstrap.servers": self.bootstrap})
        await asyncio.wrap_future(admin.incremental_alter_configs([group])[group])

    def producer(self, **options):
        return AIOKafkaProducer(bootstrap_servers=self.bootstrap, retry_backoff_ms=20, **options)

    async def fill(self, *partitions):
        """Create the topic, given the keys of each partition's records."""
        await self.create(len(partitions))
        for partition, keys in enumerate(partitions):
            await self.send(keys, partition)

    async def send(self, keys, partition=None, value=lambda number: b"%d" % number, timestamp_ms=None):
        # Idempotent, or a retry while the new partition elects its leader could reorder the batches.
        async with self.producer(enable_idempotence=True) as producer:
            for number, key in enumerate(keys):
                key = key.encode() if isinstance(key, str) else key
                await producer.send(self.name, value(number), key, partition, timestamp_ms)

    def consumer(self, kind=AIOKafkaConsumer, **options):
        return source(self.client, self.bootstrap, self.name, kind, **options)

    def start(self, handler, consumer=None, **options):
        """Return a running `KeyedConsumer`, and the task that runs it."""
        options = {"commit_interval": 0.02, **options}
        for name in {"key", "limiter_key", "dead_letter"} & options.keys():
            options[name] = taking_plain(options[name])
        keyed = KeyedConsumer(consumer or self.consumer(), [self.name], taking_plain(handler), **options)
        self._runs.append(asyncio.create_task(keyed.run()))
        return keyed, self._runs[-1]

    async def commits(self):
        """Return the offset and the metadata of each commit, by the partition's number."""
        offsets = await self._admin.list_consumer_group_offsets(self.name)
        return {name.partition: commit for name, commit in offsets.items() if name.topic == self.name}

    async def committed(self):
        """Return the group's offset for each partition, or `None` where it has none."""
        commits = await self.commits()
        return [commits.get(number, [None])[0] for number in range(self.partitions)]

    async def commit(self):
        return (await self.commits()).get(0, (None, ""))

    async def write_commit(self, offset, metadata):
        """Commit for the first partition as a tool would, while the group has no member."""
        partition = TopicPartition(self.name, 0)
        async with source("aiokafka", self.bootstrap, self.name) as tool:
            tool.assign([partition])
            await tool.commit({partition: (offset, metadata)})

    async def until_recorded(self, *finished):
        """Wait until the first partition's commit says that these ranges, and no others, are finished."""
        async with asyncio.timeout(PATIENCE):
            while True:
                progress = _metadata.decode(self.name, 0, *await self.commit())
                if progress is not None and progress.finished == list(finished):
                    return
                await asyncio.sleep(0.02)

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


class Arrivals(list):
    """An `on_event` function that notes the key of each record that is queued."""

    def __call__(self, event):
        if event.kind == "queued":
            self.append(event.key)


def paused_for(consumer, reason):
    return any(each.pause_reason == reason for each in consumer.stats().values())


def first(consumer):
    """Return the statistics of the first partition, or `None` until it is assigned."""
    return next(iter(consumer.stats().values()), None)


class DeadLetters(list):
    """A `dead_letter` function that notes each record's offset and the type of its error."""

    async def __call__(self, record, error):
        self.append((record.offset, type(error)))
