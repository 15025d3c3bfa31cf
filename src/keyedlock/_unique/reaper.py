"""Freeing the claims of jobs that no longer exist."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import NO_KEY, BackendError, BackendUnavailable, HoldLost
from keyedlock._api.events import logger
from keyedlock._api.keys import GLOBAL, K
from keyedlock._unique.jobs import UniqueJobs, claims_of
from keyedlock._unique.sweep import Claim, Cycle, Rules, Sweep

_PAUSE_BEFORE_REJOINING = 1.0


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
        self._rules = Rules(
            is_alive,
            checks.seconds(f"{label}: grace", grace, allow_zero=True),
            checks.count(f"{label}: batch", batch),
            checks.seconds(f"{label}: timeout", timeout),
            checks.count(f"{label}: concurrency", concurrency),
        )

    async def run(self) -> NoReturn:
        """Wait to be the fleet's one active reaper, then sweep at once and after every `interval`.

        Run it in every process. An outage is logged and ridden out.

        Cancellation:
            This is how it is stopped. Another process takes over at once.

        Raises:
            Closed: The backend was closed.
        """
        while True:
            try:
                with self._claims.subject.labelling(NO_KEY):
                    await self._hold_office()
            except (HoldLost, BackendUnavailable, BackendError) as error:
                self._report("it is not active for now", error)
            await asyncio.sleep(min(self._interval, _PAUSE_BEFORE_REJOINING))

    async def sweep(self) -> Sweep:
        """Run one cycle now and return its counts. This is safe beside the active reaper.

        Cancellation:
            The checks under way are cancelled. What was freed stays so, and the next cycle starts where this
            one did.

        Raises:
            BackendUnavailable: The backend did not answer in time.
        """
        return await self._sweep(lambda: False)

    async def _hold_office(self) -> None:
        async with self._claims.office(GLOBAL) as hold:
            while not hold.lost:
                await self._sweep_and_log(lambda: hold.lost)
                await asyncio.sleep(self._interval)

    async def _sweep(self, is_deposed: Callable[[], bool]) -> Sweep:
        with self._claims.subject.labelling(NO_KEY):
            return await Cycle(self._claims, self._rules, is_deposed).run()

    async def _sweep_and_log(self, is_deposed: Callable[[], bool]) -> None:
        try:
            sweep = await self._sweep(is_deposed)
        except (BackendUnavailable, BackendError) as error:
            self._report("a cycle failed", error)
        else:
            counts = sweep.examined, sweep.reaped, sweep.kept
            logger.info("%s: examined %d claims, reaped %d and kept %d.", self._label, *counts)

    def _report(self, text: str, error: Exception) -> None:
        logger.warning("%s: %s. %s", self._label, text, error)
        self._claims.note("error", GLOBAL, error)
