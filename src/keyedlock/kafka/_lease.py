"""What the group's answers show: the lease, without which no record starts, and a member's health."""

import asyncio
import functools
import math
import sys
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from keyedlock._api.events import logger

_RENEW_AFTER = 1 / 3  # Of the lease, which leaves time to try again.
_FIRST_COMMIT_SECONDS = 1.0
_JOIN_SECONDS = 10.0  # A longer join is logged.
_CHECK_SECONDS = 1.0
_REMINDER_SECONDS = 60.0

# Not the loop's clock: uvloop's stands still within a turn, and a monotonic one while the machine sleeps.
if sys.platform == "linux":
    lease_clock = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    lease_clock = time.time

State: TypeAlias = Literal["joining", "running", "cut_off", "stopping", "stopped", "failed"]


class Reminders:
    """Paces the warnings of conditions that last, to one of each kind in an `interval`."""

    def __init__(self) -> None:
        self.interval = _REMINDER_SECONDS
        self._quiet_until: dict[Hashable, float] = {}

    def is_due(self, *kind: Hashable) -> bool:
        """Say whether to warn now. If so, that counts as done."""
        if (now := lease_clock()) < self._quiet_until.get(kind, -math.inf):
            return False
        self._quiet_until[kind] = now + self.interval
        return True


class Lease:
    """The time until which the group cannot have dropped this member.

    It expires unless it is renewed, so a stall or an outage ends it without having to be detected.

    Attributes:
        seconds: How long it lasts after the group last heard from us.
    """

    def __init__(self, label: str, seconds: float) -> None:
        self.seconds = seconds
        self._label = label
        self._expires_at = self._assigned_at = -math.inf
        self._reminders = Reminders()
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
        self._assigned_at = lease_clock()

    def renewal_to_wait_for(self) -> asyncio.Event | None:
        """Return `None` if a record may start now, or else an event to wait for before asking again."""
        if self.is_valid():
            return None
        if (now := lease_clock()) >= self._assigned_at + _FIRST_COMMIT_SECONDS and self._reminders.is_due():
            logger.warning(
                "%s: the group may have dropped this member, as it has not confirmed it for %.3g s. "
                "The broker was out of reach, or the event loop stood still. "
                "No record starts until the group accepts a commit.",
                self._label,
                now - self._expires_at + self.seconds,
            )
        self._renewed.clear()
        return self._renewed


@dataclass(frozen=True, slots=True, kw_only=True)
class ConsumerHealth:
    """A consumer, at one moment.

    Attributes:
        state: `"joining"` until the group first takes it in, and then `"running"`, also in a rebalance.
            `"cut_off"` while the group has not answered for as long as the lease lasts. `"stopping"` and then
            `"stopped"` after `aclose` or a cancellation, and `"failed"` from the error that ends the run.
        error: That error. Or, while it is joining or cut off, the client's latest one if there is any.
        answer_age: The seconds since the group last answered, or `None` if it never has.
        commit_age: The seconds since the group last accepted a commit, or `None` if it never has.
    """

    state: State
    error: BaseException | None = None
    answer_age: float | None = None
    commit_age: float | None = None

    @property
    def ok(self) -> bool:
        """Whether it is running."""
        return self.state == "running"


class GroupContact:
    """When the group last answered. An assignment is an answer, and so is a commit that it accepts."""

    def __init__(self, label: str, lease_seconds: float) -> None:
        self._label = label
        self._lease_seconds = lease_seconds
        self._answered_at: float | None = None
        self._committed_at: float | None = None
        self._rejoining_since = math.inf
        self._error: BaseException | None = None
        self._reminders = Reminders()

    def note_answer(self) -> None:
        self._answered_at, self._error = lease_clock(), None

    def note_rejoin(self) -> None:
        """Hear that the member has given up all its partitions, and waits for an assignment."""
        self._rejoining_since = lease_clock()

    def note_assignment(self) -> None:
        self.note_answer()
        self._rejoining_since = math.inf

    def note_commit(self) -> None:
        self.note_answer()
        self._committed_at = self._answered_at

    def note_error(self, error: BaseException) -> None:
        self._error = error

    def health(self) -> ConsumerHealth:
        """Return the health of a member that has not begun to stop."""
        now = lease_clock()
        answer_age, commit_age = (
            None if at is None else now - at for at in (self._answered_at, self._committed_at)
        )
        state: State = "joining"
        if answer_age is not None:
            state = "running" if answer_age <= self._lease_seconds else "cut_off"
        error = None if state == "running" else self._error
        return ConsumerHealth(state=state, error=error, answer_age=answer_age, commit_age=commit_age)

    async def watch(self, ask_group: Callable[[], Awaitable[None]], *, asks_while_joining: bool) -> None:
        """Warn of a silence. `ask_group` gets an answer for a member that has nothing to commit."""
        began = lease_clock()
        while True:
            await asyncio.sleep(min(_CHECK_SECONDS, self._lease_seconds / 4))
            health = self.health()
            if health.state == "cut_off":
                self.warn_now_and_then("%s: the group has not answered for %.3g s.", health.answer_age)
            elif health.state == "joining" and (waited := lease_clock() - began) > _JOIN_SECONDS:
                message = "%s: has not joined its group in %.3g s. Check the broker's address and the topics."
                self.warn_now_and_then(message, waited)
            elif health.ok and (waited := lease_clock() - self._rejoining_since) > _JOIN_SECONDS:
                self.warn_now_and_then(
                    "%s: has waited %.3g s for the group to end its rebalance. The group waits for slow "
                    "members, and for the session timeout of any that are gone.",
                    waited,
                )
            if (
                asks_while_joining
                if health.answer_age is None
                else health.answer_age > self._lease_seconds / 3
            ):
                await ask_group()

    def warn_now_and_then(self, message: str, detail: object) -> None:
        if self._reminders.is_due(message):
            logger.warning(message, self._label, detail)
