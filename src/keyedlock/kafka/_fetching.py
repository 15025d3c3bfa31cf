"""Fetching: which partitions have capacity, where each is read from, and whether its topic was recreated."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress

from keyedlock._core.events import logger
from keyedlock._pool.ready import OldestFirst
from keyedlock.kafka import _metadata
from keyedlock.kafka._clients.protocol import Commit, KafkaClient, PartitionName, Record
from keyedlock.kafka._lease import lease_clock
from keyedlock.kafka._metadata import Anchor
from keyedlock.kafka._offsets import Bookmark
from keyedlock.kafka._partition import Partition

_POLL_SECONDS = 0.1
_PAUSED_POLL_SECONDS = 0.02
_MOST_RECORDS = 250  # In one fetch. A longer one would hold up the handlers that finish meanwhile.
_ASK_SECONDS = 3.0
_MOST_QUESTIONS = 32
_VERIFY_SECONDS = 30.0
_LONG_TURN_SECONDS = 3 * _POLL_SECONDS  # A turn of the fetching that takes longer counts as a stall.
_WORTH_A_SEEK = 10_000  # Fewer finished records in a row are quicker to read and drop.


class Assignment(dict[PartitionName, Partition]):
    """Half of `max_pending` is set aside in equal parts, so one stuck partition cannot starve the others.

    The rest goes to whichever needs it.
    """

    def __init__(self, max_pending: int) -> None:
        super().__init__()
        self._max_pending = max_pending

    def share_room(self) -> dict[PartitionName, int]:
        """Return how many more records each partition could take if the others took none. Pause the rest."""
        if not self:
            return {}
        reserved = (self._max_pending // len(self) + 1) // 2
        sizes = [len(partition.jobs) for partition in self.values()]
        shared = max(0, self._max_pending - sum(max(size, reserved) for size in sizes))
        free = self._max_pending - sum(sizes)
        rooms = {}
        for partition, size in zip(self.values(), sizes, strict=True):
            room = min(free, shared + max(0, reserved - size))
            if partition.is_winding_down:
                continue
            if room <= 0:
                partition.pause_reason = "max_pending"
            elif not (room := min(room, partition.bookmark.room(partition.share_of_other_keys))):
                partition.pause_reason = "metadata"
            else:
                partition.pause_reason = None
                rooms[partition.name] = room
        return rooms


class TopicCheck:
    """Compares the id that a topic has now with the one that it had before a partition was read."""

    def __init__(
        self, client: KafkaClient, log_range: Callable[[PartitionName], Awaitable[range | None]]
    ) -> None:
        self._client = client
        self._log_range = log_range

    async def ids_of(self, names: Collection[PartitionName]) -> dict[str, bytes | None]:
        """Return each topic's id. One that is missing now, or that we get no answer for, is left out."""
        ids = {}

        async def ask(topic: str) -> None:
            with suppress(Exception):  # A lasting fault shows in the fetches and the commits.
                async with asyncio.timeout(_ASK_SECONDS):
                    ids[topic] = await self._client.topic_id(topic)

        await asyncio.gather(*map(ask, {name.topic for name in names}))
        return ids

    async def run(self, partitions: Collection[Partition]) -> list[Partition]:
        """Start over each partition whose topic is a new one. Return those that it could not be told for."""
        ids = await self.ids_of([partition.name for partition in partitions])
        unsure, replaced = [], []
        for partition in partitions:
            found = ids.get(partition.name.topic)
            if partition.topic_id is None:
                partition.topic_id = found
            elif partition.name.topic not in ids:
                unsure.append(partition)
            elif found is not None and found != partition.topic_id:
                replaced.append(self._start_over(partition, found))
        await asyncio.gather(*replaced)
        return unsure

    async def _start_over(self, partition: Partition, topic_id: bytes) -> None:
        offsets = await self._log_range(partition.name)
        if partition.topic_id not in (None, topic_id):  # Or it has started over meanwhile.
            partition.start_over(topic_id, 0 if offsets is None else offsets.start)


