"""One assigned partition: its records in flight, the job that handles each, and what follows its end."""

import asyncio
import contextvars
import copy
import dataclasses
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, TypeAlias, cast

from keyedlock._api import checks
from keyedlock._api.errors import ExecutionCancelled
from keyedlock._api.events import logger
from keyedlock._api.keys import GLOBAL, PLAIN_KEY_TYPES, check_key, check_no_method
from keyedlock._pool.job import PoolJob
from keyedlock._pool.runner import Runner
from keyedlock.kafka._clients.protocol import KafkaClient, PartitionName, Record
from keyedlock.kafka._lease import Lease
from keyedlock.kafka._metadata import Anchor
from keyedlock.kafka._offsets import CommitState

_EARLIER_RECORDS_POLL_SECONDS = 0.02
_MAY_BE_EMPTY = str, bytes, type(None)

PauseReason: TypeAlias = Literal["max_pending", "max_pending_bytes", "metadata", "stopping"]


class KeyFunction:
    """`key` or `limiter_key`. A mistake in how it is wired fails every record, so that must park none."""

    def __init__(self, what: str, fn: Callable[[Record], Hashable]) -> None:
        checks.plain_function(what, fn)
        checks.takes(what, fn, "record")
        self._what = what
        self._fn = fn
        self._gave_a_key = self._gave_a_wrong_type = self._gave_a_method = False

    @property
    def is_miswired(self) -> bool:
        """Whether no record is to blame: it has returned a method, or only types that no key can have."""
        return self._gave_a_method or (self._gave_a_wrong_type and not self._gave_a_key)

    def key_of(self, record: Record) -> Hashable:
        key = self._fn(record)
        if type(key) not in PLAIN_KEY_TYPES:
            try:
                check_no_method(self._what, key)
            except TypeError:
                self._gave_a_method = True
                raise
            try:
                check_key(self._what, key, allow_empty=True)
            except TypeError:
                self._gave_a_wrong_type = True
                raise
        self._gave_a_key |= key is not None
        return key


@dataclass(frozen=True, slots=True)
class HandlerConfig:
    """The user's functions, and how they are called."""

    handler: Callable[[Any], Awaitable[object]]
    key: KeyFunction | None
    limiter_key: KeyFunction | None
    dead_letter: Callable[[Record, Exception], Awaitable[object]] | None
    batch: int | None

    @property
    def is_miswired(self) -> bool:
        return any(each is not None and each.is_miswired for each in (self.key, self.limiter_key))


