"""One partition, from when it is assigned until it is revoked, and its records in flight."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from operator import attrgetter

from keyedlock._core.events import logger
from keyedlock._pool.attempts import Runner
from keyedlock.kafka._bookmark import Bookmark
from keyedlock.kafka._clients.protocol import KafkaClient, PartitionName, Record
from keyedlock.kafka._handling import Handling, RecordJob
from keyedlock.kafka._lease import Lease
from keyedlock.kafka._metadata import Anchor
from keyedlock.kafka._stats import PartitionStats, PauseReason


class Partition:
    """A partition that is revoked and handed back gets a new one, which old handlers cannot touch.

    Attributes:
        settled: Set while no handler runs or will run, and once they were abandoned.
        idle: Set while no handler runs or will run.
        log_end: Where the log ends, as far as we know.
        readable_since: When it was assigned or last seen paused, for as long as its commit is unverified.
        is_lost: Whether the group has given it to someone else without waiting for us.
        topic_id: The id that its topic had before it was read, if that is known.
        restart_at: Where the client has yet to go back to. What it delivers until then is dropped.
        rewinds: How often offsets have come to mean other records.
    """

    def __init__(
        self,
        name: PartitionName,
        bookmark: Bookmark,
        handling: Handling,
        runner: Runner,
        lease: Lease,
        *,
        topic_id: bytes | None,
        on_room: Callable[[], object],
        on_failure: Callable[[BaseException], object],
    ) -> None:
        self.name = name
        self.bookmark = bookmark
        self.handling = handling
        self.runner = runner
        self.lease = lease
        self.readable_since = self.log_end_asked_at = runner.scheduler.loop.time()
        self.jobs: dict[RecordJob, None] = {}
        self.idle, self.settled = asyncio.Event(), asyncio.Event()
        self.pause_reason: PauseReason | None = None
        self.log_end = 0
        self.is_lost = False
        self.topic_id = topic_id
        self.restart_at: int | None = None
        self.rewinds = 0
        self._scheduler = runner.scheduler
        self._on_room = on_room
        self._on_failure = on_failure
        self._last_rank = 0
        self.idle.set()
        self.settled.set()

    @property
    def is_winding_down(self) -> bool:
        return self.pause_reason == "stopping"

    def take(self, client: KafkaClient, records: list[Record], front: int) -> None:
        """Queue the records that no earlier owner has finished.

        Ranks rise with the offset, from the `front` of what has started. So the oldest record of a partition
        goes first, and a partition with one record does not wait for another's backlog.
        """
        offsets, now = self.bookmark.offsets, self._scheduler.loop.time()
        jobs: list[RecordJob] = []
        rank = max(self._last_rank, front) if self.jobs else front
        is_taking = not self.is_winding_down
        for record, offset in zip(records, map(client.offset_of, records), strict=True):
            if offsets.position is not None and offset < offsets.position:
                self._rewind_to(offset, jobs)
            # Records that come too late are tracked all the same, so that no commit passes them.
            if offsets.add(offset) and is_taking:
                rank += 1
                jobs.append(RecordJob(self, record, offset, rank, now))
        self.bookmark.note_fetch(len(records), Anchor(offset, client.fingerprint_of(record)))
        self.log_end = max(self.log_end, offset + 1)
        if jobs:
            self._last_rank = rank
            self.jobs.update(dict.fromkeys(jobs))
            self.idle.clear()
            self.settled.clear()
            self._scheduler.add(jobs)

    def note_position(self, position: int | None) -> None:
        """With nothing in flight, move to where the client is: past a transaction's marker, or a reset."""
        offsets = self.bookmark.offsets
        if position is None or offsets or self.bookmark.unverified is not None or self.restart_at is not None:
            return
        if offsets.position is not None and position < offsets.position:
            self._rewind_to(position, [])
        offsets.skip_to(position)

    def start_over(self, topic_id: bytes, offset: int) -> None:
        """Read a topic that was made anew from `offset`. The old one's queued records still run."""
        self._rewind_to(0, [])
        self.bookmark.start_over(offset)
        self.topic_id, self.restart_at = topic_id, offset
        self._on_room()

    def wind_down(self) -> None:
        """Take no more, and drop every record that is not in a handler now."""
        self.pause_reason = "stopping"
        for job in self.jobs:
            job.may_retry = False
        self._scheduler.cancel(job for job in self.jobs if job.is_waiting)

    def abandon(self) -> None:
        """Cancel every handler. Whatever they do from here on, their records are not committed."""
        self.pause_reason = "stopping"
        self.settled.set()
        self._scheduler.cancel(self.jobs)

    def running(self) -> list[RecordJob]:
        leaders = [job for job in list(self.jobs) if not job.is_waiting]
        return [job for leader in leaders for job in leader.members]

    def finish(self, job: RecordJob) -> None:
        if job.is_tracked:
            job.is_tracked = False
            self.bookmark.offsets.finish(job.offset)
            self._on_room()

    def record_end(self, job: RecordJob, error: BaseException | None) -> None:
        del self.jobs[job]
        if not self.jobs:
            self.idle.set()
            self.settled.set()
        if error is None and not job.cancelled:
            self.finish(job)
        elif error is None or job.task is None:
            pass  # Cancelled with nothing to tell, or a follower, whose leader speaks for it.
        elif job.cancelled:
            self.runner.log_unheard(job, error)
        else:
            self.wind_down()  # Now, while the job has its key, or the key's next record would start.
            self._on_failure(job.as_failure(error))

    def share_of_other_keys(self) -> float:
        return 1 - _busiest_key(list(self.jobs))[1] / max(1, len(self.jobs))

    def stats(self, last_seen_end: int | None = None) -> PartitionStats:
        jobs, running, committed = list(self.jobs), len(self.running()), self.bookmark.committed
        busiest_key, records = _busiest_key(jobs)
        return PartitionStats(
            topic=self.name.topic,
            partition=self.name.partition,
            committed=None if committed is None else committed.offset,
            lag=self.bookmark.offsets.count_unfinished(max(self.log_end, last_seen_end or 0)),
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
        self.bookmark.rewind_to(offset)
        self.log_end = offset
        self.rewinds += 1
        if offset == 0:
            self.topic_id = None  # Nothing is left of the old log, so a new id is no reason to go back again.
        for job in *self.jobs, *new_jobs:
            job.is_tracked &= job.offset < offset


def _busiest_key(jobs: list[RecordJob]) -> tuple[Hashable, int]:
    counts = Counter(map(attrgetter("users_key"), jobs))
    del counts[None]
    return counts.most_common(1)[0] if counts else (None, 0)
