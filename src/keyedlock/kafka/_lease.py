"""The time until which the group cannot have dropped this member. Records start only before then."""

import asyncio
import functools
import math
import sys
import time

from keyedlock._api.events import logger

_RENEW_AFTER = 1 / 3  # Of the lease, which leaves time to try again.
_FIRST_COMMIT_SECONDS = 1.0
_WARN_EVERY_SECONDS = 60.0

# Not the loop's clock: uvloop's stands still within a turn, and a monotonic one while the machine sleeps.
if sys.platform == "linux":
    lease_clock = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    lease_clock = time.time


class Lease:
    """Expires unless it is renewed, so a stall or an outage ends it without having to be detected.

    Attributes:
        seconds: How long it lasts after the group last heard from us.
    """

    def __init__(self, label: str, seconds: float) -> None:
        self.seconds = seconds
        self._label = label
        self._expires_at = self._quiet_until = -math.inf
        self._renewed = asyncio.Event()

    def is_valid(self) -> bool:
        return lease_clock() < self._expires_at

    def seconds_until_renewal(self) -> float:
        """Return zero or less if a renewal is due."""
        return self._expires_at - (1 - _RENEW_AFTER) * self.seconds - lease_clock()

    def renew(self, expires_at: float) -> None:
        self._expires_at = max(self._expires_at, expires_at)
        self._renewed.set()

    def note_assignment(self) -> None:
        """Hold back the warning until the first commit, as a member with no partitions cannot renew."""
        self._quiet_until = max(self._quiet_until, lease_clock() + _FIRST_COMMIT_SECONDS)

    def renewal_to_wait_for(self) -> asyncio.Event | None:
        """Return `None` if a record may start now, or else an event to wait for before asking again."""
        if self.is_valid():
            return None
        if (now := lease_clock()) >= self._quiet_until:
            self._quiet_until = now + _WARN_EVERY_SECONDS
            logger.warning(
                "%s: the group may have dropped this member, as it has not confirmed it for %.3g s. "
                "The broker was out of reach, or the event loop stood still. "
                "No record starts until the group accepts a commit.",
                self._label,
                now - self._expires_at + self.seconds,
            )
        self._renewed.clear()
        return self._renewed
