"""The job that handles one record, or one batch, and parks a record that fails."""

import asyncio
import copy
import dataclasses
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Protocol, cast

from keyedlock._api.errors import ExecutionCancelled
from keyedlock._api.events import logger
from keyedlock._api.keys import GLOBAL
from keyedlock._pool.job import PoolJob
from keyedlock._pool.runner import Runner
from keyedlock.kafka._clients.protocol import PartitionName, Record
from keyedlock.kafka._functions import HandlerConfig
from keyedlock.kafka._lease import Lease
from keyedlock.kafka._offsets import CommitState

_EARLIER_RECORDS_POLL_SECONDS = 0.02
_MAY_BE_EMPTY = str, bytes, type(None)


class JobOwner(Protocol):
    """What a job needs of its partition."""

    name: PartitionName
    commit_state: CommitState
    config: HandlerConfig
    runner: Runner
    lease: Lease
    decode: Callable[[Record], tuple[Hashable, Exception | None]]

    def finish(self, job: "RecordJob") -> None: ...

    def record_end(self, job: "RecordJob", error: BaseException | None) -> None: ...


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
        self, partition: JobOwner, record: Record, offset: int, size: int, rank: int, fetched_at: float
    ) -> None:
        config = partition.config
        self.limiter_key: Hashable = GLOBAL
        own_key, self.error = partition.decode(record)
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