class Fetcher:
    """Polls even when no partition has room, or the group would drop us.

    Attributes:
        is_holding_records: Whether the client's positions are past records that no partition has yet.
        polled_at: When the latest fetch began, on the lease's clock.
    """

    def __init__(
        self,
        label: str,
        client: KafkaClient,
        assignment: Assignment,
        ready: OldestFirst,
        on_first_offset: Callable[[], object],
    ) -> None:
        self.room_changed = asyncio.Event()
        self.topics = TopicCheck(client, self._log_range)
        self.is_holding_records = False
        self.polled_at = lease_clock()
        self._label = label
        self._client = client
        self._assignment = assignment
        self._ready = ready
        self._on_first_offset = on_first_offset

    async def bookmark_for(self, name: PartitionName, commit: Commit | None) -> Bookmark:
        """Read a commit. What it says is finished is believed only once the log proves to be the same."""
        claim = None if commit is None else _metadata.decode(*name, *commit)
        if claim is None:
            if commit is not None and commit.metadata:
                self._distrust(name, "is not ours, is damaged, or was written for another offset")
            return Bookmark(name, commit, None)
        # Asking for an offset that the log lacks would make the client reset, or raise.
        offsets = await self._log_range(name)
        if offsets is None or claim.anchor.offset not in offsets:
            self._distrust(name, "is about records that the broker does not show")
            claim = None
        return Bookmark(name, commit, claim)

    async def ask_where_paused_logs_end(self) -> None:
        """A partition that is not fetched from would otherwise show the same lag for ever."""

        async def ask(partition: Partition) -> None:
            partition.log_end_asked_at = asyncio.get_running_loop().time()
            if (offsets := await self._log_range(partition.name)) is not None:
                partition.log_end = offsets.stop

        paused = [
            each for each in self._assignment.values() if each.pause_reason and not each.is_winding_down
        ]
        paused.sort(key=lambda partition: partition.log_end_asked_at)
        await asyncio.gather(*map(ask, paused[:_MOST_QUESTIONS]))

    async def _log_range(self, name: PartitionName) -> range | None:
        with suppress(Exception):  # We can do without the answer, and a lasting fault shows in the fetches.
            async with asyncio.timeout(_ASK_SECONDS):
                return await self._client.log_range(name)
        return None

    async def run(self) -> None:
        client, assignment = self._client, self._assignment
        clock = asyncio.get_running_loop().time
        fetched_at = clock()
        while True:
            self.room_changed.clear()
            await self._restart_replaced()
            room = assignment.share_room()
            # A poll that blocks would not notice a paused partition getting room, and must not be cancelled.
            blocks = 0 < len(room) == len(assignment)
            limit = min(_MOST_RECORDS, min(room.values(), default=1))
            self.polled_at = lease_clock()
            fetched = await client.fetch(room.keys(), limit, _POLL_SECONDS if blocks else 0)
            if clock() - fetched_at > _LONG_TURN_SECONDS:
                fetched = await self._check_topics_before_taking(fetched)
            fetched_at = clock()
            seeks = {}
            for name, records in fetched.items():
                if (partition := assignment.get(name)) is None or partition.restart_at is not None:
                    continue
                if partition.bookmark.unverified is not None:
                    found = Anchor(client.offset_of(records[0]), client.fingerprint_of(records[0]))
                    seeks[partition] = self._verify(partition, found)
                else:
                    partition.take(client, records, self._ready.front)
                    seeks.update(self._after_taking(partition))
            # With no yield since `_verify`, or the position at the anchor would pass for a place to commit.
            await self._seek(seeks | self._give_up_verifying())
            if fetched:
                await asyncio.sleep(0)
            elif not blocks:
                await wait_briefly(self.room_changed, _PAUSED_POLL_SECONDS)

    async def _check_topics_before_taking(
        self, fetched: Mapping[PartitionName, list[Record]]
    ) -> Mapping[PartitionName, list[Record]]:
        """After a stall, the records may be from the middle of a new topic, and must not run first."""
        before = dict(self._assignment)
        self.is_holding_records = True
        await self.topics.run(before.values())
        self.is_holding_records = False  # Not if cancelled, as the records are then never taken.
        return {
            name: each for name, each in fetched.items() if self._assignment.get(name) is before.get(name)
        }

    async def _restart_replaced(self) -> None:
        """Only between fetches, as one in flight could still deliver from the old position."""
        for partition in [each for each in self._assignment.values() if each.restart_at is not None]:
            offset, partition.restart_at = partition.restart_at, None
            if offset is None or self._assignment.get(partition.name) is not partition:
                continue
            try:
                await self._client.seek({partition.name: offset})
            except Exception as error:  # The client may not know of the new partition yet.
                logger.debug("%s: going back in %s failed with %r.", self._label, partition.name, error)
                partition.restart_at = offset

    def _after_taking(self, partition: Partition) -> dict[Partition, int]:
        if partition.bookmark.committed is None:
            # Until a group has an offset, a crash would restart it wherever auto_offset_reset says.
            self._on_first_offset()
        position, wanted = partition.bookmark.offsets.position, partition.bookmark.offsets.next_wanted
        if position is None or wanted is None or wanted - position < _WORTH_A_SEEK:
            return {}
        return {partition: wanted}

    def _verify(self, partition: Partition, found: Anchor | None) -> int:
        """Judge the commit's metadata by the record at its anchor, and return the offset to go back to."""
        assert partition.bookmark.unverified is not None
        start = partition.bookmark.unverified.offset
        if not partition.bookmark.verify(found):
            self._distrust(partition.name, "is about a record that the log no longer has")
        return start

    def _give_up_verifying(self) -> dict[Partition, int]:
        now, seeks = asyncio.get_running_loop().time(), {}
        for partition in self._assignment.values():
            if partition.bookmark.unverified is None:
                continue
            if partition.pause_reason is not None:
                partition.readable_since = now
            elif now - partition.readable_since > _VERIFY_SECONDS:
                seeks[partition] = self._verify(partition, None)
        return seeks

    async def _seek(self, seeks: dict[Partition, int]) -> None:
        for partition, offset in seeks.items():
            partition.bookmark.offsets.skip_to(offset)
        if seeks:
            await self._client.seek({partition.name: offset for partition, offset in seeks.items()})

    def _distrust(self, name: PartitionName, why: str) -> None:
        message = "%s: the metadata of the commit for %s %s. Every record from the commit on will be handled."
        logger.warning(message, self._label, name, why)


async def wait_briefly(event: asyncio.Event, timeout: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
