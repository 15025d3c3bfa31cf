"""What happens to one record: its key, its handler, and the dead letter."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from aiokafka import ConsumerRecord

from keyedlock._core.events import logger
from keyedlock._core.keys import check_key
from keyedlock._pool.attempts import Runner
from keyedlock._pool.scheduler import Job


def locate(record: ConsumerRecord) -> str:
    return f"topic {record.topic!r}, partition {record.partition}, offset {record.offset}"


@dataclass(frozen=True, slots=True)
class Handling:
    """The user's three functions."""

    runner: Runner
    handler: Callable[[ConsumerRecord], Awaitable[object]]
    key: Callable[[ConsumerRecord], Hashable] | None
    dead_letter: Callable[[ConsumerRecord, Exception], Awaitable[object]] | None

    def lane_of(self, record: ConsumerRecord) -> Hashable:
        """Return what the record is ordered by. This runs the user's `key`, so it can raise anything."""
        key = record.key if self.key is None else self.key(record)
        check_key(self.runner.scheduler.label, key, allow_empty=True)
        return None if key is None else (record.topic, record.partition, key)

    async def handle(self, job: Job, record: ConsumerRecord, key_error: Exception | None) -> Any:
        """Return once the record is handled or parked. The job keeps its key until then."""
        try:
            if key_error is not None:
                raise key_error
            await self.runner.run(job, self.handler, (record,))
        except Exception as error:
            scheduler = self.runner.scheduler
            if self.dead_letter is None or job.cancelled or scheduler.loop_is_ending:
                raise
            message = "%s: the record at %s failed with %r, and goes to dead_letter."
            logger.warning(message, scheduler.label, locate(record), error)
            await self.dead_letter(record, error)

    def as_failure(self, job: Job, record: ConsumerRecord, error: BaseException) -> BaseException:
        """Return what `run` should raise for a record that was neither handled nor parked."""
        if isinstance(error, asyncio.CancelledError):
            error = self.runner.interrupted(job)
        error.add_note(f"{self.runner.scheduler.label}: the record at {locate(record)} is not committed.")
        return error
