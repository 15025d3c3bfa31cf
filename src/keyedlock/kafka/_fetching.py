"""Fetching: how much each partition may take, where it is read from, and whether its topic was recreated."""

import asyncio
import bisect
import itertools
import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from keyedlock._api.events import logger
from keyedlock._pool.scheduler import OldestFirst
from keyedlock.kafka import _metadata
from keyedlock.kafka._clients.protocol import Commit, Fetched, KafkaClient, PartitionName
from keyedlock.kafka._lease import lease_clock
from keyedlock.kafka._metadata import Anchor
from keyedlock.kafka._offsets import CommitState
from keyedlock.kafka._partition import Partition

_POLL_SECONDS = 0.1
_PAUSED_POLL_SECONDS = 0.02
_MAX_FETCH_RECORDS = 250  # Queueing more at once would block the loop for the running handlers.
_SIZE_DECAY = 0.999  # For each record, so that a large one is forgotten over the next few thousand.
_REQUEST_SECONDS = 3.0
# Each second, ask for this many partitions, or this share of them if that is more.
_LOG_END_REQUESTS, _LOG_END_SHARE = 32, 0.2
_LOG_END_SECONDS = 5.0  # How long a partition may go without a record before we ask where it ends.
_VERIFY_SECONDS = 30.0
_STALL_SECONDS = 3 * _POLL_SECONDS  # A longer gap between two fetches counts as a stall.
_MIN_SEEK_DISTANCE = 10_000  # A shorter run of finished records is quicker to read and drop.


class Capacity(NamedTuple):
    """The partitions that may be fetched from, and how much each of them can take at least.

    A record fits as long as any bytes are left, however large it is.
    """

    names: set[PartitionName]
    records: int
    bytes: int


class Assignment(dict[PartitionName, Partition]):
    """The assigned partitions, which share `max_pending` and `max_pending_bytes`."""

    def __init__(self, max_pending: int, max_pending_bytes: int) -> None:
        super().__init__()
        self._max_pending = max_pending
        self._max_pending_bytes = max_pending_bytes

    def allocate_capacity(self) -> Capacity:
        """Return what the next fetch may bring. A partition that can take nothing gets a `pause_reason`."""
        if not self:
            return Capacity(set(), 1, 1)
        partitions, names, counts, sizes = self.values(), set(), list[int](), []
        free_records = _share(self._max_pending, [len(each.jobs) for each in partitions])
        free_bytes = _share(self._max_pending_bytes, [each.pending_bytes for each in partitions])
        for partition, records, size in zip(partitions, free_records, free_bytes, strict=True):
            if partition.is_stopping:
                continue
            if records <= 0:
                partition.pause_reason = "max_pending"
            elif size <= 0:
                partition.pause_reason = "max_pending_bytes"
            elif metadata_capacity := partition.commit_state.capacity(partition.share_of_other_keys):
                partition.pause_reason = None
                names.add(partition.name)
                counts += records, metadata_capacity
                sizes.append(size)
            else:
                partition.pause_reason = "metadata"
        return Capacity(names, min(counts, default=1), min(sizes, default=1))


