"""Who holds a key, across a backend."""

import os
import socket
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Holder:
    """One hold on a key.

    Attributes:
        fencing_token: The hold's token.
        weight: How many slots it takes.
        owner: The process that has it, as `host:pid`.
        age: Seconds since it was granted.
    """

    fencing_token: int
    weight: int
    owner: str
    age: float


@dataclass(frozen=True, slots=True)
class Status:
    """A key's state at one moment.

    Attributes:
        holders: The holds, oldest first.
        waiting: How many requests are queued.
    """

    holders: tuple[Holder, ...]
    waiting: int


def this_process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
