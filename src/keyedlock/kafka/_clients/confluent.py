"""The adapter for confluent-kafka.

librdkafka hands out the messages of all partitions from one queue, and throws away what it has fetched when a
partition is paused. So each partition has a buffer here, and is paused only when that is full.
"""

import asyncio
import concurrent.futures
import functools
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, TypeVar

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    OFFSET_INVALID,
    OFFSET_STORED,
    Consumer,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient

from keyedlock._api.events import logger
from keyedlock.kafka._clients.confluent_connection import Client, ClientLost, Connection
from keyedlock.kafka._clients.protocol import (
    FETCH_BYTES,
    Commit,
    Fetched,
    MetadataTooLarge,
    PartitionName,
    RebalanceListener,
    Record,
    RetriableError,
    size_of_headers,
    usable_seconds,
)
from keyedlock.kafka._metadata import fingerprint

T = TypeVar("T")

_DEFAULTS = {
    # librdkafka's own default stops fetching for a second each time its queue is full.
    "fetch.queue.backoff.ms": 10,
    # librdkafka has one fetch in flight per broker. While the busy partitions are paused, a fetch for the
    # quiet ones blocks the next for this long. With its default of 500, we would be idle most of the time.
    "fetch.wait.max.ms": 50,
    # A tenth of its own default. Records queue up in the consumer anyway, where `max_pending` bounds them.
    "queued.min.messages": 10_000,
    # Its own default is 64 MB. This also bounds each fetch, and what one `consume` can add to our buffers.
    "queued.max.messages.kbytes": FETCH_BYTES // 1024,
}
_REQUIRED = {
    "enable.auto.commit": False,
    # The only way to learn the position in a partition that has no record for us.
    "enable.partition.eof": True,
}
# With group.protocol=consumer, the broker sets the session timeout (45 s by default) and we cannot see it.
_ASSUMED_SESSION_MS = 10_000
_MEMBER_ONLY_SETTINGS = {"error_cb", "stats_cb", "throttle_cb", "on_commit", "statistics.interval.ms"}
# An assignment and a commit wait for our other connections, which must not come back long after the member.
_QUICK_RECONNECTS = {"reconnect.backoff.ms": 100, "reconnect.backoff.max.ms": 1000}
_RESET_OFFSETS = {
    **dict.fromkeys(["smallest", "earliest", "beginning"], OFFSET_BEGINNING),
    **dict.fromkeys(["largest", "latest", "end"], OFFSET_END),
}

_BUFFER_BYTES = 2_000_000
_ALL_BUFFERS_BYTES = 16_000_000
_MESSAGE_OVERHEAD_BYTES = 200
_MESSAGES_PER_CALL = 1000
_IDLE_POLL_SECONDS = 0.05  # librdkafka reports a rebalance only during a poll.
_BUSY_POLL_SECONDS = 0.005  # While only some of the requested partitions have buffered messages.
_REQUEST_SECONDS = 4.0
_STATIC_REJOIN_SECONDS = 1.0

_RETRIABLE_ERRORS = {
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._ASSIGNMENT_LOST,
    KafkaError._MAX_POLL_EXCEEDED,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._TRANSPORT,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._WAIT_COORD,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.STALE_MEMBER_EPOCH,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
}


