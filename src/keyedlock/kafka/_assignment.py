"""The partitions that a consumer has between two rebalances, and their records in flight."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any

from aiokafka import ConsumerRecord, TopicPartition

from keyedlock._core.events import logger
from keyedlock._pool.scheduler import Job
from keyedlock.kafka._handling import Handling, locate
from keyedlock.kafka._offsets import OffsetTracker

_UNWIND_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class Partition:
    offsets: OffsetTracker = field(default_factory=OffsetTracker)
    committed: int | None = None
    paused: bool = False
    last_started: int = -1
    first_failed: float = math.inf
    waiting_at: int | None = None
    waiting_since: float = 0


class Assignment:
    """A partition that is revoked and handed back gets a new one, which old handlers cannot touch.

    Half of `max_pending` is set aside in equal parts, so that one stuck partition cannot starve the others.
    The rest goes to whichever needs it.
    """

    def __init__(
        self,
        partitions: Iterable[TopicPartition],
        handling: Handling,
        *,
        max_pending: int,
        on_room: Callable[[], object],
        on_failure: Callable[[BaseException], object],
    ) -> None:
        self.partitions = {name: Partition() for name in partitions}
        self.handling = handling
        self.winding_down = False
        self.positions_are_sound = True
        self._scheduler = handling.runner.scheduler
        self._max_pending = max_pending
        self._on_room = on_room
        self._on_failure = on_failure
        self._jobs: dict[_RecordJob, None] = {}
        self._idle = asyncio.Event()
        self._abandoned = asyncio.Event()
        self._idle.set()

    def room(self) -> dict[TopicPartition, int]:
        """Return how many more records each partition could take, if the others took none."""
        if self.winding_down or not self.partitions:
            return dict.fromkeys(self.partitions, 0)
        part = self._max_pending // len(self.partitions)
        reserved = (part + 1) // 2
        sizes = {name: len(partition.offsets) for name, partition in self.partitions.items()}
        shared = self._max_pending - sum(max(size, reserved) for size in sizes.values())
        free = self._max_pending - sum(sizes.values())
        return {name: min(free, max(0, shared) + max(0, reserved - size)) for name, size in sizes.items()}

    def take(self, name: TopicPartition, records: list[ConsumerRecord]) -> None:
        partition = self.partitions[name]
        places = [partition.offsets.add(record.offset) for record in records]
        # Records that come too late are tracked all the same, so that no commit passes them.
        if not self.winding_down:
            jobs = [_RecordJob(self, partition, *pair) for pair in zip(places, records, strict=True)]
            self._jobs.update(dict.fromkeys(jobs))
            self._idle.clear()
            self._scheduler.add(jobs)

    def report_stalls(self, seconds: float) -> None:
        """Warn, once every `seconds`, of each record that has held back its partition's commit that long."""
        now = self._scheduler.loop.time()
        for name, partition in self.partitions.items():
            oldest = partition.offsets.safe_offset if partition.offsets else None
            if oldest is None or oldest != partition.waiting_at:
                partition.waiting_at, partition.waiting_since = oldest, now
            elif now - partition.waiting_since >= seconds:
                partition.waiting_since = now
                message = "%s: topic %r, partition %d has waited another %.3g s for the record at offset %d."
                logger.warning(message, self._scheduler.label, name.topic, name.partition, seconds, oldest)

    def wind_down(self) -> None:
        """Take no more, and drop what has not started, unless a later record of its partition has.

        A commit is one offset, so dropping such a record would repeat all the finished ones after it.
        """
        self.winding_down = True
        self._scheduler.cancel(
            job
            for job in self._jobs
            if job.task is None and job.place > min(job.partition.last_started, job.partition.first_failed)
        )

    def drop_unstarted(self) -> None:
        self.winding_down = True
        self._scheduler.cancel(job for job in self._jobs if job.task is None)

    def abandon(self) -> None:
        """Cancel every handler. Whatever they do from here on, their records are not committed."""
        self.winding_down = True
        self._abandoned.set()
        self._scheduler.cancel(self._jobs)

    @property
    def unfinished(self) -> int:
        """The number of records that are still expected to finish."""
        return sum(not job.cancelled for job in self._jobs)

    async def settled(self) -> None:
        """Wait until no handler runs, or for a moment after they were abandoned, so that they can unwind."""
        await _first(self._idle, self._abandoned)
        await _first(self._idle, timeout=_UNWIND_SECONDS)
        for job in self._jobs:
            message = "%s: the handler for %s is still running after it was cancelled."
            logger.warning(message, self._scheduler.label, locate(job.record))

    def record_end(self, job: "_RecordJob", error: BaseException | None) -> None:
        del self._jobs[job]
        if not self._jobs:
            self._idle.set()
        partition = job.partition
        if job.cancelled:
            self.handling.runner.log_unheard(job, error)
        elif error is None:
            before = len(partition.offsets)
            partition.offsets.finish(job.place)
            if len(partition.offsets) < before:
                self._on_room()
        else:
            partition.first_failed = min(partition.first_failed, job.place)
            self.wind_down()  # Now, while the job has its key, or the key's next record would start.
            self._on_failure(self.handling.as_failure(job, job.record, error))


class _RecordJob(Job):
    __slots__ = ("assignment", "key_error", "partition", "place", "record")

    def __init__(
        self, assignment: Assignment, partition: Partition, place: int, record: ConsumerRecord
    ) -> None:
        self.key_error = None
        try:
            lane = assignment.handling.lane_of(record)
        except Exception as error:
            lane, self.key_error = None, error
        super().__init__(lane)
        self.assignment = assignment
        self.partition = partition
        self.place = place
        self.record = record

    def run(self) -> Coroutine[Any, Any, Any]:
        self.partition.last_started = max(self.partition.last_started, self.place)
        return self.assignment.handling.handle(self, self.record, self.key_error)

    def end(self, value: Any, error: BaseException | None) -> None:
        self.assignment.record_end(self, error)


async def _first(*events: asyncio.Event, timeout: float | None = None) -> None:
    if any(event.is_set() for event in events):
        return
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
