"""Rates, and optionally slots, per key."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, TypeVar, Unpack, cast

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import describe
from keyedlock._api.events import OnEvent
from keyedlock._api.keys import GLOBAL, Global, K, check_key
from keyedlock._api.protocols import Backend
from keyedlock._api.rates import Rate, by_state_id
from keyedlock._api.retry import Retries, check_retry
from keyedlock._api.terms import Limits, OnDeadlock, OnLost, Options, check_per_key
from keyedlock._api.usage import Usage
from keyedlock._jobs.guards import limiter_sources
from keyedlock._jobs.jobs import InlineJob, Job, JobIds, check_job
from keyedlock._jobs.submissions import EnqueuedJob, Submission
from keyedlock._loop.timers import real_monotonic
from keyedlock._primitives.primitive import ANY_GLOBAL, AsyncFunction, Counted, P, T, Ts

J = TypeVar("J", bound=Job)


class Limiter(Counted[K]):
    """Admits a request when all its rates, and its slots, allow it. They are taken together or not at all.

    The other keyword arguments are those of `KeyedLock`.

    Args:
        *rates: Each is a `Window`, `Bucket`, `Quota` or `Reservoir`, or a function from a key to one or
            several of them. It is called on each request, and its newest answer judges all the key's waiters.
        concurrency: The slots of every key, or a function from a key to its slots. `None` is no limit.
        on_lost: By default `"continue"` for a request with no slot and no `max_hold` at any level, and
            otherwise `"cancel"`.
        fallback: A `Semaphore` or `Limiter` in memory, which admits in this one's place while the backend
            cannot be reached. `hold.is_fallback` says so.
    """

    _kind = "Limiter"
    _usage = "limiter()"
    _accepted = frozenset({"timeout", "priority", "weight", "cost", "on_lost", "label"})

    def __init__(
        self,
        *rates: Rate | Callable[[K], Rate | Iterable[Rate]],
        concurrency: int | Callable[[K], int | None] | None = None,
        name: str | None = None,
        backend: Backend | None = None,
        max_waiters: int | None = None,
        max_hold: Duration | None = None,
        on_lost: OnLost | None = None,
        on_event: OnEvent[K] = None,
        on_deadlock: OnDeadlock = "raise",
        within: Counted[Any] | None = None,
        outer_key: Callable[[K], Hashable] | None = None,
        share: int | Callable[[K], int] = 1,
        fallback: Counted[Any] | None = None,
    ) -> None:
        super().__init__(
            name,
            backend,
            max_waiters,
            max_hold,
            on_lost,
            on_event,
            on_deadlock,
            within,
            outer_key,
            share,
            fallback,
        )
        check_per_key(f"{self._label}: concurrency", concurrency)
        for rate in rates:
            check_per_key(f"{self._label}: a rate", rate)
            if isinstance(rate, type) or not callable(rate):
                _check_rate(self._label, rate)
        if concurrency is not None and not callable(concurrency):
            concurrency = checks.count(f"{self._label}: concurrency", concurrency)
        self._rates = rates
        self._concurrency = concurrency
        depends_on_key = any(map(callable, (*rates, concurrency)))
        self._factory.set_limits(
            self._live_limits if depends_on_key else self._limits_of(cast(K, GLOBAL), None)
        )
        self._remember(Limiter, self._label, *rates, concurrency=concurrency, **self._keywords)

    async def run(
        self,
        key: K | Global,
        fn: Callable[[*Ts], Awaitable[T]],
        /,
        *args: *Ts,
        job_id: Hashable | None = None,
        retry: Retries | None = None,
        **options: Unpack[Options],
    ) -> T:
        """As `KeyedLock.run`, cancellation included, with two more options.

        Args:
            job_id: Refuses another job with this id on this key, in any process, until this one ends.
            retry: Runs the function again when it raises. Each attempt queues and pays again.

        Raises:
            Duplicate: `job_id` is taken.
            ExecutionCancelled: `cancel` was called for this job.
        """
        if job_id is None and retry is None:
            return await super().run(key, fn, *args, **options)
        return cast(T, await self._job(InlineJob, key, fn, args, job_id, retry, options).run())

    def submit(
        self,
        key: K | Global,
        fn: Callable[[*Ts], Awaitable[T]],
        /,
        *args: *Ts,
        job_id: Hashable | None = None,
        retry: Retries | None = None,
        **options: Unpack[Options],
    ) -> asyncio.Future[T]:
        """As `KeyedLock.submit`, cancellation included, with the `job_id` and `retry` of `run`.

        Raises:
            Duplicate: This process has a job with that id. If another process has, the future gets the error.
        """
        return self._job(Submission, key, fn, args, job_id, retry, options).enter()

    async def enqueue(
        self,
        key: K | Global,
        fn: Callable[[*Ts], Awaitable[T]],
        /,
        *args: *Ts,
        job_id: Hashable | None = None,
        retry: Retries | None = None,
        **options: Unpack[Options],
    ) -> asyncio.Future[T]:
        """As `KeyedLock.enqueue`, cancellation included, with the `job_id` and `retry` of `run`.

        The place is the first attempt's. A retry queues again.

        Raises:
            Duplicate: `job_id` is taken, in any process.
            ExecutionCancelled: `cancel` was called for this job before it had a place.
        """
        return await self._job(EnqueuedJob, key, fn, args, job_id, retry, options).enqueue()

    def cancel(self, key: K | Global, job_id: Hashable) -> bool:
        """Cancel this process's job with that id, and say whether there was one.

        A submitted job's future is cancelled. A caller of `run` gets `ExecutionCancelled`.
        """
        check_key(self._label, key)
        check_key(self._label, job_id, what="job_id")
        job = self._factory.states.get().extension(JobIds).get((key, job_id))
        if job is not None:
            job.cancel()
        return job is not None

    async def pause(self, key: K | Global, duration: Duration) -> None:
        """Admit nobody on `key`, in any process, for `duration`. A longer pause that is under way stays.

        Cancellation:
            The pause is made all the same.
        """
        check_key(self._label, key)
        seconds = checks.seconds(f"{describe(self._label, key)}: duration", duration, allow_zero=True)
        await self._factory.pause(cast(K, key), seconds)

    async def resume(self, key: K | Global) -> None:
        """End the key's pause, in every process, be it from `pause` or from a `back_off`.

        Cancellation:
            The pause is ended all the same.
        """
        check_key(self._label, key)
        await self._factory.resume(cast(K, key))

    async def reset(self, key: K | Global) -> None:
        """Make the key's rates, its pause and what it has learnt as though it was never used.

        Holders and waiters stay, and so does the level of a `Reservoir` that has no `every`.

        Cancellation:
            The key is reset all the same.
        """
        check_key(self._label, key)
        own_key = cast(K, key)
        await self._factory.reset(own_key, self._factory.limits(own_key))

    async def add(self, key: K | Global, n: int, id: Hashable | None = None) -> None:
        """Add `n` to each of the key's reservoirs. One with an `every` keeps it until its next reset.

        If any process has added to this key with the same `id` in the last day, nothing is added. An id
        follows the rules for keys.

        Cancellation:
            It is added all the same.

        Raises:
            ValueError: The key has no `Reservoir`.
            BackendUnavailable: It was not confirmed. It may yet be added, so repeat it only with an `id`.
        """
        check_key(self._label, key)
        own_key = cast(K, key)
        await self._factory.add(own_key, self._factory.limits(own_key), n, id)

    async def usage(self, key: K = ANY_GLOBAL) -> Usage:
        """Return what the key has left of each of its rates. This spends nothing and stores nothing.

        Cancellation:
            Nothing changes.
        """
        check_key(self._label, key)
        return await self._factory.usage(key, self._factory.limits(key))

    def guard(
        self,
        *,
        key: str | Callable[..., K] | None = None,
        cost: int | str | Callable[..., int] = 1,
        retry: Retries | None = None,
        timeout: Duration | None = None,
        priority: float = 0,
        weight: int = 1,
        on_lost: OnLost | None = None,
        outer_key: Hashable | None = None,
        label: str | None = None,
    ) -> Callable[[AsyncFunction[P, T]], AsyncFunction[P, T]]:
        """As `KeyedLock.guard`. Without `key`, every call uses `GLOBAL`. `cost` can be read as `key` is."""
        options = Options(timeout=timeout, priority=priority, weight=weight, on_lost=on_lost, label=label)
        if outer_key is not None:
            options["outer_key"] = outer_key
        sources = limiter_sources(key, cost, options)
        return self._guard(sources, options, check_retry(f"{self._label}: retry", retry))

    def _live_limits(self, key: K) -> Limits:
        return self._limits_of(key, real_monotonic())

    def _limits_of(self, key: K, asked_at: float | None) -> Limits:
        rates: list[Rate] = []
        for source in self._rates:
            answer = source(key) if callable(source) else source
            for rate in answer if isinstance(answer, Iterable) else (answer,):
                if not isinstance(rate, Rate):
                    _check_rate(describe(self._label, key), rate)
                rates.append(rate)
        return Limits(
            self._slots_for(key, "concurrency", self._concurrency),
            by_state_id(rates),
            self._max_hold,
            asked_at,
        )

    def _job(
        self,
        kind: type[J],
        key: K | Global,
        fn: Any,
        args: tuple[Any, ...],
        job_id: Hashable | None,
        retry: Retries | None,
        options: Options,
    ) -> J:
        retry = check_job(self._label, job_id, retry)
        return kind(self._factory, key, self._terms_to_call(key, fn, options), fn, args, job_id, retry)


def _check_rate(about: str, rate: object) -> None:
    if not isinstance(rate, Rate):
        raise TypeError(f"{about}: a rate must be a Window, Bucket, Quota or Reservoir, not {rate!r}.")
