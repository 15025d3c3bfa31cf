"""A command as users see it: what a handler is given and can answer, its failure, and what `info` says."""

import contextlib
import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Final

from keyedlock._api.errors import KeyedLockError, repr_with_key
from keyedlock._api.retry import Retries, Retry
from keyedlock.commands import _codec
from keyedlock.commands._store import Details, State

# An external job fails once this many calls in a row have raised. The pause doubles after each.
_EXTERNAL_ATTEMPTS = 5
_LONGEST_EXTERNAL_BACKOFF = 60.0


@dataclass(frozen=True, slots=True)
class Command:
    """One run of a command.

    Attributes:
        id: What `enqueue` returned. It is the same in every run, so it serves as an idempotency key.
        params: The parameters, as read back from JSON. `repr` leaves them out.
        attempt: How many times the handler, or an external job's `start`, has been run, counting this one.
        fencing_token: Greater than in every earlier run. A resource that refuses a token lower than the last
            one it saw is safe even from a replica that stalled. It rises across a key's commands too.
        key: The key that it was enqueued with, or `None`.
    """

    id: str
    params: Any = field(repr=False)
    attempt: int
    _: KW_ONLY
    fencing_token: int = 0
    key: Any = None

    __repr__ = repr_with_key


class _Running(enum.Enum):
    RUNNING = "RUNNING"

    def __repr__(self) -> str:
        return "RUNNING"


RUNNING: Final = _Running.RUNNING
"""What an external job's `check` returns until the job is done."""


class CommandFailed(KeyedLockError):
    """The command ended in failure. `key` is its id.

    Attributes:
        error_type: The name of the exception's class; or `TooManyCrashes` or `DamagedCommand`.
        error_message: The exception's text, which may be empty.
    """

    def __init__(
        self,
        message: str = "",
        *,
        name: str | None = None,
        key: Any = None,
        error_type: str = "",
        error_message: str = "",
    ) -> None:
        super().__init__(message, name=name, key=key)
        self.error_type = error_type
        self.error_message = error_message


@dataclass(frozen=True)
class Registration:
    """How to run one type of command. Only an external job has a `check`."""

    start: Callable[[Command], object]
    check: Callable[[Command, Any], object] | None = None
    every: float = 0
    retry: Retries | None = None
    timeout: float | None = None


def external_retry(every: float) -> Retry:
    """A `start` or `check` that raises says nothing of its job, which may run and must keep its key."""
    longest = max(every, _LONGEST_EXTERNAL_BACKOFF)
    return Retry(_EXTERNAL_ATTEMPTS, delay=lambda failures, _: min(every * 2.0**failures, longest))


@dataclass(frozen=True, slots=True)
class CommandInfo:
    """A command, as it was when it was read.

    Attributes:
        id: What `enqueue` returned.
        type: Its type.
        key: Its key, or `None`.
        state: As `CommandQueue.state` gives it. One that waits for its key, a delay or a retry is `"queued"`.
        attempt: How many times it has been run.
        age: Seconds since `enqueue` or `retry` queued it, or the first command that it replaced. `None` if
            that was not recorded.
        error: Why it failed, or why it is being retried, as in `"OSError: disk full"`. Otherwise `None`.
        params: Its parameters, or `None` once it has succeeded or been replaced. `repr` leaves them out.
        due_in: Seconds until its delay ends or its retry is due, or `None` if it waits for neither.
    """

    id: str
    type: str
    key: Any
    state: State
    attempt: int
    age: float | None
    error: str | None
    params: Any = field(repr=False)
    due_in: float | None = None

    __repr__ = repr_with_key


def info_of(details: Details) -> CommandInfo:
    error = params = None
    if details.failure is not None:
        error = ": ".join(filter(None, _codec.read_failure(details.failure)))
    with contextlib.suppress(ValueError):
        params = _codec.decode(details.params)
    key = _codec.key_of(details.key)
    due_in = details.due_in if details.state == "queued" else None
    return CommandInfo(
        details.id, details.type, key, details.state, details.attempt, details.age, error, params, due_in
    )
