"""Unique jobs: the public class, the block that a job runs in, and the operations on claims behind both.

A job runs under a hold on `(key, job_id)`. That hold's lease shows that the job is alive, so there is no
separate heartbeat.

The order of steps keeps the reaper from freeing the claim of a job that is just starting. The job takes its
hold, and then changes the claim's version. The reaper reads the claim, looks for the hold, and then removes
the claim only if its version is unchanged. So it either sees the hold, or its compare-and-swap fails.
"""

import asyncio
import contextvars
import functools
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, Self, TypeAlias

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.construction import checked_subject
from keyedlock._api.errors import (
    AcquireTimeout,
    BackendUnavailable,
    Duplicate,
    HoldLost,
    KeyedLockError,
    Subject,
    describe,
)
from keyedlock._api.events import Event, EventKind, Hooks, OnEvent, emit, hooks_of, logger
from keyedlock._api.hold import Hold
from keyedlock._api.keys import InnerName, K, check_key
from keyedlock._api.pickling import PickledAsArguments
from keyedlock._api.protocols import Backend
from keyedlock._api.retry import find_error
from keyedlock._api.terms import OnLost, check_on_lost
from keyedlock._kernel.memory_backend import MemoryBackend
from keyedlock._loop import overrides
from keyedlock._loop.cancellation import is_being_cancelled, unwinding
from keyedlock._loop.per_loop import USE_A_SERVER_OR_BLOCKING, PerLoop
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import factory_of
from keyedlock._unique.memory_store import MemoryClaims
from keyedlock._unique.store import ClaimStore, KeepsClaims, Record

# The shortest ttl that a server keeps. A claim with it lasts only as long as its job's run.
WHILE_RUNNING = 1e-6

_REMOVAL_RETRY_SECONDS = 1.0
# How long a cancelled `claim` waits to be undone. Its caller may close the backend next.
_UNDO_WAIT_SECONDS = 1.0

ErrorTypes: TypeAlias = type[BaseException] | tuple[type[BaseException], ...]


class _LockSubject(Subject):
    """Makes the inner locks' messages name the user's key and job, or the reaper.

    The run lock's keys are `(key, job_id)`. The leader lock's one key is not a tuple.
    """

    def about(self, key: object) -> str:
        if isinstance(key, tuple):
            return f"{super().about(key[0])}, job {key[1]!r}"
        return f"Reaper of {self.label}"


