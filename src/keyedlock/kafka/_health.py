"""Whether a member is in touch with its group."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from keyedlock._api.events import logger
from keyedlock.kafka._lease import lease_clock

State: TypeAlias = Literal["joining", "running", "cut_off", "stopping", "stopped", "failed"]

_JOIN_SECONDS = 10.0  # A longer join is logged.
_CHECK_SECONDS = 1.0
_WARN_EVERY_SECONDS = 60.0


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
        self._error: BaseException | None = None
        self._quiet_until: dict[str, float] = {}

    def note_answer(self) -> None:
        self._answered_at, self._error = lease_clock(), None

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
            if (
                asks_while_joining
                if health.answer_age is None
                else health.answer_age > self._lease_seconds / 3
            ):
                await ask_group()

    def warn_now_and_then(self, message: str, detail: object) -> None:
        if (now := lease_clock()) >= self._quiet_until.get(message, -math.inf):
            self._quiet_until[message] = now + _WARN_EVERY_SECONDS
            logger.warning(message, self._label, detail)
