"""All that we need of aiokafka and that it has no public way to do."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from aiokafka import AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from aiokafka.client import ConnectionGroup
from aiokafka.consumer.fetcher import FetchError
from aiokafka.errors import NodeNotReadyError

from keyedlock.kafka._clients.aiokafka_topic_id import TopicIdRequest, TopicIdResponse
from keyedlock.kafka._clients.protocol import usable_seconds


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


def group_patience(consumer: AIOKafkaConsumer) -> float:
    return usable_seconds(consumer._rebalance_timeout_ms, consumer._heartbeat_interval_ms)


def lease_seconds(consumer: AIOKafkaConsumer) -> float:
    silence = min(
        consumer._session_timeout_ms, consumer._rebalance_timeout_ms, consumer._max_poll_interval_ms
    )
    return usable_seconds(silence, consumer._heartbeat_interval_ms)


def is_dropped(consumer: AIOKafkaConsumer) -> bool:
    """Say whether the client has heard that it is no member, and has not joined again."""
    return bool(consumer._coordinator.generation < 0)


def wrap_deserializers(
    consumer: AIOKafkaConsumer, wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]
) -> None:
    """Replace each deserializer that the consumer has. This must come before its start."""
    if consumer._key_deserializer is not None:
        consumer._key_deserializer = wrap(consumer._key_deserializer)
    if consumer._value_deserializer is not None:
        consumer._value_deserializer = wrap(consumer._value_deserializer)


def position(consumer: AIOKafkaConsumer, partition: TopicPartition) -> int | None:
    """Return the position without waiting for one, unless it has moved past a record that failed to load."""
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
    """Ask on the connection that commits use. On the others, a question waits for the fetch in flight."""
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
    """Raise what has stopped the group's coordination, which `start` can miss and then wait for ever."""
    if consumer._coordinator is not None:
        consumer._coordinator.check_errors()


async def drop_connections(consumer: AIOKafkaConsumer) -> None:
    """Fail the requests in flight. The next request connects again."""
    await consumer._client.close()


async def finish_stopping(consumer: AIOKafkaConsumer) -> None:
    """Close what an interrupted `stop` did not get to. Calling it again would do nothing."""
    if consumer._fetcher is not None:
        await asyncio.gather(consumer._fetcher.close(), return_exceptions=True)
    await drop_connections(consumer)
