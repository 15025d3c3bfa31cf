"""`KeyedConsumer`: argument checks, and running and closing as the user sees them."""

import asyncio
import logging
import operator
import re
import sys
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import NO_KEY, Closed, Deadlock, Subject, label_of, needs_extra
from keyedlock._api.events import OnEvent, hooks_of
from keyedlock._api.retry import Retries, check_retry
from keyedlock._loop.cancellation import unwinding
from keyedlock._pool.runner import Runner
from keyedlock._pool.scheduler import OldestFirst, Scheduler
from keyedlock._pool.throttle import AnyLimiter, Throttle, check_limiter
from keyedlock.kafka._clients.protocol import KafkaClient, PartitionName
from keyedlock.kafka._lease import ConsumerHealth
from keyedlock.kafka._member import Member
from keyedlock.kafka._partition import HandlerConfig, KeyFunction
from keyedlock.kafka._reporting import PartitionStats

if TYPE_CHECKING:
    from aiokafka import AIOKafkaConsumer


class KeyedConsumer:
    """Handles a consumer group's records in order for each key, and many keys at once.

    Delivery is at least once. A commit has the offset of its partition's oldest unfinished record, and says
    which later ones are finished, so that those do not run again.

    Args:
        consumer: An aiokafka consumer that is not started yet, with a `group_id` and
            `enable_auto_commit=False`. Or a dict of librdkafka settings with a `"group.id"`, to run on
            confluent-kafka. A record is that client's `ConsumerRecord` or `Message`.
        topics: The topics to subscribe to.
        handler: Awaited with each record, or with a list of them if `batch` is set.
        key: Gives what a record is ordered by within its partition, in place of the record's own key. A key
            of `None` is ordered with nothing. If this raises, the record has failed.
        concurrency: How many handlers may run at once.
        max_pending: How many records may be queued or running.
        max_pending_bytes: How large those may be in all, by their keys, values and headers as bytes. Each
            partition's last record may go over it, so one that is larger still runs.
        batch: The handler gets up to this many of one key's queued records, in order. It never waits to fill
            a batch. A batch that fails is retried whole, and then split until the bad record is alone.
        limiter: Admits each call of the handler, the oldest record first. A record that waits for it takes
            no worker, and goes on waiting while the limiter's backend cannot be reached. A call that
            outlasts its `max_hold` has failed. One whose hold is lost in any other way is made again.
        limiter_key: Gives a record's key of `limiter`. The default is `GLOBAL` for all.
        retry: When to run a failed handler again: a `Retry`, or a list in which the first that matches
            decides. The key's later records wait meanwhile.
        dead_letter: Awaited with each record that failed for good, and its error. The record then counts as
            done. Without one, or if it raises, `run` stops and raises.
        commit_interval: The longest time between commits. There is also one at each rebalance, at the end,
            and whenever the consumer needs proof that it is still in its group.
        revoke_timeout: How long handlers get to finish at a rebalance, or after a failure. At a rebalance
            they get less if the group would stop waiting for this member first.
        on_event: A function, or a sequence of them, that is told of each record's wait and of each attempt.
            One from `otel.metrics()` also exports `health` and the lag.
    """

    def __init__(
        self,
        consumer: "AIOKafkaConsumer | Mapping[str, Any]",
        topics: Iterable[str],
        handler: Callable[[Any], Awaitable[object]],
        *,
        key: Callable[[Any], Hashable] | None = None,
        concurrency: int = 256,
        max_pending: int = 10_000,
        max_pending_bytes: int = 64 * 2**20,
        batch: int | None = None,
        limiter: AnyLimiter | None = None,
        limiter_key: Callable[[Any], Hashable] | None = None,
        retry: Retries | None = None,
        dead_letter: Callable[[Any, Exception], Awaitable[object]] | None = None,
        commit_interval: Duration = 1,
        revoke_timeout: Duration = 10,
        on_event: OnEvent[Any] = None,
    ) -> None:
        client = _client_for(type(self).__name__, consumer)
        label = self._label = label_of(self, client.group)
        subject = self._subject = Subject(label, client.group)
        self._topics = _check_topics(label, topics)
        checks.takes(f"{label}: handler", handler, "record")
        if dead_letter is not None:
            checks.takes(f"{label}: dead_letter", dead_letter, "record", "error")
        if batch is not None:
            batch = checks.count(f"{label}: batch", batch)
        concurrency = checks.count(f"{label}: concurrency", concurrency)
        max_pending = checks.count(f"{label}: max_pending", max_pending)
        max_pending_bytes = checks.count(f"{label}: max_pending_bytes", max_pending_bytes)
        check_limiter(label, limiter, limiter_key)
        retry = check_retry(f"{label}: retry", retry)
        interval = checks.seconds(f"{label}: commit_interval", commit_interval)
        revoke_seconds = checks.seconds(f"{label}: revoke_timeout", revoke_timeout, allow_zero=True)
        hooks = hooks_of(label, on_event)
        config = HandlerConfig(
            handler,
            None if key is None else KeyFunction(f"{label}: key", key),
            None if limiter_key is None else KeyFunction(f"{label}: limiter_key", limiter_key),
            dead_letter,
            batch,
        )

        def make_member(loop: asyncio.AbstractEventLoop) -> Member:
            ready, throttle = OldestFirst(), None
            scheduler = Scheduler(
                loop, subject, ready, hooks, concurrency=concurrency, max_pending=max_pending
            )
            if limiter is not None:
                throttle = Throttle(
                    scheduler, limiter, operator.attrgetter("limiter_key"), retries_limiter_errors=True
                )
            # A record that waited for a silent limiter to confirm its release would hold up its commit.
            runner = Runner(scheduler, retry, throttle, retry_log_level=logging.WARNING, awaits_release=False)
            return Member(
                client,
                config,
                runner,
                ready,
                max_pending_bytes=max_pending_bytes,
                commit_interval=interval,
                revoke_timeout=revoke_seconds,
            )

        self._hooks = hooks
        self._make_member = make_member
        self._member = None if client.loop is None else make_member(client.loop)
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def stats(self) -> dict[tuple[str, int], PartitionStats]:
        """Return a snapshot of each assigned partition, by topic and number. It asks the broker nothing."""
        return {} if self._member is None else self._member.stats()

    def health(self) -> ConsumerHealth:
        """Return whether it is running and in touch with its group. It asks the broker nothing."""
        return ConsumerHealth(state="joining") if self._member is None else self._member.health()

    async def run(self) -> None:
        """Subscribe, start the client and handle records until `aclose`, then stop it.

        Cancellation:
            Handlers are cancelled and awaited, what is finished is committed, and the group is left. A
            second cancellation returns at once and leaves that to finish in the background.

        Raises:
            Exception: What a record that failed for good raised, with a note that says which record it is,
                or an error of the client's. What is safe has been committed.
            Closed: The consumer has run before, or is closed.
        """
        member = self._member_on_this_loop()
        if self._closed or (self._task is not None and self._task.done()):
            raise self._subject.error(Closed, NO_KEY, "it is closed. Build a new one, on a new consumer")
        if self._task is not None:
            raise RuntimeError(f"{self._label} is already running.")
        for hook in self._hooks:
            if hasattr(hook, "watch_consumer"):  # `otel.metrics()`, which reads `health` and `stats`.
                hook.watch_consumer(self, self._subject.name)
        task = self._start(member)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            member.abort()
            with unwinding():
                await asyncio.wait([task])
            raise
        task.result()
        if member.error is not None:
            raise member.error

    async def skip(self, topic: str, partition: int, offset: int) -> None:
        """Give up on a stuck record, and commit. A record that is finished already is left alone.

        It goes to `dead_letter`, if there is one, with an `ExecutionCancelled`. Then it counts as finished,
        and its handler is cancelled. The other records of its batch run again.

        Cancellation:
            Until `dead_letter` has returned, nothing is skipped. After that, the next commit records it.

        Raises:
            ValueError: This member does not have the partition, or has not fetched the record.
            Exception: What `dead_letter` raised. Nothing is skipped.
        """
        for what, number in ("partition", partition), ("offset", offset):
            checks.count(f"{self._label}: {what}", number, minimum=0)
        await self._member_on_this_loop().skip(PartitionName(topic, partition), offset)

    async def aclose(self, timeout: Duration | None = None) -> None:
        """Stop taking records, let the running handlers finish, commit, and leave the group.

        Records that are queued, or wait to be retried, are left for the next consumer. A stop repeats nothing
        unless it times out or its commit fails. A failed commit is logged, and what had finished since the
        one before runs again. Failures are raised by `run`, not here.

        `timeout` is for the handlers. The commit and the leaving follow, and take seconds with no broker.

        Cancellation:
            The stop goes on, with no time limit.

        Raises:
            TimeoutError: Handlers were still running after `timeout`. They have been cancelled and awaited,
                and the rest is committed.
            Deadlock: The caller is a handler.
        """
        limit = checks.timeout_seconds(f"{self._label}: timeout", timeout)
        member = self._member_on_this_loop()
        scheduler = member.scheduler
        if (job := scheduler.current_job()) is not None:
            job.is_to_blame = False  # So that the error parks no record.
            raise self._subject.error(
                Deadlock,
                NO_KEY,
                "aclose inside a handler would wait for that handler. "
                "Call it in a task of its own, and do not await that task in the handler",
            )
        member.stop()
        if self._task is None:
            await asyncio.sleep(0)  # Let a new `run` task start, so that it does not raise `Closed`.
        self._closed = True
        task = self._task or self._start(member)
        try:
            async with asyncio.timeout(None if scheduler.is_idle else limit):
                await scheduler.drain()
        except TimeoutError:
            if scheduler.has_work_left:
                member.abort()
                await asyncio.wait([task])
                raise TimeoutError(f"{self._label}: cancelled the handlers left after {limit} s.") from None
        await asyncio.wait([task])

    def _start(self, member: Member) -> asyncio.Task[None]:
        # A task of its own, so that a cancel scope around `run` cannot also cancel the last commit.
        self._task = asyncio.create_task(member.run(self._topics), name=self._label)
        return self._task

    def _member_on_this_loop(self) -> Member:
        loop = asyncio.get_running_loop()
        if self._member is None:
            self._member = self._make_member(loop)
        if loop is not self._member.scheduler.loop:
            raise RuntimeError(f"{self._label} can be used only on the loop that its consumer was made on.")
        return self._member