class ConfluentSettings:
    """Checks and completes the user's settings, and keeps the values that a `Consumer` does not expose."""

    def __init__(self, kind: str, settings: Mapping[str, Any]) -> None:
        if not settings.get("group.id"):
            raise ValueError(f'{kind}: the settings need a "group.id", as offsets are committed to a group.')
        if str(settings.get("enable.auto.commit", False)).lower() not in ("false", "f", "0"):
            raise ValueError(
                f'{kind}: leave "enable.auto.commit" out of the settings, or set it to False. '
                "Auto-commit would commit records before they are handled, and a crash would lose them."
            )
        self.group = str(settings["group.id"])
        self.for_member = {**_DEFAULTS, **settings, **_REQUIRED}
        shared = {name: each for name, each in self.for_member.items() if name not in _MEMBER_ONLY_SETTINGS}
        # They log nothing, as they would only repeat the member's errors, and warn of its settings.
        self.for_readers = {**shared, **_QUICK_RECONNECTS, "log_level": 0, "allow.auto.create.topics": False}
        given = {**settings.get("default.topic.config", {}), **settings}

        def lowered(name: str, default: object = "") -> str:
            return str(given.get(name, default)).lower()

        strategy = lowered("partition.assignment.strategy")
        self.is_new_protocol = lowered("group.protocol") == "consumer"
        self.is_static = bool(given.get("group.instance.id"))
        self.is_incremental = self.is_new_protocol or "cooperative" in strategy
        reset = lowered("auto.offset.reset", lowered("topic.auto.offset.reset", "latest"))
        self.start_without_commit: int = _RESET_OFFSETS.get(reset, OFFSET_STORED)
        poll_ms = float(lowered("max.poll.interval.ms", 300_000))
        heartbeat_ms = float(lowered("heartbeat.interval.ms", 5000))
        session_ms = float(
            lowered("session.timeout.ms", _ASSUMED_SESSION_MS if self.is_new_protocol else 45_000)
        )
        self.poll_interval = poll_ms / 1000
        self.revoke_limit = usable_seconds(poll_ms, heartbeat_ms)
        self.lease_seconds = usable_seconds(min(poll_ms, session_ms), heartbeat_ms)


@dataclass(eq=False, slots=True)
class _Buffer:
    """The messages of one partition that librdkafka has handed out and `fetch` has not."""

    next_offset: int  # The offset after the buffered messages. Negative while the start is unknown.
    messages: list[Record] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    paused: bool = False
    log_end: int | None = None
    size: int = 0  # Of all its messages, in memory.

    def keep(self, message: Record, *, is_record: bool) -> None:
        self.next_offset = message.offset() + is_record  # An EOF event already has the next offset.
        if is_record:
            size = len(message) + len(message.key() or b"")
            if headers := message.headers():
                size += size_of_headers(headers)
            self.messages.append(message)
            self.sizes.append(size)
            self.size += size + _MESSAGE_OVERHEAD_BYTES

    def take(self, limit: int) -> Fetched:
        taken = Fetched(self.messages[:limit], self.sizes[:limit])
        del self.messages[:limit], self.sizes[:limit]
        self.size -= sum(taken.sizes) + len(taken.sizes) * _MESSAGE_OVERHEAD_BYTES
        return taken


