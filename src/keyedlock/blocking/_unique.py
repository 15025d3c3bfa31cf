"""Unique jobs for threads."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Generic

import keyedlock
from keyedlock._api.checks import Duration
from keyedlock._api.events import OnEvent
from keyedlock._api.keys import K
from keyedlock._api.protocols import Backend
from keyedlock._unique.jobs import ErrorTypes, claims_of
from keyedlock._unique.running import Running
from keyedlock.blocking._blocks import SyncBlock
from keyedlock.blocking._calls import ask
from keyedlock.blocking._face import Face, OnlyContinue, arguments, check_on_lost, with_linked_docs


@with_linked_docs
class UniqueJobs(Face[keyedlock.UniqueJobs[K]], Generic[K]):
    """[keyedlock.UniqueJobs][] for threads. A `Reaper` for its name, blocking or async, looks after it."""

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
    ) -> None:
        super().__init__(keyedlock.UniqueJobs(**arguments(locals())))
        check_on_lost(self._label, on_lost)

    def __repr__(self) -> str:
        return f"<blocking {self._label}>"

    def claim(self, key: K, job_id: Hashable, *, ttl: Duration | None = None) -> None:
        """As [keyedlock.UniqueJobs.claim][]. If it is interrupted, it may have made the claim."""
        ask(self._label, lambda: self._inner.claim(key, job_id, ttl=ttl))

    def running(
        self, key: K, job_id: Hashable, *, keep_on: ErrorTypes = (), ttl: Duration | None = None
    ) -> AbstractContextManager[Running[K], None]:
        """As [keyedlock.UniqueJobs.running][]. `KeyboardInterrupt` and `SystemExit` keep the claim too.

        If the lease runs out, that only sets `lost` on what the block was given.
        """
        block = self._inner.running(key, job_id, keep_on=keep_on, ttl=ttl)
        return SyncBlock(self._label, block, lambda portal, run: run)

    def release(self, key: K, job_id: Hashable) -> None:
        """As [keyedlock.UniqueJobs.release][]."""
        ask(self._label, lambda: self._inner.release(key, job_id))


def count_as_running(unique: UniqueJobs[K], key: K, job_id: Hashable) -> AbstractContextManager[object, None]:
    """Return a block during which the job cannot start, as if it were already running. It claims nothing."""
    request = claims_of(unique._inner).runs((key, job_id), timeout=0)
    return SyncBlock(unique._label, request, lambda portal, hold: None)


def pass_claim(unique: UniqueJobs[K], key: K, job_id: Hashable, next_id: Hashable, ttl: float | None) -> None:
    """As `Claims.pass_on`."""
    ask(unique._label, lambda: claims_of(unique._inner).pass_on(key, job_id, next_id, ttl))