class RecordJob(PoolJob):
    """Handles one record. With `batch`, it also handles the key's next records, which become its followers.

    Attributes:
        error: Why the record cannot be given to the handler, if it cannot.
        is_skipped: Whether the user has given up on the record.
        is_tracked: Whether its offset still counts as unfinished, and so holds back the commit.
        part_size: If it leads a part of a batch that failed, the number of records in that part. Else 0.
    """

    __slots__ = (
        "error",
        "fetched_at",
        "is_skipped",
        "is_tracked",
        "limiter_key",
        "offset",
        "part_size",
        "partition",
        "rank",
        "record",
        "size",
        "user_key",
    )
    rank: int
    user_key: Hashable

    def __init__(
        self, partition: "Partition", record: Record, offset: int, size: int, rank: int, fetched_at: float
    ) -> None:
        config = partition.config
        self.limiter_key: Hashable = GLOBAL
        own_key, self.error = partition.client.decode(record)
        key = own_key if config.key is None else None
        if self.error is None:
            try:
                if config.key is not None:
                    key = config.key.key_of(record)
                if config.limiter_key is not None:
                    found = config.limiter_key.key_of(record)
                    # A limiter refuses a null or empty key, which a good record may have.
                    self.limiter_key = GLOBAL if isinstance(found, _MAY_BE_EMPTY) and not found else found
            except Exception as error:
                self.error = error
        name = partition.name
        PoolJob.__init__(self, None if key is None else (name.topic, name.partition, key))
        self.user_key = key
        self.partition = partition
        self.record = record
        self.offset = offset
        self.size = size
        self.rank = rank
        self.fetched_at = fetched_at
        self.is_tracked = True
        self.is_skipped = False
        self.part_size = 0

    @property
    def batch_jobs(self) -> list["RecordJob"]:
        """This job and its followers."""
        return [self, *cast("list[RecordJob]", self.followers)]

    @property
    def can_split(self) -> bool:
        """Whether a failure may be another record's fault, so that it is too early to park this one."""
        return bool(self.followers) or self.part_size > 1

    def again(self, part_size: int = 0) -> "RecordJob":
        """Return a new job for the same record."""
        job = copy.copy(self)
        PoolJob.__init__(job, self.key)
        job.part_size = part_size
        return job

    def locate(self) -> str:
        return f"{self.partition.name}, offset {self.offset}"

    def run(self) -> Coroutine[Any, Any, Any]:
        runner, config = self.partition.runner, self.partition.config
        if self.error is not None:
            return self._fail(self.error)
        if self.part_size > 1:  # Split it again at once. A lone record still gets all its attempts.
            runner = dataclasses.replace(runner, retry=None)
        if config.dead_letter is None:
            return runner.run(self, config.handler)
        return runner.run_or_park(self, config.handler, self._park)

    def blocker(self) -> asyncio.Event | None:
        return self.partition.lease.renewal_to_wait_for()

    def arguments(self) -> tuple[Any, ...]:
        batch = self.part_size or self.partition.config.batch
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
        error.add_note(f"{runner.scheduler.subject.label}: the record at {self.locate()} is not committed.")
        return error

    async def park_as_skipped(self) -> None:
        """Give the record to `dead_letter` from the caller's task, as this job's own may be stuck."""
        scheduler, dead_letter = self.partition.runner.scheduler, self.partition.config.dead_letter
        message = f"the record at {self.locate()} is skipped"
        error = scheduler.subject.error(ExecutionCancelled, self.user_key, message)
        error.__cause__ = self.failure_to_retry or self.error
        logger.warning("%s", error)
        if dead_letter is not None:
            if scheduler.events is not None:
                scheduler.events.failed("error", self.user_key, error)
            await dead_letter(self.record, error)

    def _can_batch_with(self, other: "RecordJob") -> bool:
        return other.error is None and other.limiter_key == self.limiter_key

    async def _fail(self, error: Exception) -> None:
        """Park a record that the handler cannot be given, or else end the run at it."""
        partition = self.partition
        if partition.config.dead_letter is not None and not partition.config.is_miswired:
            return await self._park(error)
        # Let the earlier records finish first. The end of the run drops those that are still queued.
        partition.runner.scheduler.release_worker(self)
        while self.is_tracked and partition.commit_state.offsets.safe_offset != self.offset:
            await asyncio.sleep(_EARLIER_RECORDS_POLL_SECONDS)
        await self.wait_until_unblocked()
        raise error

    async def _park(self, error: Exception) -> None:
        """Give the record to `dead_letter`. The key's next record waits for that."""
        runner, dead_letter = self.partition.runner, self.partition.config.dead_letter
        assert dead_letter is not None
        if self.can_split:
            raise error
        if self.blocker() is not None:
            # What cost us the lease may have failed the handler too, and a new owner may have done better.
            self.is_waiting = True
            if not self.may_retry:
                runner.scheduler.cancel([self])
            await self.wait_until_unblocked()
        await runner.park(self, dead_letter, self.record, error, f"the record at {self.locate()}")
        self.partition.finish(self)