class ConfluentClient:
    """A `KafkaClient` on a `confluent_kafka.Consumer` that it makes from the user's settings."""

    loop: asyncio.AbstractEventLoop | None = None
    revoke_settings = "max.poll.interval.ms"
    offset_of = methodcaller("offset")

    def __init__(self, kind: str, settings: Mapping[str, Any]) -> None:
        self._settings = ConfluentSettings(kind, settings)
        self.group = self._settings.group
        self.revoke_limit = self._settings.revoke_limit
        self.lease_seconds = self._settings.lease_seconds
        self.reports_empty_assignment = not self._settings.is_new_protocol
        self._label = f"{kind} {self.group!r}"
        self._buffers: dict[PartitionName, _Buffer] = {}
        self._connections: dict[str, Connection[Any]] = {}  # By their role.
        self._rebalance: asyncio.Task[Any] | None = None
        self._rebalanced = False
        self._is_rejoining = False  # From exceeding max.poll.interval.ms until the next assignment.
        self._polled_at = 0.0
        self._connection_errors: deque[KafkaError] = deque(maxlen=10)  # From the thread to the loop.

    def decode(self, record: Record, /) -> tuple[Hashable, Exception | None]:
        return record.key(), None

    def fingerprint_of(self, record: Record, /) -> bytes:
        return fingerprint(record.timestamp()[1], record.key(), record.value())

    async def start(self, topics: list[str], listener: RebalanceListener) -> None:
        self._topics, self._listener = topics, listener
        await self._join()

    def check_start(self) -> None:
        """The start does not wait for the group, so nothing can hold it up."""

    async def fetch(
        self, names: Collection[PartitionName], limit: int, timeout: float
    ) -> Mapping[PartitionName, Fetched]:
        now = asyncio.get_running_loop().time()
        has_messages = [bool(self._buffers[name].messages) for name in names]
        if names and not any(has_messages):
            interval = 0.0
        else:
            interval, timeout = _IDLE_POLL_SECONDS if all(has_messages) else _BUSY_POLL_SECONDS, 0
        if now - self._polled_at >= interval:
            self._polled_at = now
            try:
                await self._fill_buffers(timeout)
            except ClientLost:
                await self._replace_member()
        return self._take(names, limit)

    async def seek(self, offsets: Mapping[PartitionName, int]) -> None:
        for name, offset in offsets.items():
            self._buffers[name] = _Buffer(offset, paused=self._buffers[name].paused)
        with suppress(ClientLost):  # The next poll gives these partitions up.
            for position in _partitions(offsets):
                await self._member.call(self._member.client.seek, position)

    def position(self, name: PartitionName) -> int | None:
        buffer = self._buffers.get(name)
        return None if buffer is None or buffer.messages or buffer.next_offset < 0 else buffer.next_offset

    def last_seen_end(self, name: PartitionName) -> int | None:
        return self._buffers[name].log_end if name in self._buffers else None

    async def log_range(self, name: PartitionName) -> range:
        def ask() -> range:
            reader.client.poll(0)  # Lets it refresh its credentials.
            found = reader.client.get_watermark_offsets(TopicPartition(*name), _REQUEST_SECONDS)
            if found is None:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            return range(*found)

        # A second consumer that never joins. On the member's, a request would queue behind a fetch.
        reader = self._reader("watermarks", Consumer, self._settings.for_readers)
        with _translating_errors():
            return await reader.call(ask)

    async def topic_id(self, topic: str) -> bytes | None:
        def ask() -> concurrent.futures.Future[Any]:
            reader.client.poll(0)  # Lets it refresh its credentials.
            answers = reader.client.describe_topics(
                TopicCollection([topic]), request_timeout=_REQUEST_SECONDS
            )
            answer: concurrent.futures.Future[Any] = answers[topic]
            return answer

        # confluent-kafka gives topic ids only to an admin client.
        reader = self._reader("topic ids", AdminClient, self._settings.for_readers)
        found = (await asyncio.wrap_future(await reader.call(ask))).topic_id
        halves = found.get_most_significant_bits(), found.get_least_significant_bits()
        return struct.pack(">qq", *halves) if any(halves) else None

    async def committed(self, names: Collection[PartitionName]) -> Mapping[PartitionName, Commit]:
        member, partitions = self._member, [TopicPartition(*name) for name in names]
        with _translating_errors():
            found = await member.call(lambda: member.client.committed(partitions, _REQUEST_SECONDS))
            _check_each(found)
        return {_name_of(each): Commit(each.offset, _metadata_of(each)) for each in found if each.offset >= 0}

    async def commit(self, commits: Mapping[PartitionName, Commit]) -> None:
        # confluent-kafka takes no NUL, and adds one itself, even to metadata that is empty.
        offsets = [
            TopicPartition(*name, offset, text.removesuffix("\0")) if text else TopicPartition(*name, offset)
            for name, (offset, text) in commits.items()
        ]
        member = self._member
        # A poll reports a fatal error too, with its reason, and decides whether it ends the run.
        with _translating_errors(KafkaError._FATAL):
            _check_each(await member.call(lambda: member.client.commit(offsets=offsets, asynchronous=False)))

    async def recover_from_cancellation(self) -> None:
        """Threads cannot be cancelled, so there is nothing to recover from."""

    async def stop(self, timeout: float) -> bool:
        if not self._connections:
            return True
        ends = [each.close() for each in self._connections.values()]
        done, pending = await asyncio.wait(ends, timeout=timeout)
        for closing in pending:
            closing.cancel()
        await asyncio.gather(*done)
        return not pending

    # Connections

    async def _join(self) -> None:
        settings = {**self._settings.for_member, "error_cb": self._on_error}
        self._member: Connection[Consumer] = self._connect("member", Consumer, settings)
        await self._member.call(self._subscribe, self._member)

    async def _replace_member(self) -> None:
        """Join as a new member. The broker refuses a late commit from one that it has dropped."""
        if self._rebalance is not None:  # It must not go on to take partitions in the new member's name.
            self._rebalance.cancel()
            await asyncio.wait([self._rebalance])
        await self._revoked(list(self._buffers), lost=True)
        self._connections.pop("member").close().cancel()
        # The new protocol refuses a static member, fatally, until the old one's session is over.
        self._is_rejoining = self._settings.is_static
        if self._is_rejoining:
            await asyncio.sleep(_STATIC_REJOIN_SECONDS)
        await self._join()

    def _reader(
        self, role: str, make: Callable[[dict[str, Any]], Client], settings: dict[str, Any]
    ) -> Connection[Client]:
        if role in self._connections and self._connections[role].is_lost:
            self._connections.pop(role).close().cancel()
        return self._connections.get(role) or self._connect(role, make, settings)

    def _connect(
        self, role: str, make: Callable[[dict[str, Any]], Client], settings: dict[str, Any]
    ) -> Connection[Client]:
        connection = Connection(
            self._label,
            make,
            settings,
            self._topics[0],
            self._settings.for_readers,
            self._settings.poll_interval,
        )
        self._connections[role] = connection
        return connection

    # Buffers

    async def _fill_buffers(self, timeout: float) -> None:
        pause: dict[PartitionName, int] = {}
        resume: dict[PartitionName, int] = {}
        full = min(_BUFFER_BYTES, _ALL_BUFFERS_BYTES / max(1, len(self._buffers)))
        for name, buffer in self._buffers.items():
            if buffer.paused != (buffer.size > (full / 2 if buffer.paused else full)):
                buffer.paused = not buffer.paused
                (pause if buffer.paused else resume)[name] = buffer.next_offset
        member = self._member
        messages, ends = await member.call(
            self._poll, member.client, pause, resume, list(self._buffers), timeout
        )
        while self._connection_errors:
            self._listener.connection_failed(KafkaException(self._connection_errors.popleft()))
        refetch = {}
        if self._rebalanced:
            # These messages may be from before the rebalance or after it, so fetch them again. Seek only to
            # known offsets: a seek to "the beginning" while librdkafka resolves it would be applied twice.
            refetch = {
                name: each.next_offset for name, each in self._buffers.items() if each.next_offset >= 0
            }
            self._rebalanced = False
        # By plain tuples, as making a `PartitionName` for each message is slow.
        buffers: dict[tuple[str, int], _Buffer] = {
            name: each for name, each in self._buffers.items() if name not in refetch
        }
        for message in messages:
            error = message.error()
            if error is not None and error.code() != KafkaError._PARTITION_EOF:
                # Under the new protocol librdkafka can botch a rejoin, and takes the refusal as fatal.
                if error.code() == KafkaError._FATAL and self._is_rejoining:
                    member.give_up(f"failed to rejoin, with {error}")
                    raise ClientLost
                self._is_rejoining |= error.code() == KafkaError._MAX_POLL_EXCEEDED
                if error.fatal() or error.code() not in _RETRIABLE_ERRORS:
                    raise KafkaException(error)
                logger.warning("%s: the client reports %s.", self._label, error)
            elif (target := buffers.get((message.topic(), message.partition()))) is not None:
                target.keep(message, is_record=error is None)
        for name, end in ends.items():
            if name in self._buffers and end >= 0:
                self._buffers[name].log_end = end
        if refetch:
            await member.call(_seek_back, member.client, refetch)

    def _take(self, names: Collection[PartitionName], limit: int) -> dict[PartitionName, Fetched]:
        taken = {}
        for name in [name for name, buffer in self._buffers.items() if buffer.messages and name in names]:
            if not limit:
                break
            buffer = self._buffers[name] = self._buffers.pop(name)  # To the back, so that they take turns.
            taken[name] = buffer.take(limit)
            limit -= len(taken[name].records)
        return taken

    async def _assigned(self, names: list[PartitionName]) -> Mapping[PartitionName, int]:
        self._rebalanced, self._is_rejoining = True, False
        self._buffers.update({name: _Buffer(OFFSET_INVALID) for name in names})  # In case we are cut short.
        starts = dict(await self._listener.assigned(names))
        new = [name for name in names if name not in starts]
        starts.update(zip(new, await asyncio.gather(*map(self._start_without_commit, new)), strict=True))
        self._buffers.update({name: _Buffer(offset) for name, offset in starts.items()})
        return starts

    async def _start_without_commit(self, name: PartitionName) -> int:
        """Resolve `auto.offset.reset` to a numeric offset if possible, as `_seek_back` needs one."""
        start = self._settings.start_without_commit
        if start in (OFFSET_BEGINNING, OFFSET_END):
            with suppress(RetriableError, KafkaException, TimeoutError):
                async with asyncio.timeout(_REQUEST_SECONDS / 2):
                    offsets = await self.log_range(name)
                start = offsets.start if start == OFFSET_BEGINNING else offsets.stop
        return start

    async def _revoked(self, names: list[PartitionName], *, lost: bool) -> None:
        self._rebalanced = True
        try:
            await self._listener.revoked(names, lost=lost)
        finally:
            for name in names:
                self._buffers.pop(name, None)

    async def _rebalance_of(self, member: Connection[Consumer], step: Callable[[], Awaitable[T]]) -> T | None:
        if member.is_lost:
            return None
        self._rebalance = asyncio.current_task()
        return await step()

    # On the member's thread, which may outlive its replacement

    def _subscribe(self, member: Connection[Consumer]) -> None:
        member.client.subscribe(
            self._topics,
            functools.partial(self._on_assign, member),
            functools.partial(self._on_revoke, member, lost=False),
            functools.partial(self._on_revoke, member, lost=True),
        )

    def _poll(
        self,
        consumer: Consumer,
        pause: Mapping[PartitionName, int],
        resume: Mapping[PartitionName, int],
        names: list[PartitionName],
        timeout: float,
    ) -> tuple[list[Record], dict[PartitionName, int]]:
        if pause:
            consumer.pause(_partitions(pause))
        if resume:
            _seek_back(consumer, resume)
            consumer.resume(_partitions(resume))
        messages = consumer.consume(_MESSAGES_PER_CALL, 0)
        # With a timeout, `consume` waits until it has as many as it was asked for.
        if not messages and timeout and (messages := consumer.consume(1, timeout)):
            messages += consumer.consume(_MESSAGES_PER_CALL, 0)
        if self._rebalanced:  # Some of `names` may be gone.
            return messages, {}
        ends = {name: consumer.get_watermark_offsets(TopicPartition(*name), cached=True)[1] for name in names}
        return messages, ends

    def _on_error(self, error: KafkaError) -> None:
        self._connection_errors.append(error)
        if (callback := self._settings.for_member.get("error_cb")) is not None:
            callback(error)

    def _on_assign(
        self, member: Connection[Consumer], consumer: Consumer, partitions: list[TopicPartition]
    ) -> None:
        step = functools.partial(self._assigned, [_name_of(each) for each in partitions])
        starts = member.thread.run_on_loop(self._rebalance_of(member, step))
        if starts is not None:
            assign = consumer.incremental_assign if self._settings.is_incremental else consumer.assign
            assign(_partitions(starts))

    def _on_revoke(
        self,
        member: Connection[Consumer],
        consumer: Consumer,
        partitions: list[TopicPartition],
        *,
        lost: bool,
    ) -> None:
        step = functools.partial(self._revoked, [_name_of(each) for each in partitions], lost=lost)
        member.thread.run_on_loop(self._rebalance_of(member, step))
        if not member.is_closing:
            consumer.resume(partitions)  # A pause would still be in force if they came back.


