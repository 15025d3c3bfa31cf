"""Grants that reach this process before their start time, or long after it.

Early: across a slow link, asking only when a rate is due would waste a round trip of the rate each time. So
the server *books* a waiter a little ahead. It draws the cost as of the moment that the rate allows, and the
work starts at that moment.

Late: while our loop is blocked, other processes' batches go on admitting our waiters at the rate. Starting
them all when the loop wakes would exceed the rate. So their grants are given back, and they return to the
front of the queue in their original order. The same goes for a late grant with a `max_hold`: the server
counts that from the grant, so it would take the key away before the work had had its time and rolled back.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable

from keyedlock._api.terms import Limits
from keyedlock._remote.client.batches import Booking, Entry, Operation
from keyedlock._remote.client.timing import MICROSECONDS, ServerClock

# Below this round trip there is no need to book, because the server backdates grants by enough.
_SLOW_ROUND_TRIP = 0.003
_LONGEST_LEAD = 1.0

_MAX_LATENESS_FOR_RATES = 0.1
# This much may come off the grace in which work that outlasts its `max_hold` rolls back.
_MAX_LATENESS_FOR_MAX_HOLD = 1.0
# After this many, a late grant is accepted, or a process that is always slow would never start its work.
_MAX_GIVE_BACKS = 3


def lead_for(server_clock: ServerClock) -> int:
    """Return how far ahead to book, in microseconds: two round trips, as a batch may wait for another."""
    round_trip = server_clock.round_trip
    if round_trip < _SLOW_ROUND_TRIP:
        return 0
    return round(min(2 * round_trip + 0.005, _LONGEST_LEAD) * MICROSECONDS)


class Bookings:
    """Each key's booked waiters, in order. Clearing an entry's `booking` cancels it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, server_clock: ServerClock) -> None:
        self.by_key: dict[str, deque[Booking]] = {}
        self._loop = loop
        self._server_clock = server_clock

    def add(self, entry: Entry, server_time: int, grant: Callable[[], None]) -> None:
        local_time = self._server_clock.latest(server_time)
        if queue := self.by_key.get(entry.key):
            # Our estimate of the server's clock shifts with each reply, so keep the server's spacing between
            # bookings.
            gap = max(0, server_time - queue[-1].server_time) / MICROSECONDS
            local_time = max(local_time, queue[-1].local_time + gap)
        else:
            queue = self.by_key[entry.key] = deque()
            self._wake_at(local_time, entry.key)
        entry.booking = booking = Booking(entry, server_time, local_time, grant)
        queue.append(booking)

    def start_all(self, key: str) -> None:
        """Deliver the key's bookings now. Each then overtakes a late grant, and so is given back."""
        for booking in list(self.by_key.get(key, ())):
            if booking.entry.booking is booking:
                booking.grant()

    async def wait_past(self, server_time: int) -> None:
        """Wait until a grant that is due then has started, in any process whose loop is not blocked."""
        local_time = self._server_clock.latest(server_time) + _MAX_LATENESS_FOR_RATES
        await asyncio.sleep(local_time - self._loop.time())

    def _wake_at(self, when: float, key: str) -> None:
        self._loop.call_at(when, self._start_due, key, when, context=contextvars.Context())

    def _start_due(self, key: str, due: float) -> None:
        queue, now = self.by_key[key], max(due, self._loop.time())
        while queue and queue[0].local_time <= now:
            booking = queue.popleft()
            if booking.entry.booking is booking:
                booking.grant()
        if queue:
            self._wake_at(queue[0].local_time, key)
        else:
            del self.by_key[key]


class LateGrants:
    """Grants that are being given back, until the server confirms that.

    `by_key` has each such entry with its "give_back" operation. Entries rank by their `first_token`.
    """

    def __init__(self, server_clock: ServerClock) -> None:
        self.by_key: dict[str, dict[Entry, Operation]] = {}
        self._server_clock = server_clock

    def is_too_late(self, entry: Entry, limits: Limits, granted_at: int, now: float) -> bool:
        if limits.rates and entry.was_queued:
            allowed = _MAX_LATENESS_FOR_RATES
        elif limits.max_hold is not None:
            allowed = _MAX_LATENESS_FOR_MAX_HOLD
        else:
            return False
        lateness = now - self._server_clock.earliest(granted_at) - 2 * self._server_clock.round_trip
        return lateness > allowed and entry.times_late < _MAX_GIVE_BACKS

    def is_overtaking(self, entry: Entry, token: int) -> bool:
        """Say whether this grant would start ahead of an earlier one that is being given back."""
        self.forget(entry)
        rank = entry.first_token or token
        return any(other.first_token < rank for other in self.by_key.get(entry.key, ()))

    def note(self, entry: Entry, token: int, operation: Operation) -> None:
        entry.first_token = entry.first_token or token
        self.by_key.setdefault(entry.key, {})[entry] = operation

    def is_latest(self, entry: Entry, operation: Operation) -> bool:
        """Say whether the entry has had no grant since the one that `operation` gives back."""
        return self.by_key.get(entry.key, {}).get(entry) is operation

    def forget(self, entry: Entry) -> None:
        others = self.by_key.get(entry.key)
        if others is not None and others.pop(entry, None) is not None and not others:
            del self.by_key[entry.key]

    def clear(self) -> None:
        self.by_key.clear()
