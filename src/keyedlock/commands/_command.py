"""What handlers are given, what they can answer, and how a failure reaches whoever asks for the result."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Final

from keyedlock._api.errors import KeyedLockError, repr_with_key
from keyedlock._api.retry import Retries, Retry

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
