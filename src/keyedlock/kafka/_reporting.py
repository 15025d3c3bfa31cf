"""What the user is told of a partition: its statistics, and warnings of what holds it back."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from weakref import WeakKeyDictionary

from keyedlock._api.errors import describe
from keyedlock._api.events import logger
from keyedlock.kafka._lease import Reminders
from keyedlock.kafka._partition import Partition, PauseReason, RecordJob

_MAX_LAG_AGE_SECONDS = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class PartitionStats:
    """One assigned partition, at one moment.

    Attributes:
        topic: The topic's name.
        partition: The partition's number.
        committed: The group's offset, or `None` if it has none yet.
        lag: The records that are not finished, fetched or not. Those not fetched are counted as offsets.
            `None` while it is not known: just after the assignment, or while the broker does not answer.
        running: The records that are in `handler` or `dead_letter` now.
        queued: The records that wait for their key, a worker, the limiter or a retry.
        oldest_age: The seconds since the oldest unfinished record was fetched, or `None` if there is none.
        paused: Whether fetching has stopped for now.
        pause_reason: `"max_pending"` or `"max_pending_bytes"` if there is no room, `"metadata"` if a commit
            could not record more finished records, and `"stopping"` in a rebalance or a stop. `None` if it is
            not paused.
        busiest_key: The key with the most running and queued records, or `None` if no record has one.
        busiest_key_records: How many it has.
    """

    topic: str
    partition: int
    committed: int | None
    lag: int | None
    running: int
    queued: int
    oldest_age: float | None
    paused: bool
    pause_reason: PauseReason | None
    busiest_key: Hashable
    busiest_key_records: int


def stats_of(partition: Partition, now: float) -> PartitionStats:
    """A metrics exporter calls this on its own thread, so each collection is copied before it is read."""
    running, oldest, committed = (
        len(partition.running()),
        partition.oldest(),
        partition.commit_state.committed,
    )
    busiest_key, records = partition.busiest_key()
    log_end = partition.log_end if now - partition.log_end_seen_at <= _MAX_LAG_AGE_SECONDS else None
    return PartitionStats(
        topic=partition.name.topic,
        partition=partition.name.partition,
        committed=None if committed is None else committed.offset,
        lag=partition.commit_state.offsets.count_unfinished(log_end),
        running=running,
        queued=max(0, len(partition.jobs) - running),
        oldest_age=None if oldest is None else now - oldest.fetched_at,
        paused=partition.pause_reason is not None,
        pause_reason=partition.pause_reason,
        busiest_key=busiest_key,
        busiest_key_records=records,
    )


class Reporter:
    """Logs what holds a partition back."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._reminders = Reminders()
        self._oldest: WeakKeyDictionary[Partition, tuple[int, float]] = WeakKeyDictionary()

    def check(self, partition: Partition, now: float) -> None:
        oldest, is_due = partition.oldest(), partial(self._reminders.is_due, partition.name)
        # Time how long one record stays the oldest. Its age would also flag a long queue that is moving.
        if oldest and self._has_lasted(partition, oldest.offset, now):
            message = "%s: %s has waited another %.3g s for %s."
            where = describe(self._label, oldest.user_key)
            logger.warning(message, where, partition.name, self._reminders.interval, _records_of(oldest))
        if partition.pause_reason == "metadata" and oldest and is_due("metadata"):
            logger.warning(
                "%s: %s is paused, as the metadata of its commit has no room for more records. "
                "It goes on when old records finish. The oldest is %s.",
                describe(self._label, oldest.user_key),
                partition.name,
                _records_of(oldest),
            )
        if partition.pause_reason not in (None, "stopping") and oldest:
            key, records = partition.busiest_key()
            if records > max(1, len(partition.jobs) / 2) and is_due("hot key"):
                first = min((job for job in partition.jobs if job.user_key == key), key=attrgetter("offset"))
                # More room is no cure: the key fills that too, and the commit's metadata soon sets a limit.
                logger.warning(
                    "%s: %s is paused, as this key has %d of its %d unfinished records. Its other keys go at "
                    "this key's pace. %s batch to handle more of them in one call, or divide them with a "
                    "finer key=. If the key is stuck, what to skip is %s.",
                    describe(self._label, key),
                    partition.name,
                    records,
                    len(partition.jobs),
                    "Set" if partition.config.batch is None else "Raise",
                    _records_of(first),
                )
        if not partition.commit_state.is_complete and is_due("overflow"):
            message = "%s: the commit for %s has no room for all its finished records. Some may be repeated."
            logger.warning(message, self._label, partition.name)

    def _has_lasted(self, partition: Partition, offset: int, now: float) -> bool:
        oldest, since = self._oldest.get(partition, (None, now))
        has_lasted = oldest == offset and now - since >= self._reminders.interval
        if has_lasted or oldest != offset:
            self._oldest[partition] = offset, now
        return has_lasted


def _records_of(job: RecordJob) -> str:
    """Name what holds things up. In a batch, any of the records may be the one."""
    if not job.followers:
        return f"the record at offset {job.offset}"
    batch = job.batch_jobs
    return f"one of the {len(batch)} records in the batch from offset {job.offset} to {batch[-1].offset}"
