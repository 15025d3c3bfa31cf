"""The block that a job runs in."""

import asyncio
import weakref
from collections.abc import Callable, Hashable
from types import TracebackType
from typing import Any, Generic, Self

from keyedlock._api.errors import AcquireTimeout, BackendUnavailable, HoldLost, KeyedLockError
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._loop.cancellation import is_being_cancelled
from keyedlock._unique.claims import Claims
from keyedlock._unique.store import ClaimStore

_PAUSE_BETWEEN_REMOVALS = 1.0


class Running(Generic[K]):
    """One run of a job.

    Attributes:
        key: The key that the job has claimed.
        job_id: The job's id.
    """

    def __init__(
        self,
        claims: Claims,
        key: K,
        job_id: Hashable,
        keep_on: tuple[type[BaseException], ...],
        ttl: float | None,
    ) -> None:
        self.key = key
        self.job_id = job_id
        self._claims = claims
        self._keep_on = keep_on
        self._ttl = ttl
        self._request = claims.runs((key, job_id), timeout=0)
        self._hold: Hold[tuple[Hashable, Hashable]] | None = None
        self._store: ClaimStore | None = None  # Set while the block is open.
        # Weak, so that a thread which keeps this object is never the one to free a task.
        self._task: Callable[[], asyncio.Task[Any] | None] = lambda: None
        self._cancelling = 0

    @property
    def lost(self) -> bool:
        """Whether this process's lease ran out, so that the job may be running elsewhere too."""
        return self._hold is not None and self._hold.lost

    async def __aenter__(self) -> Self:
        claims = self._claims
        claims.check(self.key, self.job_id)
        store = claims.stores.get()
        if (task := asyncio.current_task()) is not None:
            self._task, self._cancelling = weakref.ref(task), task.cancelling()
        try:
            with claims.subject.labelling(self.key):
                self._hold = hold = await self._request.__aenter__()
        except AcquireTimeout:
            raise claims.duplicate(self.key, self.job_id, "is already running") from None
        try:
            await claims.take(self.key, self.job_id, self._ttl, hold.fencing_token)
            if hold.lost:
                raise claims.subject.error(HoldLost, self.key, "the hold was lost before the job could start")
        except BaseException as error:
            await self._let_go(error)
            raise
        self._store = store
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        store, self._store = self._store, None
        if store is None or self._hold is None:
            return
        freeing = None
        if error is None or self._is_final(error):
            freeing = self._claims.in_background(self._free(store, self._hold.fencing_token))
        # Before any wait, so that a loss can no longer interrupt a job that has finished.
        await self._let_go(error)
        if freeing is not None:
            await asyncio.wait([freeing])

    def _is_final(self, error: BaseException) -> bool:
        """Say whether the job failed for good. Clean-up that raises can hide a cancellation or a loss."""
        if not isinstance(error, Exception) or isinstance(error, self._keep_on):
            return False
        return not is_being_cancelled(self._task(), self._cancelling, error)

    async def _let_go(self, error: BaseException | None) -> None:
        with self._claims.subject.labelling(self.key):
            await self._request.__aexit__(None if error is None else type(error), error, None)

    async def _free(self, store: ClaimStore, run: int) -> None:
        try:
            with self._claims.subject.labelling(self.key):
                await store.remove(self.key, self.job_id, run=run)
        except Exception as error:
            self._claims.report(self.key, "the job has ended, and its claim may remain", error)
            if isinstance(error, BackendUnavailable):
                self._claims.in_background(self._free_after_outage(store, run))

    async def _free_after_outage(self, store: ClaimStore, run: int) -> None:
        """However late it arrives, a removal by `run` cannot free a later claim."""
        while True:
            await asyncio.sleep(_PAUSE_BETWEEN_REMOVALS)
            try:
                await store.remove(self.key, self.job_id, run=run)
            except BackendUnavailable:
                continue
            except KeyedLockError:
                pass  # The backend is closed, or refuses. That the claim may remain was reported.
            return
