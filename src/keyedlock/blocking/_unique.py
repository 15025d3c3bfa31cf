"""Unique jobs, and their reaper, for threads."""

import contextvars
import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Generic

import keyedlock
from keyedlock import Claim, Sweep
from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.events import OnEvent
from keyedlock._api.keys import K
from keyedlock._api.protocols import Backend
from keyedlock._unique.jobs import ErrorTypes, Running, claims_of
from keyedlock.blocking._calls import PortalCall, Relay, SyncBlock, call, portal_for
from keyedlock.blocking._wrapper import OnlyContinue, SyncWrapper, async_arguments, check_on_lost


class UniqueJobs(SyncWrapper[keyedlock.UniqueJobs[K]], Generic[K]):
    """At most one queued or running job for each key. A `Reaper`, blocking or async, frees dead claims.

    See [keyedlock.UniqueJobs][].
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        on_lost: OnlyContinue = "continue",
        on_event: OnEvent[K] = None,
    ) -> None:
        super().__init__(keyedlock.UniqueJobs(**async_arguments(locals())))
        check_on_lost(self._label, on_lost)

    def __repr__(self) -> str:
        return f"<blocking {self._label}>"

    def claim(self, key: K, job_id: Hashable, *, ttl: Duration | None = None) -> None:
        """Claim `key` for the job, or raise `Duplicate`. If it is interrupted, it undoes itself.

        See [keyedlock.UniqueJobs.claim][].
        """
        claims = claims_of(self._inner)
        claiming = PortalCall(portal_for(self._label), lambda: claims.claim(key, job_id, ttl), claims.undo)
        claiming.result(self._label)

    def running(
        self, key: K, job_id: Hashable, *, keep_on: ErrorTypes = (), ttl: Duration | None = None
    ) -> AbstractContextManager[Running[K], None]:
        """Return a context manager that marks the job as running, and frees its claim at the end.

        The errors in `keep_on` keep the claim, as do `KeyboardInterrupt` and `SystemExit`. If the lease runs
        out, that only sets `lost` on what the block was given.

        See [keyedlock.UniqueJobs.running][].
        """
        block = self._inner.running(key, job_id, keep_on=keep_on, ttl=ttl)
        return SyncBlock(self._label, block, lambda portal, run: run)

    def release(self, key: K, job_id: Hashable) -> None:
        """Free the claim on `key`, if this job has it.

        See [keyedlock.UniqueJobs.release][].
        """
        call(self._label, lambda: self._inner.release(key, job_id))


class Reaper(Generic[K]):
    """Frees the claims of a `blocking.UniqueJobs` whose jobs have died.

    `is_alive` is a plain function. It is called in the thread that calls `run` or `sweep`, for one claim at a
    time, so it may use that thread's database connection. Nothing can interrupt it: give its I/O a timeout.

    See [keyedlock.Reaper][].
    """

    def __init__(
        self,
        unique: UniqueJobs[K],
        is_alive: Callable[[Claim[K]], bool | None],
        *,
        interval: Duration = 600,
        grace: Duration = 10,
        batch: int = 1000,
        timeout: Duration = 10,
    ) -> None:
        if not isinstance(unique, UniqueJobs):
            kind = f"{type(unique).__module__}.{type(unique).__name__}"
            raise TypeError(f"blocking.Reaper needs a keyedlock.blocking.UniqueJobs, not {kind}.")
        self._label = f"Reaper of {unique._label}"
        checks.plain_function(f"{self._label}: is_alive", is_alive)
        self._is_alive = is_alive
        self._new_reaper = functools.partial(
            keyedlock.Reaper,
            unique._inner,
            interval=interval,
            grace=grace,
            batch=batch,
            timeout=timeout,
            concurrency=1,
        )
        self._new_reaper(is_alive)  # Refuse a bad option now, not at the first run.
        self._runs: set[Relay[Claim[K]]] = set()
        self._is_closed = False

    def run(self) -> None:
        """Sweep every `interval`, if no other process is doing so, until `close` or an interruption.

        See [keyedlock.Reaper.run][].
        """
        relay: Relay[Claim[K]] = Relay(self._label, contextvars.Context())
        self._runs.add(relay)
        try:
            if not self._is_closed:
                relay.run(self._asking(relay).run, functools.partial(self._check_claims, relay))
        finally:
            self._runs.discard(relay)

    def sweep(self) -> Sweep:
        """Run one cycle now and return its counts.

        See [keyedlock.Reaper.sweep][].
        """
        relay: Relay[Claim[K]] = Relay(self._label, contextvars.Context())
        relay.run(self._asking(relay).sweep, functools.partial(self._check_claims, relay))
        sweep: Sweep = relay.result
        return sweep

    def close(self) -> None:
        """Make `run` return, in whichever thread it is, so that another process takes over. This is final."""
        self._is_closed = True
        for relay in list(self._runs):
            relay.end()

    def _asking(self, relay: Relay[Claim[K]]) -> keyedlock.Reaper[K]:
        """Return an async reaper that passes each claim to the thread."""

        async def is_alive(claim: Claim[K]) -> Any:
            if isinstance(answer := await relay.ask(claim), Exception):
                raise answer
            return answer

        return self._new_reaper(is_alive)

    def _check_claims(self, relay: Relay[Claim[K]], claim: Claim[K] | None) -> None:
        while claim is not None:
            try:
                answer: object = self._is_alive(claim)
            except Exception as error:
                answer = error
            claim = relay.answer(answer)


def count_as_running(unique: UniqueJobs[K], key: K, job_id: Hashable) -> AbstractContextManager[object, None]:
    """Return a block during which the job cannot start, as if it were already running. It claims nothing."""
    request = claims_of(unique._inner).run_lock((key, job_id), timeout=0)
    return SyncBlock(unique._label, request, lambda portal, hold: None)


def pass_claim(unique: UniqueJobs[K], key: K, job_id: Hashable, next_id: Hashable, ttl: float | None) -> None:
    """As `Claims.transfer`."""
    call(unique._label, lambda: claims_of(unique._inner).transfer(key, job_id, next_id, ttl))


def abandon_claim(
    unique: UniqueJobs[K], key: K, job_id: Hashable, *, was_killed: bool = False, wait: bool = True
) -> None:
    """As `Claims.abandon`. An interruption does not cancel it."""
    abandon = functools.partial(claims_of(unique._inner).abandon, key, job_id, was_killed)
    PortalCall(portal_for(unique._label), abandon).finish(wait)
