"""`KeyedConsumer`: argument checks, and running and closing as the user sees them."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Hashable, Iterable

from aiokafka import AIOKafkaConsumer, ConsumerRecord

from keyedlock._core import checks
from keyedlock._core.cancellation import unwinding
from keyedlock._core.checks import Duration
from keyedlock._core.errors import Closed, Deadlock, label_of
from keyedlock._core.events import logger
from keyedlock._core.retry import Retry, check_retry
from keyedlock._pool.attempts import Runner
from keyedlock._pool.scheduler import Scheduler
from keyedlock.kafka import _internals
from keyedlock.kafka._handling import Handling
from keyedlock.kafka._member import Member


class KeyedConsumer:
    """Handles a consumer group's records in order for each key, and many keys at once.

    Delivery is at least once: an offset is committed only when all before it in its partition are done.

    Args:
        consumer: Not started yet, with a `group_id` and `enable_auto_commit=False`.
        topics: The topics to subscribe to.
        handler: Awaited with each record.
        key: Gives what a record is ordered by within its partition, in place of `record.key`. A key of
            `None` is ordered with nothing. If this raises, the record has failed.
        concurrency: How many handlers may run at once.
        max_pending: How many records may be queued, running, or finished behind an unfinished one.
        retry: When to run a failed handler again. The key's later records wait meanwhile.
        dead_letter: Awaited with a record that failed for good, and its error. The record then counts as
            done. Without one, or if it raises, `run` stops and raises.
        commit_interval: The time between commits. There is also one at each rebalance, and at the end.
        revoke_timeout: How long handlers get to finish at a rebalance, or after a failure. At a rebalance
            they get less if the consumer's `rebalance_timeout_ms` would run out first.
    """

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        topics: Iterable[str],
        handler: Callable[[ConsumerRecord], Awaitable[object]],
        *,
        key: Callable[[ConsumerRecord], Hashable] | None = None,
        concurrency: int = 256,
        max_pending: int = 10_000,
        retry: Retry | None = None,
        dead_letter: Callable[[ConsumerRecord, Exception], Awaitable[object]] | None = None,
        commit_interval: Duration = 1,
        revoke_timeout: Duration = 10,
    ) -> None:
        self._name = _internals.check_consumer(type(self).__name__, consumer)
        label = self._label = label_of(self, self._name)
        self._topics = _check_topics(label, topics)
        checks.function(f"{label}: handler", handler)
        if key is not None:
            checks.plain_function(f"{label}: key", key)
        if dead_letter is not None:
            checks.function(f"{label}: dead_letter", dead_letter)
        max_pending = checks.count(f"{label}: max_pending", max_pending)
        scheduler = Scheduler(
            _internals.loop_of(consumer),
            label=label,
            name=self._name,
            concurrency=checks.count(f"{label}: concurrency", concurrency),
            max_pending=max_pending,
        )
        runner = Runner(scheduler, check_retry(f"{label}: retry", retry), retry_log_level=logging.WARNING)
        self._member = Member(
            consumer,
            Handling(runner, handler, key, dead_letter),
            max_pending=max_pending,
            commit_interval=checks.seconds(f"{label}: commit_interval", commit_interval),
            revoke_timeout=checks.seconds(f"{label}: revoke_timeout", revoke_timeout, allow_zero=True),
        )
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    async def run(self) -> None:
        """Subscribe, start the aiokafka consumer and handle records until `aclose`, then stop it.

        Cancellation:
            Handlers are cancelled and awaited, what is finished is committed, and the group is left. A
            second cancellation returns at once and leaves that to finish in the background.

        Raises:
            Exception: What a record that failed for good raised, with a note that says which record it is,
                or an error of aiokafka's. What is safe has been committed.
            Closed: The consumer has run before, or is closed. An aiokafka consumer cannot be started twice.
        """
        self._check_loop()
        if self._closed or (self._task is not None and self._task.done()):
            raise Closed(f"{self._label} is closed. Build a new one, on a new consumer.", name=self._name)
        if self._task is not None:
            raise RuntimeError(f"{self._label} is already running.")
        task = self._start()
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            self._member.abandon()
            with unwinding():
                await asyncio.wait([task])
            if self._member.error is not None:
                logger.error("%s failed, and was then cancelled.", self._label, exc_info=self._member.error)
            raise
        task.result()
        if self._member.error is not None:
            raise self._member.error

    async def aclose(self, timeout: Duration | None = None) -> None:
        """Stop taking records, let those in progress finish, commit, and leave the group.

        A queued record is dropped, for the next consumer, unless a later one of its partition has started.
        So a stop that does not time out repeats nothing. Failures are raised by `run`, not here.

        Cancellation:
            The stop goes on, with no time limit.

        Raises:
            TimeoutError: Handlers were still running after `timeout`. They have been cancelled and awaited,
                and the rest is committed.
            Deadlock: The caller is a handler.
        """
        limit = checks.timeout_seconds(f"{self._label}: timeout", timeout)
        self._check_loop()
        scheduler = self._member.scheduler
        if scheduler.own_job() is not None:
            raise Deadlock(
                f"{self._label}: aclose inside a handler would wait for that handler. "
                "Call it in a task of its own, and do not await that task in the handler.",
                name=self._name,
            )
        self._member.stop()
        if self._task is None:
            await asyncio.sleep(0)  # A task that was just made for `run` should return, not find us closed.
        self._closed = True
        task = self._task or self._start()
        try:
            async with asyncio.timeout(None if scheduler.is_idle else limit):
                await scheduler.drain()
        except TimeoutError:
            if not scheduler.is_idle:
                self._member.abandon()
                await asyncio.wait([task])
                raise TimeoutError(f"{self._label}: cancelled the handlers left after {limit} s.") from None
        await asyncio.wait([task])

    def _start(self) -> asyncio.Task[None]:
        # A task of its own, so that a cancel scope around `run` cannot also cancel the last commit.
        self._task = asyncio.create_task(self._member.run(self._topics), name=self._label)
        return self._task

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._member.scheduler.loop:
            raise RuntimeError(f"{self._label} can be used only on the loop that its consumer was made on.")


def _check_topics(label: str, topics: Iterable[str]) -> list[str]:
    if isinstance(topics, str | bytes) or not isinstance(topics, Iterable):
        raise TypeError(f'{label}: topics must be a list, such as ["orders"], not {type(topics).__name__}.')
    names = list(topics)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{label}: each topic must be a str.")
    if not names:
        raise ValueError(f"{label}: topics must name at least one topic.")
    for name in names:
        # The broker refuses any other name, and aiokafka would go on asking for ever.
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
            raise ValueError(
                f"{label}: topics has {name!r}, which Kafka does not allow. "
                'A name has 1 to 249 ASCII letters, digits, ".", "_" or "-".'
            )
    return names
