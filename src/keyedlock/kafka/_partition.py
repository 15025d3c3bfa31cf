"""One assigned partition: its records in flight, the job that handles each, and what it reports."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, TypeAlias, cast
from weakref import WeakKeyDictionary

from keyedlock._api.errors import KeyedLockError, describe
from keyedlock._api.events import logger
from keyedlock._api.keys import GLOBAL, PLAIN_KEY_TYPES, check_key
from keyedlock._pool.job import PoolJob
from keyedlock._pool.runner import Runner
from keyedlock.kafka._clients.protocol import KafkaClient, PartitionName, Record
from keyedlock.kafka._lease import Lease
from keyedlock.kafka._metadata import Anchor
from keyedlock.kafka._offsets import CommitState

PauseReason: TypeAlias = Literal["max_pending", "metadata", "stopping"]


@dataclass(frozen=True, slots=True, kw_only=True)
class PartitionStats:
    """One assigned partition, at one moment.

    Attributes:
        topic: The topic's name.
        partition: The partition's number.
        committed: The group's offset, or `None` if it has none yet.
        lag: The records that are not finished, fetched or not. Those not fetched are counted as offsets.
        running: The records that are in `handler` or `dead_letter` now.
        queued: The records that wait for their key, a worker, the limiter or a retry.
        oldest_age: The seconds since the oldest unfinished record was fetched, or `None` if there is none.
        paused: Whether fetching has stopped for now.
        pause_reason: `"max_pending"` if there is no room, `"metadata"` if a commit could not record more
            finished records, and `"stopping"` in a rebalance or a stop. `None` if it is not paused.
        busiest_key: The key with the most running and queued records, or `None` if no record has one.
        busiest_key_records: How many it has.
    """

    topic: str
    partition: int
    committed: int | None
    lag: int
    running: int
    queued: int
    oldest_age: float | None
    paused: bool
    pause_reason: PauseReason | None
    busiest_key: Hashable
    busiest_key_records: int


@dataclass(frozen=True, slots=True)
class HandlerConfig:
    """The user's functions, and how they are called."""

    label: str
    handler: Callable[[Any], Awaitable[object]]
    key: Callable[[Record], Hashable]
    limiter_key: Callable[[Record], Hashable] | None
    dead_letter: Callable[[Record, Exception], Awaitable[object]] | None
    batch: int | None