def _seek_back(consumer: Consumer, offsets: Mapping[PartitionName, int]) -> None:
    """Seek to where the buffers end, after a pause or a rebalance.

    librdkafka discards its prefetched messages then, and skips them if none had been consumed yet.
    """
    for position in _partitions(offsets):
        try:
            consumer.seek(position)
        except KafkaException as error:
            if error.args[0].code() != KafkaError._STATE:  # Which means that nothing was fetched yet.
                raise


def _partitions(offsets: Mapping[PartitionName, int]) -> list[TopicPartition]:
    return [TopicPartition(*name, offset) for name, offset in offsets.items()]


def _name_of(partition: TopicPartition) -> PartitionName:
    return PartitionName(partition.topic, partition.partition)


def _metadata_of(partition: TopicPartition) -> str:
    try:
        return partition.metadata or ""
    except UnicodeDecodeError:  # Another tool wrote it. Return some text, so that it is logged as ignored.
        return "\N{REPLACEMENT CHARACTER}"


def _check_each(partitions: list[TopicPartition]) -> None:
    for partition in partitions:
        if partition.error is not None:
            raise KafkaException(partition.error)


@contextmanager
def _translating_errors(*also_retriable: int) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        reason = error.args[0]
        if reason.code() == KafkaError.OFFSET_METADATA_TOO_LARGE:
            raise MetadataTooLarge from error
        if reason.retriable() or reason.code() in (*_RETRIABLE_ERRORS, *also_retriable):
            raise RetriableError from error
        raise
