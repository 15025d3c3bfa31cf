"""The protocol between unique jobs and the stores that keep their claims."""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable


@dataclass(frozen=True, slots=True)
class Record:
    """A stored claim, as it was when it was read.

    Attributes:
        key: The key that is claimed.
        job_id: The job that has it.
        version: Changes whenever the job claims it or starts to run.
        run: The fencing token of the hold that the job last ran under, or 0. That hold may have ended.
        age: Seconds since the job first claimed it.
        unchanged_for: Seconds since `version` changed.
        ttl_left: Seconds until its ttl ends, which is negative afterwards, or `None` without a ttl.
        position: Its sort key in `ClaimStore.page`, which also serves as a cursor.
        is_new: Whether it still has the `version` that it was made with.
    """

    key: Any
    job_id: Any
    version: int
    run: int
    age: float
    unchanged_for: float
    ttl_left: float | None
    position: str
    is_new: bool

    @property
    def is_overdue(self) -> bool:
        """Whether the ttl has ended. The claim has then lapsed, unless its job is running."""
        return self.ttl_left is not None and self.ttl_left <= 0


@dataclass(frozen=True, slots=True)
class Page:
    """Some claims in order.

    Attributes:
        records: The claims.
        cursor: What follows them, or `""` at the end.
        damaged: The stored ids of the claims among them that could not be read.
    """

    records: list[Record]
    cursor: str
    damaged: Sequence[str] = ()


class ClaimStore(Protocol):
    """The claims of one name. Each method is atomic and idempotent.

    A store does not know which holds are live, so it drops an overdue claim only if that has no `run`.
    """

    def take(
        self, key: Hashable, job_id: Hashable, *, ttl: float | None, run: int, ended_run: int
    ) -> asyncio.Future[Record]:
        """Give the job the claim unless another has it, and return the claim, whichever job has it.

        It gives a future, so that a caller who is cancelled can still learn the answer, and needs no task.
        Like any request that does not queue, it fails at once if the server is down.

        Args:
            ttl: Counts from now. `None` removes the ttl, except that with a `run` it leaves it unchanged.
            run: The token of the hold that the job starts to run under, or 0 if it only claims.
            ended_run: A `Record.run` whose hold is known to have ended, or 0.
        """

    async def read(self, key: Hashable) -> Record | None:
        """Return the claim on `key`, if there is one."""

    async def remove(self, key: Hashable, job_id: Hashable, *, version: int = 0, run: int = 0) -> bool:
        """Remove the job's claim if it has the given `version` or `run`. Return whether it was removed."""

    async def page(self, cursor: str, limit: int) -> Page:
        """Return up to `limit` claims after a cursor or a position. `""` is the start.

        The order is pseudo-random. In order of arrival or of key, new claims could keep appearing ahead of
        the cursor, and the reaper would never return to the old ones.
        """

    async def load_cursor(self) -> str:
        """Return where the reaper stopped."""

    async def save_cursor(self, cursor: str) -> None:
        """Note where the reaper stopped."""


@runtime_checkable
class KeepsClaims(Protocol):
    """A backend that can serve `UniqueJobs`."""

    def __keyedlock_claims__(self, name: str) -> ClaimStore:
        """Return the claims of `name`. This does no I/O and needs no loop."""
