"""Freeing the claims of jobs that no longer exist."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import (
    NO_KEY,
    BackendError,
    BackendUnavailable,
    HoldLost,
    KeyedLockError,
    describe,
    repr_with_key,
)
from keyedlock._api.events import logger
from keyedlock._api.keys import GLOBAL, K, K_co
from keyedlock._loop.cancellation import is_cancelling
from keyedlock._unique.jobs import Claims, UniqueJobs, claims_of
from keyedlock._unique.store import Page, Record

T = TypeVar("T")

_CLEANUP_SECONDS = 1.0
_CLAIMS_PER_LOOP_TURN = 100

_ELECTION_RETRY_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Claim(Generic[K_co]):
    """What `is_alive` is asked about.

    Attributes:
        key: The key that is claimed. From a server, an instance of a subclass comes back plain.
        job_id: The job that has it.
        age: Seconds since the job first claimed it.
    """

    key: K_co
    job_id: Any
    age: float

    __repr__ = repr_with_key


@dataclass(frozen=True, slots=True)
class Sweep:
    """The counts of one cycle.

    Attributes:
        examined: The claims that it looked at, which is `reaped + kept`.
        reaped: Those that it freed.
        kept: Those that it left: alive, running, within `grace`, in doubt, or changed meanwhile.
    """

    examined: int
    reaped: int
    kept: int


@dataclass(frozen=True)
class _ReaperSettings:
    """What a reaper was constructed with."""

    is_alive: Callable[[Claim[Any]], Awaitable[bool | None] | bool | None]
    grace: float
    batch: int
    timeout: float
    concurrency: int


class _Cycle:
    """One sweep over the next page of claims, a few at a time.

    It stops early at the timeout, or if this process is no longer the leader.
    """

    def __init__(
        self, claims: Claims, settings: _ReaperSettings, lost_leadership: Callable[[], bool]
    ) -> None:
        self._claims = claims
        self._settings = settings
        self._lost_leadership = lost_leadership
        self._store = claims.stores.get()
        self._records: list[Record] = []
        self._begun = self._examined = self._reaped = 0
        self._unfinished: set[int] = set()
        self._is_over = False
        self._failure: KeyedLockError | None = None

    async def run(self) -> Sweep:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._settings.timeout
        page = await _with_deadline(deadline, self._next_page())
        self._records = page.records
        if page.records:
            count = min(self._settings.concurrency, len(page.records))
            workers = [self._claims.in_background(self._work()) for _ in range(count)]
            try:
                await asyncio.wait(workers, timeout=deadline - loop.time())
            finally:
                self._is_over = True
                for worker in workers:
                    worker.cancel()
            # This wait has a timeout too, as `is_alive` may ignore its cancellation.
            await asyncio.wait(workers, timeout=_CLEANUP_SECONDS)
        if self._failure is not None:
            raise self._failure
        if not self._lost_leadership():
            save_deadline = max(deadline, loop.time() + _CLEANUP_SECONDS)
            await _with_deadline(save_deadline, self._store.save_cursor(self._cursor(page)))
        return Sweep(self._examined, self._reaped, self._examined - self._reaped)

    async def _next_page(self) -> Page:
        cursor = await self._store.load_cursor()
        page = await self._read_page(cursor)
        if cursor and not page.records and not page.cursor:
            return await self._read_page("")
        return page

    async def _read_page(self, cursor: str) -> Page:
        page = await self._store.page(cursor, self._settings.batch)
        for claim_id in page.damaged:
            logger.warning("Passed over the damaged claim %a.", claim_id)
        return page

    def _cursor(self, page: Page) -> str:
        """Return where the next cycle starts, which is at the first check that the timeout interrupted.

        The first `concurrency` checks are the exception. They had the whole cycle, so one that is unfinished
        hangs, and starting there again would keep the reaper from ever reaching the later claims.
        """
        interrupted = (index for index in self._unfinished if index >= self._settings.concurrency)
        resume_at = min(interrupted, default=max(1, self._begun))
        return page.cursor if resume_at >= len(page.records) else page.records[resume_at - 1].position

    def _may_continue(self) -> bool:
        return not self._is_over and self._failure is None and not self._lost_leadership()

    async def _work(self) -> None:
        while self._begun < len(self._records) and self._may_continue():
            index, self._begun = self._begun, self._begun + 1
            self._unfinished.add(index)
            try:
                await self._examine(self._records[index])
            except KeyedLockError as error:
                self._failure = error
            if not self._is_over:
                self._unfinished.remove(index)
            if index % _CLAIMS_PER_LOOP_TURN == _CLAIMS_PER_LOOP_TURN - 1:
                await asyncio.sleep(0)  # If no check ever suspends, the loop and the timeout would starve.

    async def _examine(self, record: Record) -> None:
        if record.is_overdue and not (record.run and await self._claims.is_running(record)):
            await self._remove(record)  # It has already lapsed, so it is left out of the counts.
            return
        self._examined += 1
        if record.is_overdue or record.unchanged_for < self._settings.grace:
            return
        if record.run and await self._claims.is_running(record):
            return
        if await self._is_dead(record) and await self._remove(record):
            self._reaped += 1
            about = describe(self._claims.label, record.key)
            logger.warning("%s: freed the claim of job %r, which is not alive.", about, record.job_id)
            self._claims.emit("reaped", record.key)

    async def _is_dead(self, record: Record) -> bool:
        try:
            answer = self._settings.is_alive(Claim(record.key, record.job_id, record.age))
            if inspect.isawaitable(answer):
                answer = await answer
            if answer is not None and not isinstance(answer, bool):
                raise TypeError(f"is_alive must return True, False or None, not {type(answer).__name__}.")
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and is_cancelling(asyncio.current_task()):
                raise
            self._claims.report(record.key, "is_alive failed, so the claim is kept", error)
            return False
        return answer is False

    async def _remove(self, record: Record) -> bool:
        if not self._may_continue() or await self._claims.is_running(record):
            return False
        return await self._store.remove(record.key, record.job_id, version=record.version)


async def _with_deadline(deadline: float, step: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout_at(deadline):
            return await step
    except TimeoutError:
        raise BackendUnavailable("the backend did not answer within the reaper's timeout") from None


class Reaper(Generic[K]):
    """Asks your job system about each claim, and frees those whose job is certainly gone.

    Args:
        unique: The claims to look after. Its `on_event` hears of what is reaped, and of errors.
        is_alive: Says whether a claim's job is queued, scheduled, waiting for a retry or running. Only
            `False` frees the claim. `None`, an error or a timeout keeps it, as does a live `running` block.
            A plain function is called on the event loop, so one that waits needs `blocking.Reaper`.
        interval: The pause between two cycles.
        grace: A claim that was made, or whose job started, less than this long ago is kept without asking.
            It must cover the time from `claim` until the job system knows of the job.
        batch: The most claims that one cycle examines. The next goes on from there.
        timeout: The longest that one cycle examines claims for.
        concurrency: How many calls of `is_alive` may be under way at once.
    """

    def __init__(
        self,
        unique: UniqueJobs[K],
        is_alive: Callable[[Claim[K]], Awaitable[bool | None] | bool | None],
        *,
        interval: Duration = 600,
        grace: Duration = 10,
        batch: int = 1000,
        timeout: Duration = 10,
        concurrency: int = 10,
    ) -> None:
        if not isinstance(unique, UniqueJobs):
            kind = type(unique)
            raise TypeError(f"Reaper needs a keyedlock.UniqueJobs, not {kind.__module__}.{kind.__name__}.")
        self._claims = claims = claims_of(unique)
        self._label = label = f"Reaper of {claims.label}"
        checks.function(f"{label}: is_alive", is_alive)
        self._interval = checks.seconds(f"{label}: interval", interval)
        self._settings = _ReaperSettings(
            is_alive,
            checks.seconds(f"{label}: grace", grace, allow_zero=True),
            checks.count(f"{label}: batch", batch),
            checks.seconds(f"{label}: timeout", timeout),
            checks.count(f"{label}: concurrency", concurrency),
        )

    async def run(self) -> NoReturn:
        """Wait to be the fleet's one active reaper, then sweep at once and after every `interval`.

        Run it in every process. An outage is logged, and the reaper goes on after it.

        Cancellation:
            This is how it is stopped. Another process takes over at once.

        Raises:
            Closed: The backend was closed.
        """
        while True:
            try:
                with self._claims.subject.labelling(NO_KEY):
                    await self._lead()
            except (HoldLost, BackendUnavailable, BackendError) as error:
                self._report("it is not active for now", error)
            await asyncio.sleep(min(self._interval, _ELECTION_RETRY_SECONDS))

    async def sweep(self) -> Sweep:
        """Run one cycle now and return its counts. This is safe beside the active reaper.

        Cancellation:
            The checks under way are cancelled. What was freed stays so, and the next cycle starts where this
            one did.

        Raises:
            BackendUnavailable: The backend did not answer in time.
        """
        return await self._sweep(lambda: False)

    async def _lead(self) -> None:
        # A standby waits for as long as it lives. The timeout says so, or the wait would be logged as stuck.
        async with self._claims.leader_lock(GLOBAL, timeout=checks.MAX_SECONDS) as hold:
            while not hold.lost:
                await self._sweep_and_log(lambda: hold.lost)
                await asyncio.sleep(self._interval)

    async def _sweep(self, lost_leadership: Callable[[], bool]) -> Sweep:
        with self._claims.subject.labelling(NO_KEY):
            return await _Cycle(self._claims, self._settings, lost_leadership).run()

    async def _sweep_and_log(self, lost_leadership: Callable[[], bool]) -> None:
        try:
            sweep = await self._sweep(lost_leadership)
        except (BackendUnavailable, BackendError) as error:
            self._report("a cycle failed", error)
        else:
            counts = sweep.examined, sweep.reaped, sweep.kept
            logger.info("%s: examined %d claims, reaped %d and kept %d.", self._label, *counts)

    def _report(self, text: str, error: Exception) -> None:
        logger.warning("%s: %s. %s", self._label, text, error)
        self._claims.emit("error", GLOBAL, error)