class RecordJob(PoolJob):
    """Handles one record. With `batch`, it also handles the key's next records, which become its followers.

    Attributes:
        is_tracked: Whether its offset still counts as unfinished, and so holds back the commit.
    """

    __slots__ = (
        "_key_error",
        "fetched_at",
        "is_tracked",
        "limiter_key",
        "offset",
        "partition",
        "rank",
        "record",
        "user_key",
    )
    rank: int
    user_key: Hashable

    def __init__(
        self, partition: "Partition", record: Record, offset: int, rank: int, fetched_at: float
    ) -> None:
        config = partition.config
        self._key_error = ordering_key = None
        self.limiter_key: Hashable = GLOBAL
        try:
            key = config.key(record)
            if type(key) not in PLAIN_KEY_TYPES:
                check_key(config.label, key, allow_empty=True)
            ordering_key = None if key is None else (partition.name.topic, partition.name.partition, key)
            if config.limiter_key is not None:
                self.limiter_key = config.limiter_key(record)
                check_key(f"{config.label}: limiter_key", self.limiter_key)
        except Exception as error:
            self._key_error = error
        PoolJob.__init__(self, ordering_key)
        self.user_key = None if ordering_key is None else key
        self.partition = partition
        self.record = record
        self.offset = offset
        self.rank = rank
        self.fetched_at = fetched_at
        self.is_tracked = True

    @property
    def batch_jobs(self) -> list["RecordJob"]:
        """This job and its followers."""
        return [self, *cast("list[RecordJob]", self.followers)]

    def locate(self) -> str:
        return f"{self.partition.name}, offset {self.offset}"

    def run(self) -> Coroutine[Any, Any, Any]:
        config = self.partition.config
        if config.dead_letter is None and self._key_error is None:
            return self.partition.runner.run(self, config.handler)
        return self._handle_or_dead_letter()

    def blocker(self) -> asyncio.Event | None:
        return self.partition.lease.renewal_to_wait_for()

    def arguments(self) -> tuple[Any, ...]:
        batch = self.partition.config.batch
        if batch is None:
            return (self.record,)
        if self.followers == ():  # Only before the first attempt, so that a retry gets the same batch.
            self.partition.runner.scheduler.take_followers(self, batch - 1, self._can_batch_with)
        return ([job.record for job in self.batch_jobs],)

    def end(self, value: Any, error: BaseException | None) -> None:
        self.partition.record_end(self, error)

    def as_failure(self, error: BaseException) -> BaseException:
        """Return what `run` should raise for a record that was neither handled nor dead-lettered."""
        runner = self.partition.runner
        if isinstance(error, asyncio.CancelledError):
            error = runner.cancellation_error(self)
        first = next((job for job in self.batch_jobs if job.is_tracked), self)
        error.add_note(f"{runner.scheduler.subject.label}: the record at {first.locate()} is not committed.")
        return error

    def _can_batch_with(self, other: "RecordJob") -> bool:
        return other._key_error is None and other.limiter_key == self.limiter_key

    async def _handle_or_dead_letter(self) -> None:
        """Run the handler, and `dead_letter` if it fails. The key's next record waits for both."""
        runner, config = self.partition.runner, self.partition.config
        scheduler = runner.scheduler
        try:
            if self._key_error is not None:
                await self.wait_until_unblocked()
                raise self._key_error
            await runner.run(self, config.handler)
        except Exception as error:
            # A limiter that is closed or broken would otherwise send the whole topic to `dead_letter`.
            is_limiter_error = (
                self.is_waiting and isinstance(error, KeyedLockError) and error is not self._key_error
            )
            if is_limiter_error and not isinstance(error, ValueError):
                raise
            if config.dead_letter is None or self.cancelled or scheduler.loop_is_ending:
                raise
            await scheduler.reacquire_worker(self)
            self.is_waiting = False
            for job in self.batch_jobs:
                message = "%s: the record at %s failed with %r, and goes to dead_letter."
                logger.warning(message, scheduler.subject.label, job.locate(), error)
                if scheduler.events is not None:
                    scheduler.events.failed("error", job.user_key, error)
                await config.dead_letter(job.record, error)
                if self.cancelled:
                    raise asyncio.CancelledError from None
                self.partition.finish(job)


