"""What we need of aiokafka that has no public API: its private attributes, and a request for topic ids."""

import asyncio
import struct
from collections.abc import Callable, Collection
from io import BytesIO
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

from aiokafka import AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from aiokafka.client import ConnectionGroup
from aiokafka.consumer.fetcher import FetchError
from aiokafka.errors import NodeNotReadyError, for_code
from aiokafka.protocol.types import CompactString, Int16, Int32, String, UnsignedVarInt32

from keyedlock.kafka._clients.protocol import FETCH_BYTES, usable_seconds

Deserializer: TypeAlias = Callable[[bytes | None], Any]

_TEXT = CompactString("utf-8")
_DEFAULT_FETCH_MAX_BYTES = 50 * 2**20
_ID_BYTES = 16
_INT32_BYTES = 4
_NO_TAGS = b"\0"


def check_consumer(kind: str, consumer: AIOKafkaConsumer) -> str:
    """Refuse a consumer that we could not drive safely, and return its group."""
    if not consumer._group_id:
        raise ValueError(f"{kind}: the consumer needs a group_id, as offsets are committed to a group.")
    if consumer._enable_auto_commit:
        raise ValueError(
            f"{kind}: the consumer needs enable_auto_commit=False. "
            "Auto-commit would commit records before they are handled, and a crash would lose them."
        )
    if consumer._fetcher is not None or consumer._closed:
        raise ValueError(f"{kind}: pass a consumer that has never been started. run() starts and stops it.")
    return str(consumer._group_id)


def loop_of(consumer: AIOKafkaConsumer) -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop = consumer._loop
    return loop


def revoke_limit(consumer: AIOKafkaConsumer) -> float:
    return usable_seconds(consumer._rebalance_timeout_ms, consumer._heartbeat_interval_ms)


def lease_seconds(consumer: AIOKafkaConsumer) -> float:
    timeout_ms = min(
        consumer._session_timeout_ms, consumer._rebalance_timeout_ms, consumer._max_poll_interval_ms
    )
    return usable_seconds(timeout_ms, consumer._heartbeat_interval_ms)


def is_dropped(consumer: AIOKafkaConsumer) -> bool:
    """Return whether the client knows that the group has dropped it, and has not rejoined yet."""
    return bool(consumer._coordinator.generation < 0)


def deserializers_of(consumer: AIOKafkaConsumer) -> tuple[Deserializer | None, Deserializer | None]:
    return consumer._key_deserializer, consumer._value_deserializer


def remove_deserializers(consumer: AIOKafkaConsumer) -> None:
    """Have it give bytes, before its start. A deserializer that raises in a fetch loses the whole fetch."""
    consumer._key_deserializer = consumer._value_deserializer = None


def shrink_fetches(consumer: AIOKafkaConsumer) -> None:
    """Lower `fetch_max_bytes` if it has its default, before the start. A larger record is still fetched."""
    if consumer._fetch_max_bytes == _DEFAULT_FETCH_MAX_BYTES:
        consumer._fetch_max_bytes = FETCH_BYTES


def position(consumer: AIOKafkaConsumer, partition: TopicPartition) -> int | None:
    """Return the position at once, or `None` if it is unknown or is past a record that failed to load."""
    if not consumer._subscription.is_assigned(partition):
        return None
    state = consumer._subscription.subscription.assignment.state_value(partition)
    if not state.has_valid_position or isinstance(consumer._fetcher._records.get(partition), FetchError):
        return None
    return int(state.position)


async def committed(
    consumer: AIOKafkaConsumer, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, OffsetAndMetadata]:
    """Return the commits with their metadata, which the public method drops."""
    return dict(await consumer._coordinator.fetch_committed_offsets(partitions))


async def topic_id(consumer: AIOKafkaConsumer, topic: str) -> bytes | None:
    """Request a topic's id on the coordinator connection, where it cannot queue behind a fetch."""
    client, group = consumer._client, ConnectionGroup.COORDINATION
    await consumer._coordinator.ensure_coordinator_known()
    node = consumer._coordinator.coordinator_id
    if node is None or not await client.ready(node, group=group):
        raise NodeNotReadyError
    connection = client._conns[node, group]
    versions = getattr(connection, "_version_info", connection)._versions  # It moved after 0.12.
    oldest, newest = versions.get(TopicIdRequest.API_KEY, (0, 0))
    if not oldest <= TopicIdRequest.API_VERSION <= newest:
        return None
    response: TopicIdResponse = await client.send(node, TopicIdRequest(topic), group=group)
    return response.result()


def check_coordinator(consumer: AIOKafkaConsumer) -> None:
    """Raise the error that ended the coordinator task. `start` can miss it, and then waits for ever."""
    if consumer._coordinator is not None:
        consumer._coordinator.check_errors()


async def drop_connections(consumer: AIOKafkaConsumer) -> None:
    """Fail the requests in flight. The next request connects again."""
    await consumer._client.close()


async def finish_stopping(consumer: AIOKafkaConsumer) -> None:
    """Close what an interrupted `stop` left open. A second `stop` would return without doing so."""
    if consumer._fetcher is not None:
        await asyncio.gather(consumer._fetcher.close(), return_exceptions=True)
    await drop_connections(consumer)


class TopicIdResponse:
    """The response to a `TopicIdRequest`, decoded only as far as the id of its one topic."""

    def __init__(self, error_code: int, topic_id: bytes) -> None:
        self._error_code = error_code
        self._topic_id = topic_id

    @classmethod
    def decode(cls, data: BytesIO) -> Self:
        data.read(_INT32_BYTES)  # The throttle time.
        for _ in range(UnsignedVarInt32.decode(data) - 1):
            for _ in range(2):  # A broker's number and host, then its port and rack.
                data.read(_INT32_BYTES)
                _TEXT.decode(data)
            _skip_tags(data)
        _TEXT.decode(data)  # The cluster's id.
        data.read(_INT32_BYTES)  # The controller.
        UnsignedVarInt32.decode(data)  # The number of topics.
        error_code = Int16.decode(data)
        _TEXT.decode(data)  # The topic's name.
        return cls(error_code, data.read(_ID_BYTES))

    def result(self) -> bytes | None:
        if self._error_code:
            raise for_code(self._error_code)()
        return self._topic_id if any(self._topic_id) else None


class TopicIdRequest:
    """Version 10 of Kafka's Metadata request, the first that gives a topic's id. aiokafka stops at version 5.

    It is duck-typed, because aiokafka's base classes for requests differ between its versions.
    """

    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = TopicIdResponse

    def __init__(self, topic: str) -> None:
        self._topic = topic

    def prepare(self, versions: object) -> Self:
        return self

    def build_request_header(self, correlation_id: int, client_id: str) -> SimpleNamespace:
        numbers = struct.pack(">hhi", self.API_KEY, self.API_VERSION, correlation_id)
        return SimpleNamespace(encode=lambda: numbers + String("utf-8").encode(client_id) + _NO_TAGS)

    def parse_response_header(self, data: BytesIO) -> SimpleNamespace:
        header = SimpleNamespace(correlation_id=Int32.decode(data))
        _skip_tags(data)
        return header

    def encode(self) -> bytes:
        # A list of one topic, with no id, its name and no tags. Then: do not create it, list no permissions
        # of the cluster or the topic, and no tags.
        return b"".join([b"\x02", bytes(_ID_BYTES), _TEXT.encode(self._topic), bytes(5)])


def _skip_tags(data: BytesIO) -> None:
    for _ in range(UnsignedVarInt32.decode(data)):
        UnsignedVarInt32.decode(data)
        data.read(UnsignedVarInt32.decode(data))
