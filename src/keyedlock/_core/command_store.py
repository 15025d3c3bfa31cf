"""The seam between the command queue and where its commands are kept. Values cross it as JSON text."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from keyedlock._core.errors import BackendError

State: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Admission: TypeAlias = Literal["accepted", "duplicate", "full"]
# Why a turn leaves its command unfinished. Only "lost" counts as a crash.
Pause: TypeAlias = Literal["waiting", "stopped", "unstarted", "lost"]

UNFINISHED = ("queued", "running")
CRASHED = "TooManyCrashes"
DAMAGED = "DamagedCommand"


def encode_failure(error_type: str, message: str) -> str:
    return json.dumps({"type": error_type, "message": message}, separators=(",", ":"))


class Rejection(BackendError):
    """The store works and refused this one operation, as it does on damaged data. Waiting will not help."""


class Delivery(NamedTuple):
    """An invitation to try a command's lock. It may be out of date, and others may have one too."""

    type: str
    id: str


class Taken(NamedTuple):
    """What `take` found: `more_in` is the seconds until more is due, and `damage` is what it set aside."""

    deliveries: list[Delivery]
    more_in: float | None
    damage: list[str]


class Record(NamedTuple):
    """A command's state, with its result or failure once it has one."""

    state: State
    outcome: str | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    """Leave to run a command's handler, or its external job's `start` or `check`, once."""

    params: str
    attempt: int
    handle: str | None
    follows_crash: bool


class Watcher(Protocol):
    """Is given hints, which may be false alarms. One that is due may come late, but does come."""

    def on_ready(self, command_type: str | None, delay: float) -> None:
        """A command of that type, or of any, may be there to take in `delay` seconds."""

    def on_ended(self, command_id: str | None) -> None:
        """That command, or any, may have ended or vanished."""


class CommandStore(Protocol):
    """One queue's commands. A write that comes with a fencing token is ignored once a later one has begun."""

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        """Give `watcher` hints until the returned function is called."""

    async def add(
        self, command: Delivery, params: str, retention: float, max_pending: int | None
    ) -> Admission: ...

    async def read(self, command_id: str) -> Record | None: ...

    async def cancel(self, command_id: str) -> State | None:
        """Cancel the command unless it has ended, and return its state after that."""

    async def take(self, types: Collection[str], limit: int) -> Taken:
        """Return up to `limit` of the commands that have been due longest. This spends no attempt."""

    async def begin(
        self, command: Delivery, token: int, max_attempts: int, retention: float
    ) -> Turn | Record | None:
        """Return a turn; or the record, if this call failed the command; or `None` if there is nothing to do.

        `retention` is for a record too damaged to have its own.
        """

    async def finish(self, command: Delivery, token: int, record: Record) -> None: ...

    async def pause(
        self, command: Delivery, token: int, why: Pause, delay: float, handle: str | None
    ) -> None:
        """End the turn of `token`, if it has one, and have the command delivered again after `delay`."""

    async def aclose(self) -> None:
        """Let go of any connection that was kept for watchers who have left."""
