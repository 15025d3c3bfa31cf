"""The public face of unique jobs."""

import asyncio
import functools
from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeAlias

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.construction import checked_subject
from keyedlock._api.errors import describe
from keyedlock._api.events import OnEvent, hooks_of
from keyedlock._api.keys import K, check_key
from keyedlock._api.options import check_on_lost
from keyedlock._api.pickling import PickledAsArguments
from keyedlock._api.protocols import Backend
from keyedlock._api.terms import OnLost
from keyedlock._kernel.memory_backend import MemoryBackend
from keyedlock._unique.claims import Claims
from keyedlock._unique.running import Running

ErrorTypes: TypeAlias = type[BaseException] | tuple[type[BaseException], ...]


class UniqueJobs(PickledAsArguments, Generic[K]):
    """One job per key, from enqueue to finish, on any job system. The constructor starts nothing.

    A claim outlives its process. Give it a `ttl`, or run a `Reaper`, so that a dead job's claim is freed.

    Args:
        name: With a `backend` it is required: the same name means the same claims.
        backend: Where the claims live: in memory, on Redis or on PostgreSQL. The default is private memory.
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
            The claim may have been made. Claim again, or release it; otherwise it is an orphan.

        Raises:
            Duplicate: Another job has the claim. The error's `job_id` says which.
            BackendUnavailable: As with cancellation, the claim may have been made.
        """
        self._claims.check(key, job_id)
        await self._claims.take(key, job_id, self._ttl(key, ttl))

    def running(
        self, key: K, job_id: Hashable, *, keep_on: ErrorTypes = (), ttl: Duration | None = None
    ) -> AbstractAsyncContextManager[Running[K], None]:
        """Return the context manager to run a job in, in any process. It frees the claim on exit.

        It takes the claim if nobody has it. While the block lasts, no ttl or reaper frees the claim.
        If the claim cannot be freed, that is logged and the job keeps its result.

        Args:
            keep_on: The errors after which the job will be retried, and so keeps its claim.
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
        return Running(self._claims, key, job_id, kinds, self._ttl(key, ttl))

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
            releasing.add_done_callback(functools.partial(self._report_unheard, key))
            raise
        releasing.result()

    def _ttl(self, key: K, ttl: Duration | None) -> float | None:
        return None if ttl is None else checks.seconds(f"{describe(self._claims.label, key)}: ttl", ttl)

    def _report_unheard(self, key: K, releasing: asyncio.Task[None]) -> None:
        if not releasing.cancelled() and (error := releasing.exception()) is not None:
            self._claims.report(key, "a release was not confirmed", error)


def claims_of(unique: UniqueJobs[Any]) -> Claims:
    """Return the inside of `unique`, for the packages that are built on it."""
    return unique._claims