class Partition:
    """One partition, from its assignment until it is revoked.

    Each assignment makes a new object, so a handler left from an earlier one cannot affect its commits.

    Attributes:
        idle: Set while it has no running or queued job.
        idle_or_aborted: Like `idle`, but also set by `abort`, while the cancelled handlers may still run.
        log_end: Where the log ends, as far as we know.
        readable_since: When it was assigned or last paused. The wait for the anchor is timed from then.
        is_lost: Whether the group has given it to someone else without waiting for us.
        topic_id: The id that its topic had before it was read, if that is known.
        pending_seek: The offset to seek to after a `reset`. Records fetched before that seek are dropped.
        rewinds: How many times its log was truncated or its topic recreated.
    """

    def __init__(
        self,
        name: PartitionName,
        commit_state: CommitState,
        config: HandlerConfig,
        runner: Runner,
        lease: Lease,
        *,
        topic_id: bytes | None,
        on_capacity: Callable[[], object],
        on_failure: Callable[[BaseException], object],
    ) -> None:
        self.name = name
        self.commit_state = commit_state
        self.config = config
        self.runner = runner
        self.lease = lease
        self.readable_since = self.log_end_requested_at = runner.scheduler.loop.time()
        self.jobs: dict[RecordJob, None] = {}
        self.idle, self.idle_or_aborted = asyncio.Event(), asyncio.Event()
        self.pause_reason: PauseReason | None = None
        self.log_end = 0
        self.is_lost = False
        self.topic_id = topic_id
        self.pending_seek: int | None = None
        self.rewinds = 0
        self._scheduler = runner.scheduler
        self._on_capacity = on_capacity
        self._on_failure = on_failure
        self._last_rank = 0
        self.idle.set()
        self.idle_or_aborted.set()

    @property
    def is_stopping(self) -> bool:
        return self.pause_reason == "stopping"

    def enqueue(self, client: KafkaClient, records: list[Record], front: int) -> None:
        """Queue the records that no earlier owner has finished.

        The lowest rank starts first. Ranks rise with the offset, so a partition's oldest record goes first.
        They begin at `front`, the rank that the scheduler has reached, so a quiet partition's record does not
        wait behind another partition's backlog.
        """
        offsets, now = self.commit_state.offsets, self._scheduler.loop.time()
        jobs: list[RecordJob] = []
        rank = max(self._last_rank, front) if self.jobs else front
        is_accepting = not self.is_stopping
        for record, offset in zip(records, map(client.offset_of, records), strict=True):
            if offsets.position is not None and offset < offsets.position:
                self._rewind_to(offset, jobs)
            # Track records that arrive during a stop too, so that no commit passes them.
            if offsets.add(offset) and is_accepting:
                rank += 1
                jobs.append(RecordJob(self, record, offset, rank, now))
        self.commit_state.note_fetch(len(records), Anchor(offset, client.fingerprint_of(record)))
        self.log_end = max(self.log_end, offset + 1)
        if jobs:
            self._last_rank = rank
            self.jobs.update(dict.fromkeys(jobs))
            self.idle.clear()
            self.idle_or_aborted.clear()
            self._scheduler.add(jobs)

    def note_position(self, position: int | None) -> None:
        """Adopt the client's position if nothing is in flight, to follow transaction markers and resets."""
        offsets = self.commit_state.offsets
        will_seek = self.commit_state.unverified is not None or self.pending_seek is not None
        if position is None or offsets or will_seek:
            return
        if offsets.position is not None and position < offsets.position:
            self._rewind_to(position, [])
        offsets.skip_to(position)

    def reset(self, topic_id: bytes, offset: int) -> None:
        """Read a recreated topic from `offset`. The old topic's queued records still run."""
        self._rewind_to(0, [])
        self.commit_state.reset(offset)
        self.topic_id, self.pending_seek = topic_id, offset
        self._on_capacity()

    def stop(self) -> None:
        """Accept no more records, and drop those that are not in a handler now."""
        self.pause_reason = "stopping"
        for job in self.jobs:
            job.may_retry = False
        self._scheduler.cancel(job for job in self.jobs if job.is_waiting)

    def abort(self) -> None:
        """Cancel every handler. Whatever they do from here on, their records are not committed."""
        self.pause_reason = "stopping"
        self.idle_or_aborted.set()
        self._scheduler.cancel(self.jobs)

    def running(self) -> list[RecordJob]:
        leaders = [job for job in list(self.jobs) if not job.is_waiting]
        return [job for leader in leaders for job in leader.batch_jobs]

    def finish(self, job: RecordJob) -> None:
        if job.is_tracked:
            job.is_tracked = False
            self.commit_state.offsets.finish(job.offset)
            self._on_capacity()

    def record_end(self, job: RecordJob, error: BaseException | None) -> None:
        del self.jobs[job]
        if not self.jobs:
            self.idle.set()
            self.idle_or_aborted.set()
        if error is None and not job.cancelled:
            self.finish(job)
        elif error is None or job.task is None:
            pass  # It was cancelled with no error, or is a follower, whose error its batch's leader reports.
        elif job.cancelled:
            self.runner.log_error_after_cancel(job, error)
        else:
            self.stop()  # Before the job releases its key, or the key's next record would start.
            self._on_failure(job.as_failure(error))

    def share_of_other_keys(self) -> float:
        return 1 - _busiest_key(list(self.jobs))[1] / max(1, len(self.jobs))

    def stats(self, last_seen_end: int | None = None) -> PartitionStats:
        jobs, running, committed = list(self.jobs), len(self.running()), self.commit_state.committed
        busiest_key, records = _busiest_key(jobs)
        return PartitionStats(
            topic=self.name.topic,
            partition=self.name.partition,
            committed=None if committed is None else committed.offset,
            lag=self.commit_state.offsets.count_unfinished(max(self.log_end, last_seen_end or 0)),
            running=running,
            queued=max(0, len(jobs) - running),
            oldest_age=self._scheduler.loop.time() - jobs[0].fetched_at if jobs else None,
            paused=self.pause_reason is not None,
            pause_reason=self.pause_reason,
            busiest_key=busiest_key,
            busiest_key_records=records,
        )

    def _rewind_to(self, offset: int, new_jobs: list[RecordJob]) -> None:
        message = "%s: %s went back to offset %d, as its log was cut or made anew."
        logger.warning(message, self._scheduler.subject.label, self.name, offset)
        self.commit_state.rewind_to(offset)
        self.log_end = offset
        self.rewinds += 1
        if offset == 0:
            self.topic_id = None  # Already at the start, so a new topic id must not cause a second rewind.
        for job in *self.jobs, *new_jobs:
            job.is_tracked &= job.offset < offset


