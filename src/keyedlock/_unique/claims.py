"""One name's claims, and the holds that say which of their jobs are running.

A job runs under a hold on `(key, job_id)`, so its lease is the only sign of life that is needed. It takes the
hold first and then changes the claim's version. The reaper reads a claim, then looks for the hold,
and removes only that version: a run that starts in between is never missed.
"""

import asyncio
import contextvars
from collections.abc import Coroutine, Hashable
from typing import Any

from keyedlock._api.errors import Duplicate, KeyedLockError, Subject
from keyedlock._api.events import Event, EventKind, Hooks, emit, logger
from keyedlock._api.keys import InnerName, check_key
from keyedlock._api.portable import unwrapped
from keyedlock._api.protocols import Backend
from keyedlock._api.terms import OnLost
from keyedlock._kernel.memory_backend import MemoryBackend
from keyedlock._loop import overrides
from keyedlock._loop.per_loop import USE_A_SERVER_OR_BLOCKING, PerLoop
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import factory_of
from keyedlock._unique.memory_store import MemoryClaims
from keyedlock._unique.store import ClaimStore, KeepsClaims, Record

# The shortest ttl that a server keeps.
_AT_ONCE = 1e-6


class _LockSubject(Subject):
    """Words what the inner locks log, in the user's terms. Only a run's key is a tuple."""

    def about(self, key: object) -> str:
        if isinstance(key, tuple):
            return f"{super().about(key[0])}, job {key[1]!r}"
        return f"Reaper of {self.label}"


class Claims:
    """What `UniqueJobs`, its `running` blocks and its reaper share."""

    def __init__(self, subject: Subject, backend: Backend, on_lost: OnLost, hooks: Hooks) -> None:
        self.subject = subject
        self.label = label = subject.label
        self.name = name = subject.name
        self.backend = backend
        owner = _LockSubject(label, name)
        self.runs: KeyedLock[tuple[Hashable, Hashable]] = KeyedLock(
            name=InnerName(f"unique:{name or ''}", owner),
            backend=backend,
            on_lost=on_lost,
            on_event=self._on_hold_event if hooks else None,
        )
        self.office = KeyedLock[object](name=InnerName(f"reaper:{name or ''}", owner), backend=backend)
        runs = factory_of(self.runs).states
        self.stores: PerLoop[ClaimStore] = PerLoop(
            label, self._start, is_shared=lambda store: runs.is_shared(), remedy=USE_A_SERVER_OR_BLOCKING
        )
        self._hooks = hooks
        self._background: set[asyncio.Task[Any]] = set()
        self._open(backend)  # A backend that cannot keep claims is refused now, not at the first job.

    def check(self, key: Hashable, job_id: Hashable) -> None:
        """Refuse a key or a job id that the backend in use could not run a job under."""
        check_key(self.label, key)
        check_key(self.label, job_id, what="job_id")
        try:
            factory_of(self.runs).states.get().keyspace.rank((key, job_id))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.subject.about(key)}, or its job_id: {error}") from None

    async def take(self, key: Hashable, job_id: Hashable, ttl: float | None, run: int = 0) -> None:
        """Give the job the claim, or raise `Duplicate`."""
        store, ended_run = self.stores.get(), 0
        with self.subject.labelling(key):
            while True:
                found = await store.take(key, job_id, ttl=ttl, run=run, ended_run=ended_run)
                # A run keeps an overdue claim, and its late release would free this job's new one.
                run_matters = not run if found.job_id == job_id else found.is_overdue
                if not (found.run and run_matters) or await self.is_running(found):
                    break
                ended_run = found.run
        if found.job_id != job_id:
            raise self.duplicate(key, found.job_id, "has the claim")

    async def release(self, key: Hashable, job_id: Hashable) -> None:
        # By version, as a request that named only the job could arrive late and free its next claim.
        store = self.stores.get()
        with self.subject.labelling(key):
            found = await store.read(key)
            if found is not None and found.job_id == job_id:
                await store.remove(key, job_id, version=found.version)

    async def pass_on(self, key: Hashable, job_id: Hashable, next_id: Hashable, ttl: float | None) -> None:
        """Give a job's claim to the next job. Call it inside the job's `running` block.

        A release and a new claim would leave a gap for a rival. Instead the claim is made overdue, which
        frees it for nobody while its job runs, and is then taken over as if that run had ended.
        """
        store = self.stores.get()
        with self.subject.labelling(key):
            found = await store.take(key, job_id, ttl=_AT_ONCE, run=0, ended_run=0)
            if found.job_id == job_id:
                await store.take(key, next_id, ttl=ttl, run=0, ended_run=found.run)

    async def is_running(self, record: Record) -> bool:
        return bool((await self.runs.status((record.key, record.job_id))).holders)

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start work that must go on if its caller is cancelled."""
        task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def duplicate(self, key: Hashable, job_id: Hashable, text: str) -> Duplicate:
        error = self.subject.error(Duplicate, key, f"job {job_id!r} {text}", job_id=job_id)
        self.note("rejected", key, error)
        return error

    def report(self, key: Hashable, text: str, error: BaseException) -> None:
        """Log, and tell `on_event` of, an error that no caller is given."""
        trace = None if isinstance(error, KeyedLockError) else error
        logger.warning("%s: %s. %r", self.subject.about(key), text, error, exc_info=trace)
        self.note("error", key, error)

    def note(self, kind: EventKind, key: Hashable, error: BaseException | None = None) -> None:
        if self._hooks:
            emit(self._hooks, Event(kind, self.name, key, error=error))

    def _start(self, loop: asyncio.AbstractEventLoop) -> ClaimStore:
        return self._open(overrides.resolve(self.backend, self.stores))

    def _open(self, backend: object) -> ClaimStore:
        backend = unwrapped(backend)
        if isinstance(backend, MemoryBackend):
            return backend.__keyedlock_store__(MemoryClaims, self.name or "")
        if isinstance(backend, KeepsClaims):
            return backend.__keyedlock_claims__(self.name or "")
        raise TypeError(
            f"{self.label}: {type(backend).__name__} cannot keep claims. "
            "Use a MemoryBackend, a RedisBackend or a PostgresBackend."
        )

    def _on_hold_event(self, event: Event[tuple[Hashable, Hashable]]) -> None:
        if event.kind in ("lost", "error") and isinstance(event.error, KeyedLockError):
            self.note(event.kind, event.key[0], self.subject.relabel(event.error, event.key[0]))
