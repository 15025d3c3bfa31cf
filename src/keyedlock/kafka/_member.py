"""One consumer's time in its group: fetching, committing, rebalances and leaving."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError

from keyedlock._core.events import logger
from keyedlock.kafka import _internals
from keyedlock.kafka._assignment import Assignment
from keyedlock.kafka._handling import Handling

_POLL_MS = 100
_PAUSED_POLL_SECONDS = 0.02
_COMMIT_SECONDS = 5.0  # aiokafka retries a commit for as long as the broker is away.
_START_GRACE_SECONDS = 2.0  # A `start` that is cancelled while it connects leaks the socket.
_LEAVE_SECONDS = 10.0
_STALL_SECONDS = 60.0

# Asking for no partition means all of them, and aiokafka then throws away what it fetched for paused ones.
_NO_PARTITION = TopicPartition("", -1)


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """Drives one aiokafka consumer from its start to its stop.

    Attributes:
        error: The first failure, which is what ended the run.
    """

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        handling: Handling,
        *,
        max_pending: int,
        commit_interval: float,
        revoke_timeout: float,
    ) -> None:
        self.error: BaseException | None = None
        self.scheduler = handling.runner.scheduler
        self._consumer = consumer
        self._handling = handling
        self._label = self.scheduler.label
        self._max_pending = max_pending
        self._commit_interval = commit_interval
        self._revoke_timeout = revoke_timeout
        self._stopping = asyncio.Event()
        self._start_is_over = asyncio.Event()
        self._room_changed = asyncio.Event()
        self._commit_now = asyncio.Event()
        self._committing = asyncio.Lock()
        self._failure_timer: asyncio.TimerHandle | None = None
        self._assignment = self._assign(())

    async def run(self, topics: list[str]) -> None:
        tasks = [self._spawn(self._fetch, topics), self._spawn(self._commit_regularly)]
        fetcher, committer = tasks
        try:
            await self._stopping.wait()
            # The fetcher goes on polling meanwhile, or a long wait would cost us our place in the group.
            await self._assignment.settled()
        except asyncio.CancelledError:
            # Only the cancelling of all tasks reaches this one. It has also ended the tasks that read
            # aiokafka's connections, so a request on those would wait for its timeout.
            self.abandon()
            await _internals.drop_connections(self._consumer)
            raise
        finally:
            self.abandon()
            try:
                await self._commit(self._assignment)
            finally:
                committer.cancel()
                await _wait(self._start_is_over, _START_GRACE_SECONDS)
                fetcher.cancel()
                await asyncio.wait(tasks)
                await self._leave()

    def stop(self) -> None:
        """Begin a graceful stop."""
        self._stopping.set()
        self._assignment.wind_down()

    def abandon(self) -> None:
        """Stop without waiting for the handlers."""
        self._stopping.set()
        self._assignment.abandon()

    async def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._assignment = self._assign(assigned)
        if self._stopping.is_set():
            self._assignment.wind_down()
        self._room_changed.set()

    async def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        assignment = self._assignment
        assignment.wind_down()
        limit = min(self._revoke_timeout, _internals.group_patience(self._consumer))
        timer = self.scheduler.loop.call_later(limit, self._give_up, assignment, limit)
        try:
            # If the group has moved on without us, the queued records are already someone else's.
            if assignment.unfinished and not await self._commit(assignment, even_unchanged=True):
                assignment.drop_unstarted()
            await assignment.settled()
            await self._commit(assignment)
        finally:
            timer.cancel()
            assignment.abandon()
            self._assignment = self._assign(())

    def _assign(self, partitions: Iterable[TopicPartition]) -> Assignment:
        return Assignment(
            partitions,
            self._handling,
            max_pending=self._max_pending,
            on_room=self._room_changed.set,
            on_failure=self._fail,
        )

    def _give_up(self, assignment: Assignment, waited: float) -> None:
        if assignment.unfinished:
            logger.warning(
                "%s: cancelling %d records still unfinished after %.3g s. They will be delivered again. "
                "To wait longer, raise both revoke_timeout and the consumer's rebalance_timeout_ms.",
                self._label,
                assignment.unfinished,
                waited,
            )
        assignment.abandon()

    def _fail(self, error: BaseException) -> None:
        if self.error is not None:
            logger.error("%s: a further failure while stopping.", self._label, exc_info=error)
            return
        self.error = error
        self.stop()
        limit = self._revoke_timeout
        self._failure_timer = self.scheduler.loop.call_later(limit, self._give_up, self._assignment, limit)

    def _spawn(self, fn: Callable[..., Coroutine[Any, Any, None]], *args: object) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await fn(*args)
            except Exception as error:
                self._fail(error)

        return asyncio.create_task(guarded(), name=self._label)

    async def _leave(self) -> None:
        if self._failure_timer is not None:
            self._failure_timer.cancel()
        stop = asyncio.create_task(self._consumer.stop(), name=self._label)
        await asyncio.wait([stop], timeout=_LEAVE_SECONDS)
        if not stop.done():
            logger.warning("%s: the broker does not answer. Leaving the group without a word.", self._label)
            await _internals.drop_connections(self._consumer)
            await asyncio.wait([stop], timeout=1)
            stop.cancel()
            await asyncio.wait([stop], timeout=1)
        if not stop.done() or stop.cancelled() or stop.exception():
            await _internals.finish_stopping(self._consumer)
        if stop.done() and not stop.cancelled() and stop.exception():
            logger.error("%s: the consumer did not stop cleanly.", self._label, exc_info=stop.exception())
        await self.scheduler.drain()

    # Fetching

    async def _fetch(self, topics: list[str]) -> None:
        try:
            if self._stopping.is_set():
                return
            self._consumer.subscribe(topics, listener=self)
            await self._consumer.start()
        finally:
            self._start_is_over.set()
        while True:
            self._room_changed.clear()
            room = self._pause_full_partitions()
            # A poll that blocks would not notice a paused partition getting room, and must not be cancelled.
            blocks = 0 < len(room) == len(self._assignment.partitions)
            if not await self._poll(room, _POLL_MS if blocks else 0) and not blocks:
                await _wait(self._room_changed, _PAUSED_POLL_SECONDS)

    def _pause_full_partitions(self) -> dict[TopicPartition, int]:
        """Return the room in each of the others."""
        room = self._assignment.room()
        for name, partition in self._assignment.partitions.items():
            if partition.paused != (not room[name]):
                partition.paused = not partition.paused
                (self._consumer.pause if partition.paused else self._consumer.resume)(name)
        return {name: count for name, count in room.items() if count}

    async def _poll(self, room: dict[TopicPartition, int], timeout_ms: int) -> bool:
        try:
            batches = await self._consumer.getmany(
                *room or [_NO_PARTITION], timeout_ms=timeout_ms, max_records=min(room.values(), default=1)
            )
        except BaseException:
            # Records that were read before a deserializer raised are gone, and the positions are past them.
            self._assignment.positions_are_sound = False
            raise
        for name, records in batches.items():
            self._assignment.take(name, records)
            if self._assignment.partitions[name].committed is None:
                # Until a group has an offset, a crash would restart it wherever auto_offset_reset says.
                self._commit_now.set()
        return bool(batches)

    # Committing

    async def _commit_regularly(self) -> None:
        while True:
            await _wait(self._commit_now, self._commit_interval)
            self._commit_now.clear()
            if not self._start_is_over.is_set():
                _internals.check_coordinator(self._consumer)
            self._assignment.report_stalls(_STALL_SECONDS)
            if not await self._commit(self._assignment):
                await asyncio.sleep(min(1, self._commit_interval))

    async def _commit(self, assignment: Assignment, *, even_unchanged: bool = False) -> bool:
        """Commit what is safe, and return whether that worked."""
        try:
            async with asyncio.timeout(_COMMIT_SECONDS), self._committing:
                await self._skip_trailing_gaps(assignment)
                offsets = {
                    name: offset
                    for name, partition in assignment.partitions.items()
                    if (offset := partition.offsets.safe_offset) is not None
                    and (even_unchanged or offset != partition.committed)
                }
                if offsets and assignment is self._assignment:
                    await self._consumer.commit(offsets)
                    for name, offset in offsets.items():
                        assignment.partitions[name].committed = offset
        except Exception as error:
            if isinstance(error, CommitFailedError | IllegalStateError | TimeoutError) or getattr(
                error, "retriable", False
            ):
                logger.warning("%s: a commit failed with %r. Records may be repeated.", self._label, error)
            else:
                self._fail(error)
            return False
        return True

    async def _skip_trailing_gaps(self, assignment: Assignment) -> None:
        for name, partition in assignment.partitions.items():
            if not partition.offsets and assignment is self._assignment:
                # `position` returns without yielding, unless it is not known yet.
                with suppress(TimeoutError):
                    async with asyncio.timeout(0):
                        position = await self._consumer.position(name)
                        if assignment.positions_are_sound:
                            partition.offsets.skip_to(position)


async def _wait(event: asyncio.Event, timeout: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
