"""The adapter for aiokafka."""

import asyncio
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import (
    CommitFailedError,
    IllegalStateError,
    KafkaError,
    KafkaTimeoutError,
    OffsetMetadataTooLargeError,
)

from keyedlock._api import checks
from keyedlock._api.keys import PLAIN_KEY_TYPES
from keyedlock.kafka._clients import aiokafka_internals as internals
from keyedlock.kafka._clients.protocol import (
    Commit,
    Fetched,
    MetadataTooLarge,
    PartitionName,
    RebalanceListener,
    Record,
    RetriableError,
    size_of_headers,
)
from keyedlock.kafka._metadata import fingerprint

# A placeholder: `getmany()` with no partitions reads all, and discards what it had fetched for paused ones.
_NO_PARTITION = TopicPartition("", -1)


class AiokafkaClient(ConsumerRebalanceListener):  # type: ignore[misc]
    """A `KafkaClient` on the user's `AIOKafkaConsumer`."""

    revoke_settings = "rebalance_timeout_ms and request_timeout_ms"
    reports_empty_assignment = True
    offset_of = attrgetter("offset")

    def __init__(self, kind: str, consumer: AIOKafkaConsumer) -> None:
        self.group = internals.check_consumer(kind, consumer)
        self.loop: asyncio.AbstractEventLoop | None = internals.loop_of(consumer)
        self.revoke_limit = internals.revoke_limit(consumer)
        self.lease_seconds = internals.lease_seconds(consumer)
        self._consumer = consumer
        self._assigned: dict[PartitionName, TopicPartition] = {}
        self._paused: set[PartitionName] = set()
        self._positions_are_valid = True
        self._deserialize_key, self._deserialize_value = internals.deserializers_of(consumer)
        for part, fn in ("key", self._deserialize_key), ("value", self._deserialize_value):
            if fn is not None:
                checks.plain_function(what := f"{kind}: {part}_deserializer", fn)
                checks.takes(what, fn, "data")

    def decode(self, record: Record, /) -> tuple[Hashable, Exception | None]:
        key = order = record.key
        try:
            if self._deserialize_key is not None:
                key = self._deserialize_key(key)
                # Another object may be unhashable, or equal only to itself. Its bytes order it then.
                if type(key) in PLAIN_KEY_TYPES:
                    order = key
            if self._deserialize_value is not None:
                record.value = self._deserialize_value(record.value)
        except Exception as error:
            return order, error
        record.key = key
        return order, None

    def fingerprint_of(self, record: Record, /) -> bytes:
        # A subclass of the consumer may have put objects of its own in the record.
        key, value = (part if isinstance(part, bytes) else None for part in (record.key, record.value))
        return fingerprint(-1 if record.timestamp is None else record.timestamp, key, value)

    async def start(self, topics: list[str], listener: RebalanceListener) -> None:
        self._listener = listener
        internals.remove_deserializers(self._consumer)
        internals.shrink_fetches(self._consumer)
        self._consumer.subscribe(topics, listener=self)
        await self._consumer.start()

    def check_start(self) -> None:
        internals.check_coordinator(self._consumer)

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._assigned = {PartitionName(*each): each for each in assigned}
        self._paused = set(self._assigned)
        self._consumer.pause(*assigned)
        await self.seek(await self._listener.assigned(list(self._assigned)))

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        try:
            await self._listener.revoked(list(self._assigned), lost=False)
        finally:
            self._assigned, self._paused = {}, set()

    async def fetch(
        self, names: Collection[PartitionName], limit: int, timeout: float
    ) -> Mapping[PartitionName, Fetched]:
        unwanted = self._assigned.keys() - names
        for name in unwanted ^ self._paused:
            (self._consumer.pause if name in unwanted else self._consumer.resume)(self._assigned[name])
        self._paused = unwanted
        wanted = [self._assigned[name] for name in names] or [_NO_PARTITION]
        try:
            batches = await self._consumer.getmany(*wanted, timeout_ms=timeout * 1000, max_records=limit)
        except BaseException:
            # The positions are past the record that failed, and past any that were read along with it.
            self._positions_are_valid = False
            raise
        return {
            PartitionName(*partition): Fetched(records, list(map(_size_of, records)))
            for partition, records in batches.items()
        }

    async def seek(self, offsets: Mapping[PartitionName, int]) -> None:
        for name, offset in offsets.items():
            self._consumer.seek(self._assigned[name], offset)

    def position(self, name: PartitionName) -> int | None:
        if not self._positions_are_valid:
            return None
        return internals.position(self._consumer, TopicPartition(*name))

    def last_seen_end(self, name: PartitionName) -> int | None:
        partition = TopicPartition(*name)
        end = self._consumer.highwater(partition) if partition in self._consumer.assignment() else None
        return None if end is None else int(end)

    async def log_range(self, name: PartitionName) -> range:
        partition = TopicPartition(*name)
        with _translating_errors():
            starts, ends = await asyncio.gather(
                self._consumer.beginning_offsets([partition]), self._consumer.end_offsets([partition])
            )
        return range(starts[partition], ends[partition])

    async def topic_id(self, topic: str) -> bytes | None:
        return await internals.topic_id(self._consumer, topic)

    async def committed(self, names: Collection[PartitionName]) -> Mapping[PartitionName, Commit]:
        with _translating_errors():
            found = await internals.committed(self._consumer, [TopicPartition(*name) for name in names])
        return {
            PartitionName(*name): Commit(each.offset, each.metadata or "") for name, each in found.items()
        }

    async def commit(self, commits: Mapping[PartitionName, Commit]) -> None:
        with _translating_errors():
            self._check_membership()
            await self._consumer.commit({TopicPartition(*name): commit for name, commit in commits.items()})
            self._check_membership()

    async def recover_from_cancellation(self) -> None:
        # The tasks that read the connections have ended, so a request on those would wait for its timeout.
        await internals.drop_connections(self._consumer)

    async def stop(self, timeout: float) -> bool:
        stop = asyncio.create_task(self._consumer.stop())
        await asyncio.wait([stop], timeout=timeout)
        answered = stop.done()
        if not answered:
            await internals.drop_connections(self._consumer)
            await asyncio.wait([stop], timeout=1)
            stop.cancel()
            await asyncio.wait([stop], timeout=1)
        if not stop.done() or stop.cancelled() or stop.exception():
            await internals.finish_stopping(self._consumer)
        if answered and not stop.cancelled():
            stop.result()
        return answered

    def _check_membership(self) -> None:
        # A dropped aiokafka consumer commits with no generation, which an empty group accepts.
        if internals.is_dropped(self._consumer):
            raise CommitFailedError("The group has dropped this member.")


def _size_of(record: Record) -> int:
    key, value = record.serialized_key_size, record.serialized_value_size  # A null's is -1.
    size: int = (key if key > 0 else 0) + (value if value > 0 else 0)
    return size + size_of_headers(record.headers) if record.headers else size


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except OffsetMetadataTooLargeError as error:
        raise MetadataTooLarge from error
    except KafkaError as error:
        if error.retriable or isinstance(error, CommitFailedError | IllegalStateError | KafkaTimeoutError):
            raise RetriableError from error
        raise
