"""The protocol between the command queue and the stores that keep its commands.

Values are passed as JSON text, and keys as the text that `encode_key` writes. A *turn* is one call of a
command's handler, or of an external job's `start` or `check`. It lasts from `begin` to `finish` or `pause`.
"""

import json
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

from keyedlock._api.errors import BackendError

State: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Admission: TypeAlias = Literal["accepted", "duplicate", "full"]
# "needless": it is unfinished, or has succeeded. "stripped": its parameters were not kept.
Readmission: TypeAlias = Literal["accepted", "full", "needless", "stripped"]
# Why a turn leaves its command unfinished. Only "lost" counts as a crash.
Pause: TypeAlias = Literal["waiting", "retrying", "stopped", "unstarted", "lost"]

UNFINISHED = ("queued", "running")
CRASHED = "TooManyCrashes"
DAMAGED = "DamagedCommand"


def encode_failure(error_type: str, message: str) -> str:
    return json.dumps({"type": error_type, "message": message}, separators=(",", ":"))


class Rejection(BackendError):
    """The store works and refused this one operation, as it does on damaged data. Waiting will not help."""


class Delivery(NamedTuple):
    """A command that may be ready to run. It can be stale or a duplicate, so the lock and `begin` decide."""

    type: str
    id: str
    key: str | None = None


class Taken(NamedTuple):
    """What `take` found. `damage` describes any damaged data that it skipped.

    `more_in` is the seconds until more is due, or `None` if the watchers will be told.
    """

    deliveries: list[Delivery]
    more_in: float | None
    damage: list[str]


class CommandRecord(NamedTuple):
    """A command's state, with its result or failure once it has one."""

    state: State
    outcome: str | None = None
    key: str | None = None


class Details(NamedTuple):
    """All that is on record. `failure` is the latest one, and `age` is `None` if it was not stored.

    `due_in` is the seconds until its delay ends or its next retry or check is due, if that is still to come.
    `behind` is the id of its key's first command, if it has to wait for that.
    """

    id: str
    type: str
    key: str | None
    state: State
    attempt: int
    age: float | None
    failure: str | None
    params: str | None
    due_in: float | None
    behind: str | None


class Search(NamedTuple):
    """Which commands to find. `None` matches any."""

    state: State | None = None
    type: str | None = None
    key: str | None = None

    def matches(self, details: Details) -> bool:
        found = details.state, details.type, details.key
        return all(wanted in (None, value) for wanted, value in zip(self, found, strict=True))


class Suspect(NamedTuple):
    """A command that was running in a crash. `is_on_last_attempt` if one more would fail it."""

    is_on_last_attempt: bool


@dataclass(frozen=True, slots=True)
class Turn:
    """Permission to call a command's handler, or its external job's `start` or `check`, once."""

    params: str = field(repr=False)
    attempt: int
    handle: str | None
    follows_crash: bool
    # How many times it has raised since it was enqueued, or since a `start` or `check` last returned.
    failures: int


class Watcher(Protocol):
    """Receives a store's hints. A hint may be spurious or late, but a real change always leads to one."""

    def on_ready(self, command_type: str | None, delay: float) -> None:
        """A command of that type, or of any, may be there to take in `delay` seconds."""

    def on_ended(self, command_id: str | None) -> None:
        """That command, or any, may have ended or vanished."""


class CommandStore(Protocol):
    """One queue's commands. A write is ignored once a turn with a higher fencing token has begun.

    Of the unfinished commands that share a key, only the oldest is delivered.
    """

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        """Give `watcher` hints until the returned function is called."""

    async def add(
        self,
        command: Delivery,
        params: str,
        retention: float,
        max_pending: int | None,
        *,
        delay: float = 0,
        replace: bool = False,
        max_delay: float | None = None,
    ) -> Admission:
        """Add a command. If it is accepted, `replace` cancels the unstarted ones of its key and type.

        It then has the place and the age of the first of those. Its delay ends by the age of `max_delay`.
        """

    async def add_again(self, command_id: str, max_pending: int | None) -> Readmission | None:
        """Queue a failed or cancelled command anew. `None` means that there is no such command."""

    async def read(self, command_id: str) -> CommandRecord | None: ...

    async def details(self, command_id: str) -> Details | None: ...

    def find(self, search: Search) -> AsyncIterator[Details]:
        """Yield the matches, oldest first, leaving out those whose place is newer than the first step."""

    async def cancel(self, command_id: str) -> State | None:
        """Cancel the command unless it has ended, and return its state after that."""

    async def take(self, types: Collection[str], limit: int) -> Taken:
        """Return up to `limit` of the commands that have been due longest. This spends no attempt."""

    async def begin(
        self,
        command: Delivery,
        token: int,
        max_attempts: int,
        retention: float,
        *,
        may_be_suspect: bool = True,
    ) -> Turn | CommandRecord | Suspect | None:
        """Begin a turn under the fencing token `token`.

        Args:
            retention: Used only for a record that is too damaged to have its own.
            may_be_suspect: Whether to begin a command that was running in a crash.

        Returns:
            A `Turn` if the command is to run. Its record, if this call failed it. A `Suspect` if it was
            running in a crash and `may_be_suspect` is false; nothing is changed then. `None` if there is
            nothing to do.
        """

    async def finish(self, command: Delivery, token: int, record: CommandRecord) -> None: ...

    async def pause(self, command: Delivery, token: int, why: Pause, delay: float, note: str | None) -> None:
        """End the turn of `token`, if it has one, and have the command delivered again after `delay`.

        `note` is the handle of a job that is "waiting", or the failure of one that is "retrying".
        """

    async def aclose(self) -> None:
        """Close any connection that was kept open for watchers and is no longer needed."""


@runtime_checkable
class KeepsCommands(Protocol):
    """A backend that can serve `CommandQueue`."""

    def __keyedlock_commands__(self, name: str) -> CommandStore:
        """Return the commands of `name`, ready for the running loop. This does no I/O."""