def _share(limit: int, used: list[int]) -> list[int]:
    """Return how much more of `limit` each user could have.

    Half is reserved in equal parts, so that one stuck partition cannot starve the others. The rest goes to
    whichever needs it. A reserve holds even if the others have gone over theirs, as they may have filled
    `limit` before this partition was assigned.
    """
    reserved = (limit // len(used) + 1) // 2
    shared = max(0, limit - sum(max(each, reserved) for each in used))
    return [shared + max(0, reserved - each) for each in used]


class TopicIdChecker:
    """Detects a recreated topic by its id. Offsets do not show it once the new topic has been refilled."""

    def __init__(
        self, client: KafkaClient, log_range: Callable[[PartitionName], Awaitable[range | None]]
    ) -> None:
        self._client = client
        self._log_range = log_range

    async def ids_of(self, names: Collection[PartitionName]) -> dict[str, bytes | None]:
        """Return each topic's id. A topic is left out if it does not exist or the request fails."""
        ids = {}

        async def ask(topic: str) -> None:
            with suppress(Exception):  # A lasting fault shows in the fetches and the commits.
                async with asyncio.timeout(_REQUEST_SECONDS):
                    ids[topic] = await self._client.topic_id(topic)

        await asyncio.gather(*map(ask, {name.topic for name in names}))
        return ids

    async def check(self, partitions: Collection[Partition]) -> list[Partition]:
        """Reset each partition whose topic was recreated. Return those that could not be checked."""
        ids = await self.ids_of([partition.name for partition in partitions])
        unchecked, resets = [], []
        for partition in partitions:
            found = ids.get(partition.name.topic)
            if partition.topic_id is None:
                partition.topic_id = found
            elif partition.name.topic not in ids:
                unchecked.append(partition)
            elif found is not None and found != partition.topic_id:
                resets.append(self._reset(partition, found))
        await asyncio.gather(*resets)
        return unchecked

    async def _reset(self, partition: Partition, topic_id: bytes) -> None:
        offsets = await self._log_range(partition.name)
        if partition.topic_id not in (None, topic_id):  # Another check may have reset it meanwhile.
            partition.reset(topic_id, 0 if offsets is None else offsets.start)


class Fetcher:
    """Feeds records to the partitions. It polls even when all are full, or the group would drop us.

    Attributes:
        commit_wanted: Set when a commit should not wait for its interval.
        has_unqueued_records: Whether fetched records have yet to reach their partitions. The client's
            positions are past them, and so must not be committed.
        polled_at: When the latest fetch began, on the lease's clock.
    """

    def __init__(
        self,
        label: str,
        client: KafkaClient,
        assignment: Assignment,
        ready: OldestFirst,
    ) -> None:
        self.capacity_changed = asyncio.Event()
        self.commit_wanted = asyncio.Event()
        self.topic_ids = TopicIdChecker(client, self._log_range)
        self.has_unqueued_records = False
        self.polled_at = lease_clock()
        self._label = label
        self._client = client
        self._assignment = assignment
        self._ready = ready
        self._record_size = 1.0  # The largest of late. A client's fetch can be limited only in records.

    async def commit_state_for(self, name: PartitionName, commit: Commit | None) -> CommitState:
        """Decode a commit. Its finished ranges stay unverified until their anchor has been fetched."""
        progress = None if commit is None else _metadata.decode(*name, *commit)
        if progress is None:
            if commit is not None and commit.metadata:
                self._warn_metadata_ignored(
                    name, "is not ours, is damaged, or was written for another offset"
                )
            return CommitState(name, commit, None)
        # Asking for an offset that the log lacks would make the client reset, or raise.
        offsets = await self._log_range(name)
        if offsets is None or progress.anchor.offset not in offsets:
            self._warn_metadata_ignored(name, "is about records that the broker does not show")
            progress = None
        return CommitState(name, commit, progress)

    async def refresh_log_ends(self) -> None:
        """Ask where the logs end that give no records. They may be paused or out of reach, and not empty."""
        now = asyncio.get_running_loop().time()

        async def ask(partition: Partition) -> None:
            partition.log_end_checked_at = now
            offsets = await self._log_range(partition.name)
            if partition.log_end_checked_at == now:  # Otherwise a fetch has brought later news.
                partition.log_end = None if offsets is None else offsets.stop
                partition.log_end_seen_at = now

        def is_due(partition: Partition) -> bool:
            is_old = now - partition.log_end_checked_at > _LOG_END_SECONDS
            return is_old or partition.log_end is None or partition.pause_reason is not None

        due = [each for each in self._assignment.values() if is_due(each) and not each.is_stopping]
        due.sort(key=lambda partition: partition.log_end_checked_at)
        count = max(_LOG_END_REQUESTS, math.ceil(len(self._assignment) * _LOG_END_SHARE))
        await asyncio.gather(*map(ask, due[:count]))

    async def _log_range(self, name: PartitionName) -> range | None:
        with suppress(Exception):  # We can do without the answer, and a lasting fault shows in the fetches.
            async with asyncio.timeout(_REQUEST_SECONDS):
                return await self._client.log_range(name)
        return None

    async def run(self) -> None:
        client, assignment = self._client, self._assignment
        clock = asyncio.get_running_loop().time
        fetched_at = clock()
        while True:
            self.capacity_changed.clear()
            await self._seek_in_recreated_topics()
            names, count, room = assignment.allocate_capacity()
            # Block only if nothing is paused: a poll cannot be cancelled when a partition gets capacity.
            blocks = 0 < len(names) == len(assignment)
            limit = min(_MAX_FETCH_RECORDS, count, math.ceil(room / self._record_size))
            self.polled_at = lease_clock()
            fetched = await client.fetch(names, limit, _POLL_SECONDS if blocks else 0)
            if clock() - fetched_at > _STALL_SECONDS:
                fetched = await self._check_topics_after_stall(fetched)
            fetched_at = clock()
            # No await between these, or a position past records that were not queued could be committed.
            await self._seek(self._enqueue(fetched, room) | self._expire_verifications())
            if fetched:
                await asyncio.sleep(0)
            elif not blocks:
                await wait_with_timeout(self.capacity_changed, _PAUSED_POLL_SECONDS)

    def _enqueue(self, fetched: Mapping[PartitionName, Fetched], room: int) -> dict[Partition, int]:
        """Queue records until `room` bytes are used up. Return where partitions are to be read from next."""
        client, seeks = self._client, {}
        for name, (records, sizes) in fetched.items():
            if (partition := self._assignment.get(name)) is None or partition.pending_seek is not None:
                continue
            if partition.commit_state.unverified is not None:
                found = Anchor(client.offset_of(records[0]), client.fingerprint_of(records[0]))
                seeks[partition] = self._verify(partition, found)
                continue
            self._record_size = max(1, *sizes, self._record_size * _SIZE_DECAY ** len(sizes))
            count = bisect.bisect_left([0, *itertools.accumulate(sizes[:-1])], room)
            if count:
                partition.enqueue(records[:count], sizes[:count], self._ready.highest_taken_rank)
                room -= sum(sizes[:count])
            if partition.commit_state.committed is None:
                # Until a group has an offset, a crash would restart it wherever auto_offset_reset says.
                self.commit_wanted.set()
            if count < len(records):  # They were larger than expected, so fetch the rest again.
                seeks[partition] = client.offset_of(records[count])
            else:
                seeks.update(self._pass_finished(partition))
        return seeks

    async def _check_topics_after_stall(
        self, fetched: Mapping[PartitionName, Fetched]
    ) -> Mapping[PartitionName, Fetched]:
        """Check the topics before queueing `fetched`, which may be from the middle of a recreated one."""
        before = dict(self._assignment)
        self.has_unqueued_records = True
        await self.topic_ids.check(before.values())
        self.has_unqueued_records = False  # No `finally`: if cancelled, the records are never queued.
        return {
            name: each for name, each in fetched.items() if self._assignment.get(name) is before.get(name)
        }

    async def _seek_in_recreated_topics(self) -> None:
        """Call this between fetches, as one in flight could still deliver from the old position."""
        for partition in [each for each in self._assignment.values() if each.pending_seek is not None]:
            offset, partition.pending_seek = partition.pending_seek, None
            if offset is None or self._assignment.get(partition.name) is not partition:
                continue
            try:
                await self._client.seek({partition.name: offset})
            except Exception as error:  # The client may not know of the new partition yet.
                logger.debug("%s: going back in %s failed with %r.", self._label, partition.name, error)
                partition.pending_seek = offset

    def _pass_finished(self, partition: Partition) -> dict[Partition, int]:
        offsets = partition.commit_state.offsets
        position, wanted = offsets.position, offsets.next_to_fetch
        if position is None or wanted is None or wanted - position < _MIN_SEEK_DISTANCE:
            return {}
        offsets.skip_to(wanted)
        return {partition: wanted}

    def _verify(self, partition: Partition, found: Anchor | None) -> int:
        """Check the commit's metadata against the record at its anchor. Return the offset to seek to."""
        assert partition.commit_state.unverified is not None
        start = partition.commit_state.unverified.offset
        if not partition.commit_state.verify(found):
            self._warn_metadata_ignored(partition.name, "is about a record that the log no longer has")
        partition.commit_state.offsets.skip_to(start)
        return start

    def _expire_verifications(self) -> dict[Partition, int]:
        now, seeks = asyncio.get_running_loop().time(), {}
        for partition in self._assignment.values():
            if partition.commit_state.unverified is None:
                continue
            if partition.pause_reason is not None:
                partition.readable_since = now
            elif now - partition.readable_since > _VERIFY_SECONDS:
                seeks[partition] = self._verify(partition, None)
        return seeks

    async def _seek(self, seeks: dict[Partition, int]) -> None:
        if seeks:
            await self._client.seek({partition.name: offset for partition, offset in seeks.items()})

    def _warn_metadata_ignored(self, name: PartitionName, why: str) -> None:
        message = "%s: the metadata of the commit for %s %s. Every record from the commit on will be handled."
        logger.warning(message, self._label, name, why)


async def wait_with_timeout(event: asyncio.Event, timeout: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
