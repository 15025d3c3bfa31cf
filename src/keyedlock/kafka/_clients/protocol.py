"""All that a consumer needs of a Kafka client. There is one adapter for each client library."""

import asyncio
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

Record: TypeAlias = Any  # The client library's own record or message.

# Both clients ask each broker for 50 MB at a time by default, and copy the answer more than once.
FETCH_BYTES = 4 * 2**20


class PartitionName(NamedTuple):
    topic: str
    partition: int

    def __str__(self) -> str:
        return f"topic {self.topic!r}, partition {self.partition}"


class Fetched(NamedTuple):
    """A partition's records, and the bytes of each one's key, value and headers, as they came."""

    records: list[Record]
    sizes: list[int]


class Commit(NamedTuple):
    offset: int
    metadata: str


class RetriableError(Exception):
    """A request failed, and may succeed if it is retried. The client's error is the `__cause__`."""


class MetadataTooLarge(Exception):
    """The broker refused a commit for the length of its metadata."""


def usable_seconds(timeout_ms: float, heartbeat_ms: float) -> float:
    """Return how much of one of the group's timeouts a member can count on."""
    # The group's timer may have started a heartbeat before ours. A further second is a margin for us to act.
    return max(timeout_ms - heartbeat_ms - 1000, timeout_ms / 4) / 1000


def size_of_headers(headers: Iterable[tuple[str, bytes | None]]) -> int:
    return sum(len(name) + len(value or b"") for name, value in headers)


class RebalanceListener(Protocol):
    """These calls never raise. While one runs, the client delivers no record of its partitions."""

    async def assigned(self, names: Collection[PartitionName]) -> Mapping[PartitionName, int]:
        """Return where to start reading. A partition that is left out starts where the client would."""

    async def revoked(self, names: Collection[PartitionName], *, lost: bool) -> None:
        """Give the partitions up. Those that are `lost` are someone else's already."""

    def connection_failed(self, error: Exception) -> None:
        """Hear of an error that the client recovers from by itself, and that no call would raise."""


class KafkaClient(Protocol):
    """Raises the client library's own errors, apart from `RetriableError` and `MetadataTooLarge`.

    Attributes:
        group: The id of the consumer group.
        loop: The only loop that the client works on, if it is tied to one.
        revoke_limit: The seconds that a revoke may take before the group moves on regardless.
        revoke_settings: The client's settings that `revoke_limit` depends on, for messages.
        lease_seconds: How long the group is sure to keep a member that falls silent.
        reports_empty_assignment: Whether `assigned` is called for a member that joins and gets nothing.
    """

    group: str
    loop: asyncio.AbstractEventLoop | None
    revoke_limit: float
    revoke_settings: str
    lease_seconds: float
    reports_empty_assignment: bool

    def offset_of(self, record: Record, /) -> int: ...

    def decode(self, record: Record, /) -> tuple[Hashable, Exception | None]:
        """Deserialize a record in place. Return the key that orders it, and the error if it stays bytes."""

    def fingerprint_of(self, record: Record, /) -> bytes:
        """Return `_metadata.fingerprint` for a record that has not been decoded."""

    async def start(self, topics: list[str], listener: RebalanceListener) -> None: ...

    def check_start(self) -> None:
        """Raise any background error that would keep `start` waiting for ever."""

    async def fetch(
        self, names: Collection[PartitionName], limit: int, timeout: float
    ) -> Mapping[PartitionName, Fetched]:
        """Return up to `limit` records in all, of these partitions only, and keep our place in the group."""

    async def seek(self, offsets: Mapping[PartitionName, int]) -> None:
        """Fetch from these offsets next. `position` must return them before this first awaits."""

    def position(self, name: PartitionName) -> int | None:
        """Return an offset before which `fetch` has returned every record, if one is known for sure."""

    def last_seen_end(self, name: PartitionName) -> int | None:
        """Return where the log ended when it was last fetched from."""

    async def log_range(self, name: PartitionName) -> range:
        """Ask the broker for the offsets that the log has now."""

    async def topic_id(self, topic: str) -> bytes | None:
        """Ask for the topic's id, which is `None` if the broker has no ids. Raise if the topic is missing."""

    async def committed(self, names: Collection[PartitionName]) -> Mapping[PartitionName, Commit]:
        """Ask for the group's commits. A partition that has none is left out."""

    async def commit(self, commits: Mapping[PartitionName, Commit]) -> None:
        """Commit as a member. If the group has dropped us, raise `RetriableError`."""

    async def recover_from_cancellation(self) -> None:
        """Become usable again after every task of the loop was cancelled."""

    async def stop(self, timeout: float) -> bool:
        """Leave the group and close, also if never started. Return whether the broker answered in time."""
