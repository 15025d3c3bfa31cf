"""What happens to a record: its keys, its batch, its handler, and the dead letter."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, cast

from keyedlock._core.errors import KeyedLockError
from keyedlock._core.events import logger
from keyedlock._core.keys import GLOBAL, PLAIN_KEY_TYPES, check_key
from keyedlock._pool.attempts import Runner
from keyedlock._pool.job import PoolJob
from keyedlock.kafka._clients.protocol import PartitionName, Record
from keyedlock.kafka._lease import Lease


@dataclass(frozen=True, slots=True)
class Handling:
    """The user's functions, and how they are called."""

    label: str
    handler: Callable[[Any], Awaitable[object]]
    key: Callable[[Record], Hashable]
    limiter_key: Callable[[Record], Hashable] | None
    dead_letter: Callable[[Record, Exception], Awaitable[object]] | None
    batch: int | None


class RecordOwner(Protocol):
    """The partition, as its records' jobs see it."""

    name: PartitionName
    handling: Handling
    runner: Runner
    lease: Lease

    def finish(self, job: "RecordJob") -> None: ...

    def record_end(self, job: "RecordJob", error: BaseException | None) -> None: ...


class RecordJob(PoolJob):
    """One record. With `batch`, the first of a key takes those after it along as its followers.

    Attributes:
        is_tracked: Whether the commit still waits for it.
    """

    __slots__ = (
        "_key_error",
        "fetched_at",
        "is_tracked",
        "limiter_key",
        "offset",
        "owner",
        "rank",
        "record",
        "users_key",
    )
    rank: int
    users_key: Hashable

    def __init__(self, owner: RecordOwner, record: Record, offset: int, rank: int, fetched_at: float) -> None:
        handling = owner.handling
        self._key_error = lane = None
        self.limiter_key: Hashable = GLOBAL
        try:
            key = handling.key(record)
            if type(key) not in PLAIN_KEY_TYPES:
                check_key(handling.label, key, allow_empty=True)
            lane = None if key is None else (owner.name.topic, owner.name.partition, key)
            if handling.limiter_key is not None:
                self.limiter_key = handling.limiter_key(record)
                check_key(f"{handling.label}: limiter_key", self.limiter_key)
        except Exception as error:
            self._key_error = error
        PoolJob.__init__(self, lane)
        self.users_key = None if lane is None else key
        self.owner = owner
        self.record = record
        self.offset = offset
        self.rank = rank
        self.fetched_at = fetched_at
        self.is_tracked = True

    @property
    def members(self) -> list["RecordJob"]:
        """This job and its followers."""
        return [self, *cast("list[RecordJob]", self.followers)]

    def locate(self) -> str:
        return f"{self.owner.name}, offset {self.offset}"

    def run(self) -> Coroutine[Any, Any, Any]:
        handling = self.owner.handling
        if handling.dead_letter is None and self._key_error is None:
            return self.owner.runner.run(self, handling.handler)
        return self._handle_or_park()

    def held_up(self) -> asyncio.Event | None:
        return self.owner.lease.renewal_to_wait_for()

    def arguments(self) -> tuple[Any, ...]:
        batch = self.owner.handling.batch
        if batch is None:
            return (self.record,)
        if self.followers == ():  # Only before the first attempt, so that a retry gets the same batch.
            self.owner.runner.scheduler.take_followers(self, batch - 1, self._can_lead)
        return ([job.record for job in self.members],)

    def end(self, value: Any, error: BaseException | None) -> None:
        self.owner.record_end(self, error)

    def as_failure(self, error: BaseException) -> BaseException:
        """Return what `run` should raise for a record that was neither handled nor parked."""
        runner = self.owner.runner
        if isinstance(error, asyncio.CancelledError):
            error = runner.interrupted(self)
        first = next((job for job in self.members if job.is_tracked), self)
        error.add_note(f"{runner.scheduler.subject.label}: the record at {first.locate()} is not committed.")
        return error

    def _can_lead(self, other: "RecordJob") -> bool:
        return other._key_error is None and other.limiter_key == self.limiter_key

    async def _handle_or_park(self) -> None:
        """The job keeps its key until its records are handled or parked."""
        runner, handling = self.owner.runner, self.owner.handling
        scheduler = runner.scheduler
        try:
            if self._key_error is not None:
                await self.until_it_may_begin()
                raise self._key_error
            await runner.run(self, handling.handler)
        except Exception as error:
            # A limiter that is closed or broken would otherwise send the whole topic to `dead_letter`.
            is_limiters = (
                self.is_waiting and isinstance(error, KeyedLockError) and error is not self._key_error
            )
            if is_limiters and not isinstance(error, ValueError):
                raise
            if handling.dead_letter is None or self.cancelled or scheduler.loop_is_ending:
                raise
            await scheduler.step_back(self)
            self.is_waiting = False
            for job in self.members:
                message = "%s: the record at %s failed with %r, and goes to dead_letter."
                logger.warning(message, scheduler.subject.label, job.locate(), error)
                if scheduler.events is not None:
                    scheduler.events.failed("error", job.users_key, error)
                await handling.dead_letter(job.record, error)
                if self.cancelled:
                    raise asyncio.CancelledError from None
                self.owner.finish(job)