class Partition:
    """One partition, from its assignment until it is revoked.

    Each assignment makes a new object, so a handler left from an earlier one cannot affect its commits.

    Attributes:
        idle_or_aborted: Set while it has no job, and by `abort`, though cancelled handlers may still run.
        log_end: Where the log ends, or `None` if we have not heard, or the latest request for it failed.
        log_end_seen_at: When `log_end` was true. `log_end_checked_at` also counts a request in flight.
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
        client: KafkaClient,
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
        self.client = client
        self.config = config
        self.runner = runner
        self.lease = lease
        self.readable_since = self.log_end_checked_at = self.log_end_seen_at = runner.scheduler.loop.time()
        self.jobs: dict[RecordJob, None] = {}
        self.pending_bytes = 0
        self.idle_or_aborted = asyncio.Event()
        self.pause_reason: PauseReason | None = None
        self.log_end: int | None = None
        self.is_lost = False
        self.topic_id = topic_id
        self.pending_seek: int | None = None
        self.rewinds = 0
        self._scheduler = runner.scheduler
        self._on_capacity = on_capacity
        self._on_failure = on_failure
        self._last_rank = 0
        self._context = contextvars.Context()  # The one that its jobs were made in.
        self.idle_or_aborted.set()

    @property
    def is_stopping(self) -> bool:
        return self.pause_reason == "stopping"

    def enqueue(self, records: list[Record], sizes: list[int], front: int) -> None:
        """Queue the records that no earlier owner has finished.

        The lowest rank starts first. Ranks rise with the offset, so a partition's oldest record goes first.
        They begin at `front`, the rank that the scheduler has reached, so a quiet partition's record does not
        wait behind another partition's backlog.
        """
        client, offsets, now = self.client, self.commit_state.offsets, self._scheduler.loop.time()
        jobs: list[RecordJob] = []
        rank = max(self._last_rank, front) if self.jobs else front
        is_accepting = not self.is_stopping
        fingerprint = client.fingerprint_of(records[-1])  # Before its job decodes it.
        for record, offset, size in zip(records, map(client.offset_of, records), sizes, strict=True):
            if offsets.position is not None and offset < offsets.position:
                self._rewind_to(offset, jobs)
            # Track records that arrive during a stop too, so that no commit passes them.
            if offsets.add(offset) and is_accepting:
                rank += 1
                jobs.append(RecordJob(self, record, offset, size, rank, now))
        self.commit_state.note_fetch(len(records), Anchor(offset, fingerprint))
        if (end := client.last_seen_end(self.name)) is not None:
            self.log_end = max(end, offset + 1, self.log_end or 0)
            self.log_end_checked_at = self.log_end_seen_at = now
        if jobs:
            self._last_rank, self._context = rank, contextvars.copy_context()
            self._track(jobs)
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

    def job_at(self, offset: int) -> RecordJob | None:
        """Return the job of a record that has been fetched, or `None` if it is finished."""
        return next((job for job in self.jobs if job.offset == offset and job.is_tracked), None)

    def skip(self, job: RecordJob) -> RecordJob:
        """Count a record as finished, and cancel the job that handles it. Return that job."""
        leader = next((each for each in self.jobs if job in each.followers), job)
        job.is_skipped = True
        self.finish(job)
        self._scheduler.cancel([leader])
        return leader

    def record_end(self, job: RecordJob, error: BaseException | None) -> None:
        if error is None and not job.cancelled:
            self.finish(job)
        elif job.task is None:
            pass  # It never started, or is a follower, which its batch's leader answers for.
        elif job.cancelled or error is None:
            self.runner.log_error_after_cancel(job, error)
            if any(each.is_skipped for each in job.batch_jobs):
                self._run_again([each for each in job.batch_jobs if not each.is_skipped], part_sizes={})
        elif job.can_split and isinstance(error, Exception) and self.runner.may_park(job):
            self._split(job, error)
        else:
            self.stop()  # Before the job releases its key, or the key's next record would start.
            self._on_failure(job.as_failure(error))
        del self.jobs[job]
        self.pending_bytes -= job.size
        if not self.jobs:
            self.idle_or_aborted.set()

    def oldest(self) -> RecordJob | None:
        return min(list(self.jobs), key=attrgetter("rank"), default=None)

    def busiest_key(self) -> tuple[Hashable, int]:
        """Return the key with the most unfinished records, and their number."""
        counts = Counter(map(attrgetter("user_key"), list(self.jobs)))
        del counts[None]
        return counts.most_common(1)[0] if counts else (None, 0)

    def share_of_other_keys(self) -> float:
        return 1 - self.busiest_key()[1] / max(1, len(self.jobs))

    def _track(self, jobs: list[RecordJob]) -> None:
        self.jobs.update(dict.fromkeys(jobs))
        self.pending_bytes += sum(map(attrgetter("size"), jobs))
        self.idle_or_aborted.clear()

    def _split(self, leader: RecordJob, error: Exception) -> None:
        """Run each half of a failed batch on its own, to find the bad record."""
        jobs = leader.batch_jobs
        message = "%s: the batch of %d records from %s failed with %.500r, and is split."
        logger.warning(message, self._scheduler.subject.label, len(jobs), leader.locate(), error)
        half = len(jobs) // 2
        self._run_again(jobs, part_sizes={0: half, half: len(jobs) - half})

    def _run_again(self, ended: list[RecordJob], part_sizes: dict[int, int]) -> None:
        """Queue these records first for their key. `part_sizes` is by the index of each part's leader."""
        if not self.is_stopping:
            jobs = [self._context.run(job.again, part_sizes.get(index, 0)) for index, job in enumerate(ended)]
            self._track(jobs)
            self._scheduler.add_next(jobs)

    def _rewind_to(self, offset: int, new_jobs: list[RecordJob]) -> None:
        message = "%s: %s went back to offset %d, as its log was cut or made anew."
        logger.warning(message, self._scheduler.subject.label, self.name, offset)
        self.commit_state.rewind_to(offset)
        self.log_end = None
        self.rewinds += 1
        if offset == 0:
            self.topic_id = None  # Already at the start, so a new topic id must not cause a second rewind.
        for job in *self.jobs, *new_jobs:
            job.is_tracked &= job.offset < offset
