"""Who holds a key, across a backend."""

import os
import socket
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Holder:
    """One hold on a key.

    Attributes:
        fencing_token: The hold's token.
        weight: How many slots it takes.
        owner: The process that has it, as `host:pid`.
        age: Seconds since it was granted.
        label: The `label` of its request, if it had one.
    """

    fencing_token: int
    weight: int
    owner: str
    age: float
    label: str | None = None


@dataclass(frozen=True, slots=True)
class Status:
    """A key's state at one moment.

    Attributes:
        holders: The holds, oldest first.
        waiting: How many requests are queued.
        longest_wait: Seconds since the head of the queue joined it, or `None` if nobody waits.
    """

    holders: tuple[Holder, ...]
    waiting: int
    longest_wait: float | None = field(default=None, compare=False)


def this_process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