class Claims:
    """The operations on one name's claims, which `UniqueJobs`, its `running` blocks and its reaper share.

    Attributes:
        run_lock: Held on `(key, job_id)` while that job runs.
        leader_lock: Held by the fleet's one active reaper.
        stores: The claim store, for each event loop.
    """

    def __init__(self, subject: Subject, backend: Backend, on_lost: OnLost, hooks: Hooks) -> None:
        self.subject = subject
        self.label = label = subject.label
        self.name = name = subject.name
        self.backend = backend
        owner = _LockSubject(label, name)
        self.run_lock: KeyedLock[tuple[Hashable, Hashable]] = KeyedLock(
            name=InnerName(f"unique:{name or ''}", owner),
            backend=backend,
            on_lost=on_lost,
            on_event=self._on_hold_event if hooks else None,
        )
        self.leader_lock = KeyedLock[object](name=InnerName(f"reaper:{name or ''}", owner), backend=backend)
        lock_states = factory_of(self.run_lock).states
        self.stores: PerLoop[ClaimStore] = PerLoop(
            label,
            self._start,
            is_shared=lambda store: lock_states.is_shared(),
            remedy=USE_A_SERVER_OR_BLOCKING,
        )
        self._hooks = hooks
        self._background: set[asyncio.Task[Any]] = set()
        self._undoing: dict[tuple[asyncio.AbstractEventLoop, Hashable], asyncio.Task[None]] = {}
        self._open(backend)  # A backend that cannot keep claims is refused now, not at the first job.

    def check(self, key: Hashable, job_id: Hashable) -> None:
        """Raise if the backend in use would refuse `(key, job_id)` as a key of the run lock."""
        check_key(self.label, key)
        check_key(self.label, job_id, what="job_id")
        try:
            factory_of(self.run_lock).states.get().keyspace.rank((key, job_id))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.subject.about(key)}, or its job_id: {error}") from None

    def checked_ttl(self, key: Hashable, ttl: Duration | None) -> float | None:
        return None if ttl is None else checks.seconds(f"{describe(self.label, key)}: ttl", ttl)

    async def claim(self, key: Hashable, job_id: Hashable, ttl: Duration | None) -> Record:
        """As `UniqueJobs.claim`. Return the claim, for `undo`."""
        self.check(key, job_id)
        seconds = self.checked_ttl(key, ttl)
        # Otherwise this call could take over a claim that is being undone, and not know it for a new one.
        while (undoing := self._undoing.get((asyncio.get_running_loop(), key))) is not None:
            await asyncio.wait([undoing])
        return await self.take(key, job_id, seconds)

    async def undo(self, made: Record) -> None:
        """Free a claim whose caller has gone. One that the job already had stays: it may be queued."""
        if made.is_new:
            await self.free(self.stores.get(), made.key, made.job_id, version=made.version)

    async def take(self, key: Hashable, job_id: Hashable, ttl: float | None, run: int = 0) -> Record:
        """Give the job the claim, or raise `Duplicate`. `run` is the fencing token of a job that starts."""
        store, ended_run = self.stores.get(), 0
        try:
            while True:
                taking = store.take(key, job_id, ttl=ttl, run=run, ended_run=ended_run)
                # A job that is cancelled as it starts keeps its claim. Any other claim is undone, and only
                # the store's answer says what there is to undo.
                if not run and not taking.done():
                    try:
                        await _when_done(taking)
                    except asyncio.CancelledError:
                        await self._undo_for_cancelled_caller(taking, key, job_id)
                        raise
                found = await taking
                # The store cannot tell whether the claim's last run has ended. If it has, we say so and try
                # again, in two cases. Another job's overdue claim is ours once its run has ended. And when a
                # job claims again, its old run must be cleared, or that run's late removal would free the
                # new claim.
                run_matters = not run if found.job_id == job_id else found.is_overdue
                if not (found.run and run_matters) or await self.is_running(found):
                    break
                ended_run = found.run
        except KeyedLockError as error:
            raise self.subject.relabel(error, key) from error.__cause__
        if found.job_id != job_id:
            raise self.duplicate(key, found.job_id, "has the claim")
        return found

    async def free(
        self, store: ClaimStore, key: Hashable, job_id: Hashable, *, version: int = 0, run: int = 0
    ) -> None:
        """Remove a claim, with no caller to raise to. The `version` or `run` protects any later claim."""
        await self._see_through(key, functools.partial(store.remove, key, job_id, version=version, run=run))

    async def abandon(self, key: Hashable, job_id: Hashable, was_killed: bool) -> None:
        """End the claim of a job that will not start again, with no caller to raise to.

        A run that is under way keeps the claim until it ends. A killed run seems under way for a lease.
        """
        await self._see_through(key, functools.partial(self.release, key, job_id, spares_run=not was_killed))

    async def _see_through(self, key: Hashable, remove: Callable[[], Awaitable[object]]) -> None:
        try:
            with self.subject.labelling(key):
                await remove()
        except Exception as error:
            self.report(key, "the job has ended, and its claim may remain", error)
            if isinstance(error, BackendUnavailable):
                self.in_background(_retry_through_outage(remove))

    async def _undo_for_cancelled_caller(
        self, taking: Awaitable[Record], key: Hashable, job_id: Hashable
    ) -> None:
        here = asyncio.get_running_loop(), key
        undoing = self._undoing[here] = self.in_background(self._undo_when_taken(taking, key, job_id))
        undoing.add_done_callback(lambda _: self._undoing.pop(here, None))
        with unwinding():
            await asyncio.wait([undoing], timeout=_UNDO_WAIT_SECONDS)

    async def _undo_when_taken(self, taking: Awaitable[Record], key: Hashable, job_id: Hashable) -> None:
        try:
            with self.subject.labelling(key):
                found = await taking
        except Exception as error:
            self.report(key, "a claim was cancelled, and may remain", error)
        else:
            if found.job_id == job_id:
                await self.undo(found)

    async def release(self, key: Hashable, job_id: Hashable, *, spares_run: bool = False) -> None:
        # Remove by version. A removal by job id alone could arrive late, and free the job's next claim.
        store = self.stores.get()
        with self.subject.labelling(key):
            found = await store.read(key)
            if found is None or found.job_id != job_id:
                return
            if spares_run and found.run and await self.is_running(found):
                await store.take(key, job_id, ttl=WHILE_RUNNING, run=0, ended_run=0)
            else:
                await store.remove(key, job_id, version=found.version)

    async def transfer(self, key: Hashable, job_id: Hashable, next_id: Hashable, ttl: float | None) -> None:
        """Give a job's claim to the next job. Call it inside the job's `running` block.

        Between a release and a new claim, a third job could take the key. So this first makes the claim
        overdue, which lets nobody else in while its job still runs. It then takes the claim for the next job,
        by telling the store that the run has ended.
        """
        store = self.stores.get()
        with self.subject.labelling(key):
            found = await store.take(key, job_id, ttl=WHILE_RUNNING, run=0, ended_run=0)
            if found.job_id == job_id:
                await store.take(key, next_id, ttl=ttl, run=0, ended_run=found.run)

    async def is_running(self, record: Record) -> bool:
        return bool((await self.run_lock.status((record.key, record.job_id))).holders)

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start work that must go on if its caller is cancelled."""
        task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def duplicate(self, key: Hashable, job_id: Hashable, text: str) -> Duplicate:
        error = self.subject.error(Duplicate, key, f"job {job_id!r} {text}", job_id=job_id)
        self.emit("rejected", key, error)
        return error

    def report(self, key: Hashable, text: str, error: BaseException) -> None:
        """Log an error that has no caller to go to, and pass it to `on_event`."""
        trace = None if isinstance(error, KeyedLockError) else error
        logger.warning("%s: %s. %r", self.subject.about(key), text, error, exc_info=trace)
        self.emit("error", key, error)

    def emit(self, kind: EventKind, key: Hashable, error: BaseException | None = None) -> None:
        if self._hooks:
            emit(self._hooks, Event(kind, self.name, key, error=error))

    def _start(self, loop: asyncio.AbstractEventLoop) -> ClaimStore:
        return self._open(overrides.resolve(self.backend, self.stores))

    def _open(self, backend: object) -> ClaimStore:
        backend = overrides.unwrapped(backend)
        if isinstance(backend, MemoryBackend):
            return backend.__keyedlock_store__(MemoryClaims, self.name or "")
        if isinstance(backend, KeepsClaims):
            return backend.__keyedlock_claims__(self.name or "")
        raise TypeError(
            f"{self.label}: {type(backend).__name__} cannot keep claims. "
            "Use one of keyedlock's backends, or a StoreBackend."
        )

    def _on_hold_event(self, event: Event[tuple[Hashable, Hashable]]) -> None:
        if event.kind in ("lost", "error") and isinstance(event.error, KeyedLockError):
            self.emit(event.kind, event.key[0], self.subject.relabel(event.error, event.key[0]))


def _when_done(future: asyncio.Future[Any]) -> asyncio.Future[None]:
    """Return a wait for `future` that can be cancelled without it. It costs less than `asyncio.wait`."""
    done = future.get_loop().create_future()
    future.add_done_callback(functools.partial(_wake, done))
    return done


def _wake(done: asyncio.Future[None], _: object) -> None:
    if not done.cancelled():
        done.set_result(None)


async def _retry_through_outage(remove: Callable[[], Awaitable[object]]) -> None:
    while True:
        await asyncio.sleep(_REMOVAL_RETRY_SECONDS)
        try:
            await remove()
        except BackendUnavailable:
            continue
        except KeyedLockError:
            pass  # The backend is closed or refuses. It has been reported that the claim may remain.
        return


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
        self._request = claims.run_lock((key, job_id), timeout=0)
        self._hold: Hold[tuple[Hashable, Hashable]] | None = None
        self._store: ClaimStore | None = None  # Set while the block is open.
        # A weak reference. A `blocking` caller keeps this object, and must not free a task on its own thread.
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
            await self._release_hold(error)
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
            removal = self._claims.free(store, self.key, self.job_id, run=self._hold.fencing_token)
            freeing = self._claims.in_background(removal)
        # Release the hold before waiting for the removal, or its loss could interrupt a finished job.
        await self._release_hold(error)
        if freeing is not None:
            await asyncio.wait([freeing])

    def _is_final(self, error: BaseException) -> bool:
        """Say whether the job failed for good, so that its claim is to be freed.

        A job that was cancelled or lost its hold has not, even if its clean-up raised some other error.
        """
        if not isinstance(error, Exception) or find_error(error, self._keep_on) is not None:
            return False
        return not is_being_cancelled(self._task(), self._cancelling, error)

    async def _release_hold(self, error: BaseException | None) -> None:
        with self._claims.subject.labelling(self.key):
            await self._request.__aexit__(None if error is None else type(error), error, None)


class UniqueJobs(PickledAsArguments, Generic[K]):
    """One job per key, from enqueue to finish, on any job system. The constructor starts nothing.

    A claim outlives its process. Give it a `ttl`, or run a `Reaper`, so that a dead job's claim is freed.

    Args:
        name: With a `backend` it is required: the same name means the same claims.
        backend: Where the claims live. The default is private memory.
        on_lost: What becomes of a `running` block whose lease runs out. `"cancel"` interrupts it, and it
            raises `HoldLost`. `"continue"` only sets its `lost`.
        on_event: Given each `Event`: `rejected` for a duplicate, `lost`, `reaped`, and `error`.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        on_lost: OnLost = "cancel",
        on_event: OnEvent[K] = None,
    ) -> None:
        subject = checked_subject(self, name, backend)
        label, hooks = subject.label, hooks_of(subject.label, on_event)
        on_lost = check_on_lost(f"{label}: on_lost", on_lost)
        self._claims = Claims(subject, MemoryBackend() if backend is None else backend, on_lost, hooks)
        self._remember(UniqueJobs, label, name=name, backend=backend, on_lost=on_lost, on_event=hooks)

    def __repr__(self) -> str:
        return f"<{self._claims.label}>"

    @property
    def name(self) -> str | None:
        """The name given to the constructor."""
        return self._claims.name

    async def claim(self, key: K, job_id: Hashable, *, ttl: Duration | None = None) -> None:
        """Claim `key` for a job, before enqueueing it. Claiming again under the same id sets the `ttl` anew.

        Args:
            job_id: Follows the rules for keys.
            ttl: The claim lapses this long from now, though never while its job is in a `running` block.

        Cancellation:
            A claim that this call made is freed, and one that the job already had stays. The caller waits up
            to a second for that, and it then goes on in the background.

        Raises:
            Duplicate: Another job has the claim. The error's `job_id` says which.
            BackendUnavailable: The claim may have been made. Claim again, or release it.
        """
        await self._claims.claim(key, job_id, ttl)

    def running(
        self, key: K, job_id: Hashable, *, keep_on: ErrorTypes = (), ttl: Duration | None = None
    ) -> AbstractAsyncContextManager[Running[K], None]:
        """Return the context manager to run a job in, in any process. It frees the claim on exit.

        It takes the claim if nobody has it. While the block lasts, no ttl or reaper frees the claim.
        If the claim cannot be freed, that is logged and the job keeps its result.

        Args:
            keep_on: The errors after which the job will be retried, and so keeps its claim. One of
                them anywhere in an `ExceptionGroup` is enough.
            ttl: Sets the claim's ttl anew. Without it the ttl stays, and a claim taken here has none.

        Cancellation:
            The job keeps its claim, even if its clean-up raises, and can run again. Once the block has
            ended, the claim is freed all the same, unless the backend is closed first.

        Raises:
            Duplicate: Another job has the claim, or this one is running: the error's `job_id` says which.
            HoldLost: The lease ran out, and the block was interrupted or never started. The claim is kept.
        """
        label = self._claims.label
        check_key(label, key)
        check_key(label, job_id, what="job_id")
        kinds = keep_on if isinstance(keep_on, tuple) else (keep_on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            about = describe(label, key)
            raise TypeError(
                f"{about}: keep_on must be an exception type or a tuple of them, not {keep_on!r}."
            )
        return Running(self._claims, key, job_id, kinds, self._claims.checked_ttl(key, ttl))

    async def release(self, key: K, job_id: Hashable) -> None:
        """Free the claim if that job has it, as when it could not be enqueued or was deleted from the queue.

        Cancellation:
            Only the wait is cut short. The claim is freed all the same, unless the backend is closed first.
        """
        self._claims.check(key, job_id)
        releasing = self._claims.in_background(self._claims.release(key, job_id))
        try:
            await asyncio.wait([releasing])
        except asyncio.CancelledError:
            releasing.add_done_callback(functools.partial(self._report_failed_release, key))
            raise
        releasing.result()

    def _report_failed_release(self, key: K, releasing: asyncio.Task[None]) -> None:
        if not releasing.cancelled() and (error := releasing.exception()) is not None:
            self._claims.report(key, "a release was not confirmed", error)


def claims_of(unique: UniqueJobs[Any]) -> Claims:
    """Return the `Claims` behind `unique`, for the reaper and for `blocking`."""
    return unique._claims
