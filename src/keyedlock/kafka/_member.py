"""Membership of a consumer group: joining, rebalances, and leaving."""

import asyncio
import dataclasses
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any

from keyedlock._api.events import logger
from keyedlock._pool.runner import Runner
from keyedlock._pool.scheduler import OldestFirst
from keyedlock.kafka._clients.protocol import (
    KafkaClient,
    PartitionName,
    RetriableError,
)
from keyedlock.kafka._committing import COMMIT_SECONDS, Committer
from keyedlock.kafka._fetching import Assignment, Fetcher, wait_with_timeout
from keyedlock.kafka._lease import ConsumerHealth, GroupContact, Lease, lease_clock
from keyedlock.kafka._offsets import CommitState
from keyedlock.kafka._partition import HandlerConfig, Partition, RecordJob
from keyedlock.kafka._reporting import PartitionStats, Reporter, stats_of

_START_GRACE_SECONDS = 2.0  # A `start` that is cancelled while it connects leaks the socket.
_LEAVE_SECONDS = 10.0
_UNWIND_SECONDS = 0.5
_MONITOR_SECONDS = 1.0


class Member:
    """Drives one client from its start to its stop, and is its `RebalanceListener`.

    Attributes:
        error: The first failure, which is what ended the run.
    """

    def __init__(
        self,
        client: KafkaClient,
        config: HandlerConfig,
        runner: Runner,
        ready: OldestFirst,
        *,
        max_pending_bytes: int,
        commit_interval: float,
        revoke_timeout: float,
    ) -> None:
        self.error: BaseException | None = None
        self.scheduler = runner.scheduler
        self._assignment = Assignment(self.scheduler.max_pending, max_pending_bytes)
        self._client = client
        self._config = config
        self._runner = runner
        self._label = self.scheduler.subject.label
        self._revoke_timeout = revoke_timeout
        self._stopping = asyncio.Event()
        self._start_finished = asyncio.Event()
        self._fetcher = Fetcher(self._label, client, self._assignment, ready)
        self._lease = Lease(self._label, client.lease_seconds)
        self._contact = GroupContact(self._label, client.lease_seconds)
        self._committer = Committer(
            self._label,
            client,
            self._assignment,
            self._fetcher,
            self._lease,
            self._contact,
            interval=commit_interval,
            on_warning=self._warn,
            on_failure=self._fail,
        )
        self._has_left = False
        self._failure_timer: asyncio.TimerHandle | None = None

    async def run(self, topics: list[str]) -> None:
        fetching = self._spawn(self._fetch, topics)
        background = [
            self._spawn(self._committer.run),
            self._spawn(self._monitor),
            self._spawn(self._check_topics),
            self._spawn(self._watch_contact, topics[0]),
        ]
        try:
            await self._stopping.wait()
            # The fetcher goes on polling meanwhile, or a long wait would cost us our place in the group.
            await _wait_for_handlers(self._label, self._partitions())
        except asyncio.CancelledError:
            # This task is private, so every task was cancelled, as when `asyncio.run` ends.
            self.abort()
            await self._client.recover_from_cancellation()
            raise
        finally:
            self.abort()
            try:
                await self._committer.commit_finally(self._partitions())
            finally:
                for task in background:
                    task.cancel()
                await wait_with_timeout(self._start_finished, _START_GRACE_SECONDS)
                fetching.cancel()
                await asyncio.wait([fetching, *background])
                await self._leave()
                self._has_left = True

    def stop(self) -> None:
        """Begin a graceful stop."""
        self._stopping.set()
        for partition in self._partitions():
            partition.stop()

    def abort(self) -> None:
        """Stop without waiting for the handlers."""
        self.stop()
        for partition in self._partitions():
            partition.abort()

    def stats(self) -> dict[tuple[str, int], PartitionStats]:
        return {
            (each.name.topic, each.name.partition): stats_of(each, self.scheduler.loop.time())
            for each in sorted(self._partitions(), key=lambda partition: partition.name)
        }

    def health(self) -> ConsumerHealth:
        health = self._contact.health()
        if self.error is not None:
            return dataclasses.replace(health, state="failed", error=self.error)
        if self._stopping.is_set():
            return dataclasses.replace(health, state="stopped" if self._has_left else "stopping", error=None)
        return health

    async def skip(self, name: PartitionName, offset: int) -> None:
        # Park it before anything changes, so that a failure or a cancellation loses nothing.
        if (job := self._job_to_skip(name, offset)) is not None:
            await job.park_as_skipped()
        # It may have finished meanwhile, or got a new job as its batch was split.
        if (job := self._job_to_skip(name, offset)) is not None:
            partition = self._assignment[name]
            await _wait_for_cancelled(self._label, [partition.skip(job)])
            await self._committer.commit_with_retries([partition])

    def _job_to_skip(self, name: PartitionName, offset: int) -> RecordJob | None:
        partition = self._assignment.get(name)
        if partition is None or partition.is_stopping:
            raise ValueError(f"{self._label}: {name} is not assigned to this member. Skip it on its owner.")
        if offset >= (partition.commit_state.offsets.position or 0):
            raise ValueError(
                f"{self._label}: {name}, offset {offset} has not been fetched, so it is not stuck."
            )
        return partition.job_at(offset)

    # Rebalances

    async def assigned(self, names: Collection[PartitionName]) -> Mapping[PartitionName, int]:
        starts = {}
        topic_ids = await self._fetcher.topic_ids.ids_of(names)  # First, to catch any later recreation.
        try:
            commit_states = await self._read_commit_states(names)
        except Exception as error:
            self._fail(error)
            return {}
        for name, commit_state in commit_states.items():
            commit_state.limit_to(self._committer.metadata_limit)
            partition = self._assignment[name] = Partition(
                name,
                commit_state,
                self._client,
                self._config,
                self._runner,
                self._lease,
                topic_id=topic_ids.get(name.topic),
                on_capacity=self._fetcher.capacity_changed.set,
                on_failure=self._fail,
            )
            if self._stopping.is_set():
                partition.stop()
            if commit_state.unverified is not None:
                starts[name] = commit_state.unverified.anchor.offset
            elif commit_state.committed is not None:
                starts[name] = commit_state.committed.offset
        self._lease.note_assignment()
        self._contact.note_assignment()
        self._fetcher.capacity_changed.set()
        return starts

    async def revoked(self, names: Collection[PartitionName], *, lost: bool) -> None:
        partitions = [self._assignment[name] for name in names if name in self._assignment]
        for partition in partitions:
            partition.is_lost = lost
            partition.stop()
        limit = min(self._revoke_timeout, self._client.revoke_limit)
        timer = self.scheduler.loop.call_later(limit, self._abort_after_timeout, partitions, limit)
        try:
            await _wait_for_handlers(self._label, partitions)
            await self._committer.commit_finally(partitions)
        finally:
            timer.cancel()
            for partition in partitions:
                partition.abort()
                self._assignment.pop(partition.name, None)
        if not self._assignment and self._client.reports_empty_assignment:
            self._contact.note_rejoin()

    def connection_failed(self, error: Exception) -> None:
        self._contact.note_error(error)
        self._contact.warn_now_and_then("%s: the client reports %s.", error)

    async def _read_commit_states(self, names: Collection[PartitionName]) -> dict[PartitionName, CommitState]:
        while names and not self._stopping.is_set():
            try:
                async with asyncio.timeout(COMMIT_SECONDS):
                    commits = await self._client.committed(names)
            except (RetriableError, TimeoutError) as error:
                self._warn("%s: reading the group's commits failed with %r. Trying again.", error)
                await wait_with_timeout(self._stopping, 0.2)
            else:
                reads = (self._fetcher.commit_state_for(name, commits.get(name)) for name in names)
                return dict(zip(names, await asyncio.gather(*reads), strict=True))
        return {}

    def _partitions(self) -> list[Partition]:
        return list(self._assignment.values())

    def _abort_after_timeout(self, partitions: list[Partition], waited: float) -> None:
        if running := sum(not job.cancelled for partition in partitions for job in partition.running()):
            logger.warning(
                "%s: cancelling %d records still unfinished after %.3g s. They will be delivered again. "
                "To wait longer, raise revoke_timeout, and the consumer's %s.",
                self._label,
                running,
                waited,
                self._client.revoke_settings,
            )
        for partition in partitions:
            partition.abort()

    # Starting and ending

    def _fail(self, error: BaseException) -> None:
        if self.error is not None:
            logger.error("%s: a further failure while stopping.", self._label, exc_info=error)
            return
        # `run` raises it too, but only after the stop, and perhaps in a task that nobody awaits.
        logger.error("%s has failed, and is stopping.", self._label, exc_info=error)
        self.error = error
        self.stop()
        limit = self._revoke_timeout
        self._failure_timer = self.scheduler.loop.call_later(
            limit, self._abort_after_timeout, self._partitions(), limit
        )

    def _warn(self, message: str, error: Exception) -> None:
        reason = _reason_of(error)
        logger.warning(message, self._label, reason)
        self._contact.note_error(reason)
        if self.scheduler.events is not None:
            self.scheduler.events.failed("error", None, reason)

    def _spawn(self, fn: Callable[..., Coroutine[Any, Any, None]], *args: object) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await fn(*args)
            except Exception as error:
                self._fail(error)

        return asyncio.create_task(guarded(), name=self._label)

    async def _fetch(self, topics: list[str]) -> None:
        try:
            if self._stopping.is_set():
                return
            # The group's timers cannot start before we ask to join, so a quick join needs no commit first.
            self._lease.renew(lease_clock() + self._lease.seconds)
            await self._client.start(topics, self)
        finally:
            self._start_finished.set()
        await self._fetcher.run()

    async def _leave(self) -> None:
        if self._failure_timer is not None:
            self._failure_timer.cancel()
        self._assignment.clear()
        try:
            if not await self._client.stop(_LEAVE_SECONDS):
                logger.warning(
                    "%s: the broker does not answer. Leaving the group without a word.", self._label
                )
        except Exception:
            logger.exception("%s: the consumer did not stop cleanly.", self._label)
        await self.scheduler.drain()

    async def _monitor(self) -> None:
        """Check on a start that hangs, log what holds a partition back, and refresh the lag."""
        reporter = Reporter(self._label)
        while True:
            await asyncio.sleep(_MONITOR_SECONDS)
            if not self._start_finished.is_set():
                self._client.check_start()
            for partition in self._partitions():
                reporter.check(partition, self.scheduler.loop.time())
            if self._contact.health().state != "cut_off":  # The client would log each failed try.
                await self._fetcher.refresh_log_ends()

    async def _check_topics(self) -> None:
        while True:
            await asyncio.sleep(_MONITOR_SECONDS)
            await self._fetcher.topic_ids.check(self._partitions())

    async def _watch_contact(self, topic: str) -> None:
        async def ask_group() -> None:
            """With no partition to commit for, read a commit to learn whether the group answers."""
            if all(partition.is_stopping for partition in self._partitions()):
                try:
                    async with asyncio.timeout(COMMIT_SECONDS):
                        await self._client.committed([PartitionName(topic, 0)])
                except Exception as error:
                    self._contact.note_error(_reason_of(error))
                else:
                    self._contact.note_answer()

        await self._contact.watch(ask_group, asks_while_joining=not self._client.reports_empty_assignment)


def _reason_of(error: Exception) -> BaseException:
    return error.__cause__ if isinstance(error, RetriableError) and error.__cause__ else error


async def _wait_for_handlers(label: str, partitions: Collection[Partition]) -> None:
    """Wait until no handler runs. Handlers that were aborted get only a moment to unwind."""
    for partition in partitions:
        await partition.idle_or_aborted.wait()
    await _wait_for_cancelled(label, [job for partition in partitions for job in partition.jobs])


async def _wait_for_cancelled(label: str, jobs: list[RecordJob]) -> None:
    """Give cancelled handlers a moment to unwind, and warn of those that do not."""
    if tasks := [job.task for job in jobs if job.task is not None]:
        await asyncio.wait(tasks, timeout=_UNWIND_SECONDS)
    for job in jobs:
        if job.task is not None:
            message = "%s: the handler for %s is still running after it was cancelled."
            logger.warning(message, label, job.locate())
