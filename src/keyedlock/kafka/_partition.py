"""One assigned partition: its records in flight, and what becomes of each when its job ends."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Literal, TypeAlias

from keyedlock._api.events import logger
from keyedlock._pool.runner import Runner
from keyedlock.kafka._clients.protocol import KafkaClient, PartitionName, Record
from keyedlock.kafka._functions import HandlerConfig
from keyedlock.kafka._job import RecordJob
from keyedlock.kafka._lease import Lease
from keyedlock.kafka._metadata import Anchor
from keyedlock.kafka._offsets import CommitState

PauseReason: TypeAlias = Literal["max_pending", "max_pending_bytes", "metadata", "stopping"]


class Partition:
    """One partition, from its assignment until it is revoked.

    Each assignment makes a new object, so a handler left from an earlier one cannot affect its commits.

    Attributes:
        idle: Set while it has no running or queued job.
        idle_or_aborted: Like `idle`, but also set by `abort`, while the cancelled handlers may still run.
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
        self.decode = client.decode
        self.config = config
        self.runner = runner
        self.lease = lease
        self.readable_since = self.log_end_checked_at = self.log_end_seen_at = runner.scheduler.loop.time()
        self.jobs: dict[RecordJob, None] = {}
        self.pending_bytes = 0
        self.idle, self.idle_or_aborted = asyncio.Event(), asyncio.Event()
        self.pause_reason: PauseReason | None = None
        self.log_end: int | None = None
        self.is_lost = False
        self.topic_id = topic_id
        self.pending_seek: int | None = None
        self.rewinds = 0
        self._client = client
        self._scheduler = runner.scheduler
        self._on_capacity = on_capacity
        self._on_failure = on_failure
        self._last_rank = 0
        self._context = contextvars.Context()  # The one that its jobs were made in.
        self.idle.set()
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
        client, offsets, now = self._client, self.commit_state.offsets, self._scheduler.loop.time()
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
            self.idle.set()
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
        self.idle.clear()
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
