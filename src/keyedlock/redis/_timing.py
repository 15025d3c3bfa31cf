"""How long the client waits for things, and what it knows of the server's clock."""

import math
from dataclasses import dataclass
from functools import cached_property

from keyedlock.redis._layout import MICROSECONDS


@dataclass(frozen=True)
class Timing:
    """The user's two settings, and all that follows from them, in seconds."""

    lease: float
    unavailable_after: float

    @cached_property
    def renew_after(self) -> float:
        return self.lease / 3

    @cached_property
    def trusted_for(self) -> float:
        """A little under the lease, for clock drift and late timers: the holder must give up first."""
        return self.lease * 0.99 - min(0.05, self.lease / 10)

    @cached_property
    def patience(self) -> float:
        """How long one attempt may take, leaving time for another before anything is given up."""
        return min(self.lease / 3, max(self.unavailable_after / 2, 0.5))

    def patience_after(self, timeouts: int) -> float:
        """Allow longer after timeouts in a row, as on a slow link connecting takes several round trips."""
        return self.patience * min(max(timeouts, 1), 3)

    def backoff(self, failures: int) -> float:
        """The first retry is at once, as the commonest failure is a connection that was closed while idle."""
        return 0 if failures <= 1 else min(0.005 * 2.0 ** min(failures, 10), 0.5, self.lease / 10)


class ServerClock:
    """Bounds on the server's clock: it was read at some time between a request and its reply."""

    def __init__(self, max_age: float) -> None:
        self._max_age = max_age
        self._reading = 0
        self._sent_at = self._received_at = -math.inf

    def observe(self, reading: int, sent_at: float, received_at: float) -> None:
        self._reading, self._sent_at, self._received_at = reading, sent_at, received_at

    def deadline(self, local: float) -> int:
        """Return a server time no later than `local`. Without a recent reading it is 0, which fetches one."""
        if local - self._received_at > self._max_age:
            return 0
        return self._reading + int((local - self._received_at) * MICROSECONDS)

    def earliest(self, server_time: int) -> float:
        """Return a local time no later than `server_time`."""
        return self._sent_at + (server_time - self._reading) / MICROSECONDS

    def until(self, server_time: int) -> float:
        """Return the seconds from the last reading to `server_time`, or 0 if it has passed."""
        return max(0, server_time - self._reading) / MICROSECONDS

    def latest(self, server_time: int) -> float:
        """Return a local time no earlier than `server_time`."""
        return self._received_at + (server_time - self._reading) / MICROSECONDS
