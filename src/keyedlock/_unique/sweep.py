"""One cycle of the reaper."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from keyedlock._api.errors import BackendUnavailable, KeyedLockError, describe
from keyedlock._api.events import logger
from keyedlock._api.keys import K_co
from keyedlock._loop.cancellation import is_cancelling
from keyedlock._unique.claims import Claims
from keyedlock._unique.store import Page, Record

T = TypeVar("T")

_TIME_TO_WIND_UP = 1.0
_CLAIMS_PER_TURN = 100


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
class Rules:
    """What a reaper was constructed with."""

    is_alive: Callable[[Claim[Any]], Awaitable[bool | None] | bool | None]
    grace: float
    batch: int
    timeout: float
    concurrency: int


class Cycle:
    """Examines the next page of claims, a few at a time, until the time is up or `is_deposed`."""

    def __init__(self, claims: Claims, rules: Rules, is_deposed: Callable[[], bool]) -> None:
        self._claims = claims
        self._rules = rules
        self._is_deposed = is_deposed
        self._store = claims.stores.get()
        self._records: list[Record] = []
        self._begun = self._examined = self._reaped = 0
        self._unfinished: set[int] = set()
        self._is_over = False
        self._failure: KeyedLockError | None = None

    async def run(self) -> Sweep:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._rules.timeout
        page = await _by(deadline, self._next_page())
        self._records = page.records
        if page.records:
            count = min(self._rules.concurrency, len(page.records))
            workers = [self._claims.in_background(self._work()) for _ in range(count)]
            try:
                await asyncio.wait(workers, timeout=deadline - loop.time())
            finally:
                self._is_over = True
                for worker in workers:
                    worker.cancel()
            # Not for ever: a check may ignore its cancellation.
            await asyncio.wait(workers, timeout=_TIME_TO_WIND_UP)
        if self._failure is not None:
            raise self._failure
        if not self._is_deposed():
            by = max(deadline, loop.time() + _TIME_TO_WIND_UP)
            await _by(by, self._store.save_cursor(self._cursor(page)))
        return Sweep(self._examined, self._reaped, self._examined - self._reaped)

    async def _next_page(self) -> Page:
        cursor = await self._store.load_cursor()
        page = await self._store.page(cursor, self._rules.batch)
        if cursor and not page.records and not page.cursor:
            return await self._store.page("", self._rules.batch)
        return page

    def _cursor(self, page: Page) -> str:
        """Go on from the first check that was cut short, unless it had the whole cycle: that one hangs."""
        cut_short = (index for index in self._unfinished if index >= self._rules.concurrency)
        resume_at = min(cut_short, default=max(1, self._begun))
        return page.cursor if resume_at >= len(page.records) else page.records[resume_at - 1].position

    def _may_go_on(self) -> bool:
        return not self._is_over and self._failure is None and not self._is_deposed()

    async def _work(self) -> None:
        while self._begun < len(self._records) and self._may_go_on():
            index, self._begun = self._begun, self._begun + 1
            self._unfinished.add(index)
            try:
                await self._examine(self._records[index])
            except KeyedLockError as error:
                self._failure = error
            if not self._is_over:
                self._unfinished.remove(index)
            if index % _CLAIMS_PER_TURN == _CLAIMS_PER_TURN - 1:
                await asyncio.sleep(0)  # Checks that never wait would hold up the loop, and the deadline.

    async def _examine(self, record: Record) -> None:
        if record.is_overdue and not (record.run and await self._claims.is_running(record)):
            await self._remove(record)  # It has lapsed, so it is no claim and counts for nothing.
            return
        self._examined += 1
        if record.is_overdue or record.unchanged_for < self._rules.grace:
            return
        if record.run and await self._claims.is_running(record):
            return
        if await self._is_dead(record) and await self._remove(record):
            self._reaped += 1
            about = describe(self._claims.label, record.key)
            logger.warning("%s: freed the claim of job %r, which is not alive.", about, record.job_id)
            self._claims.note("reaped", record.key)

    async def _is_dead(self, record: Record) -> bool:
        try:
            answer = self._rules.is_alive(Claim(record.key, record.job_id, record.age))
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
        if not self._may_go_on() or await self._claims.is_running(record):
            return False
        return await self._store.remove(record.key, record.job_id, version=record.version)


async def _by(deadline: float, step: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout_at(deadline):
            return await step
    except TimeoutError:
        raise BackendUnavailable("the backend did not answer within the reaper's timeout") from None