def _client_for(kind: str, consumer: Any) -> KafkaClient:
    # Either library may be missing, so an adapter is imported only when it is needed.
    if isinstance(consumer, Mapping):
        with needs_extra("confluent", "confluent_kafka"):
            from keyedlock.kafka._clients.confluent import ConfluentClient
        return ConfluentClient(kind, consumer)
    if "aiokafka" in sys.modules and isinstance(consumer, sys.modules["aiokafka"].AIOKafkaConsumer):
        from keyedlock.kafka._clients.aiokafka import AiokafkaClient

        return AiokafkaClient(kind, consumer)
    raise TypeError(
        f"{kind}: consumer must be an AIOKafkaConsumer, or a dict of settings for confluent-kafka, "
        f"not {type(consumer).__name__}."
    )


def _check_topics(label: str, topics: Iterable[str]) -> list[str]:
    if isinstance(topics, str | bytes) or not isinstance(topics, Iterable):
        raise TypeError(f'{label}: topics must be a list, such as ["orders"], not {type(topics).__name__}.')
    names = list(topics)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{label}: each topic must be a str.")
    if not names:
        raise ValueError(f"{label}: topics must name at least one topic.")
    for name in names:
        # The broker refuses any other name, and the client would go on asking for ever.
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
            raise ValueError(
                f"{label}: topics has {name!r}, which Kafka does not allow. "
                'A name has 1 to 249 ASCII letters, digits, ".", "_" or "-".'
            )
    return names