class Reporter:
    """Logs what holds a partition back: each kind of warning at most once per `interval` and partition."""

    def __init__(self, label: str, interval: float) -> None:
        self._label = label
        self._interval = interval
        self._warned_at: WeakKeyDictionary[Partition, dict[str, float]] = WeakKeyDictionary()
        self._oldest: WeakKeyDictionary[Partition, tuple[int, float]] = WeakKeyDictionary()

    def check(self, partition: Partition, now: float) -> None:
        oldest = next(iter(partition.jobs), None)
        # Time how long one record stays the oldest. Its age would also flag a long queue that is moving.
        if oldest and self._has_lasted(partition, oldest.offset, now):
            message = "%s: %s has waited another %.3g s for the record at offset %d."
            where = describe(self._label, oldest.user_key)
            logger.warning(message, where, partition.name, self._interval, oldest.offset)
        if partition.pause_reason == "metadata" and oldest and self._is_due(partition, "metadata", now):
            logger.warning(
                "%s: %s is paused, as the metadata of its commit has no room for more records. "
                "It goes on when old records finish. The oldest is at offset %d.",
                describe(self._label, oldest.user_key),
                partition.name,
                oldest.offset,
            )
        elif partition.pause_reason == "max_pending":
            stats = partition.stats()
            is_hot = stats.busiest_key_records > max(1, len(partition.jobs) / 2)
            if is_hot and self._is_due(partition, "hot key", now):
                logger.warning(
                    "%s: %s is paused, as this key has %d of its %d unfinished records and max_pending is "
                    "reached. Its other keys go at this key's pace. Set batch, or raise max_pending.",
                    describe(self._label, stats.busiest_key),
                    partition.name,
                    stats.busiest_key_records,
                    len(partition.jobs),
                )
        if not partition.commit_state.is_complete and self._is_due(partition, "overflow", now):
            message = "%s: the commit for %s has no room for all its finished records. Some may be repeated."
            logger.warning(message, self._label, partition.name)

    def _is_due(self, partition: Partition, kind: str, now: float) -> bool:
        warned_at = self._warned_at.setdefault(partition, {})
        if kind in warned_at and now - warned_at[kind] < self._interval:
            return False
        warned_at[kind] = now
        return True

    def _has_lasted(self, partition: Partition, offset: int, now: float) -> bool:
        oldest, since = self._oldest.get(partition, (None, now))
        has_lasted = oldest == offset and now - since >= self._interval
        if has_lasted or oldest != offset:
            self._oldest[partition] = offset, now
        return has_lasted


def _busiest_key(jobs: list[RecordJob]) -> tuple[Hashable, int]:
    counts = Counter(map(attrgetter("user_key"), jobs))
    del counts[None]
    return counts.most_common(1)[0] if counts else (None, 0)
