"""What a run was seen to do. It is plain data, and keeps nothing of the library's alive."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.combinations.program import Drain, Request


class Moment(NamedTuple):
    """`order` tells apart the moments of one instant."""

    order: float
    time: float

    def __repr__(self):
        return "never" if self == NEVER else f"{self.time:g}s#{self.order}"


NEVER = Moment(math.inf, math.inf)


class Error(NamedTuple):
    classes: tuple[str, ...]  # The names of its class and of that one's bases.
    text: str = ""


@dataclass(eq=False)
class Attempt:
    """One performance of a `Request`."""

    number: int
    request: Request
    asked: Moment
    started: Moment = NEVER  # Its work began.
    lost: Moment = NEVER  # `hold.lost` was first seen to be true.
    finished: Moment = NEVER  # Its work ended, and it had not yet released.
    answered: Moment = NEVER  # Its caller got the result, or `error`.
    cancelled: Moment = NEVER  # The program first cancelled its task or its future.
    error: Error | None = None
    enclosing: "Attempt | None" = None  # The work that it was asked in, in the same task.
    is_spawned: bool = False  # Other work, or a hook, submitted it.
    tokens: dict[str, int] = field(default_factory=dict)
    fell_back: set[tuple[str, str]] = field(default_factory=set)  # At these (primitive, key).
    predecessors_kept: int = 0  # Of a chain's last job: the earlier ones whose result or hold was alive.

    def __str__(self):
        moments = "asked", "started", "lost", "cancelled", "finished", "answered"
        seen = [f"{name} {moment}" for name in moments if (moment := getattr(self, name)) != NEVER]
        seen += [f"fell back at {sorted(self.fell_back)}"] if self.fell_back else []
        seen += [self.error.classes[0]] if self.error else []
        request = self.request
        return f"#{self.number} {request.how} {request.on}[{request.keys}]: {', '.join(seen)}"


@dataclass
class Draining:
    step: Drain
    called: Moment
    returned: Moment = NEVER
    error: Error | None = None


@dataclass
class History:
    attempts: list[Attempt] = field(default_factory=list)
    drains: list[Draining] = field(default_factory=list)
    outages: list[tuple[str, float, float]] = field(default_factory=list)  # Server, from, until.
    evictions: list[tuple[str, Moment]] = field(default_factory=list)  # Server, when.
    scales: list[tuple[str, Moment, int]] = field(default_factory=list)  # Name, when, factor.
    lossy_servers: set[str] = field(default_factory=set)  # They took a hold away.
    crashes: list[Error] = field(default_factory=list)  # Raised or logged where no caller could catch them.
    # What was found once the program had ended and rested.
    spent: dict[tuple[str, str], int] = field(default_factory=dict)  # From each (name, key)'s meter.
    leftovers: list[tuple[str, str]] = field(default_factory=list)  # What, and where.
