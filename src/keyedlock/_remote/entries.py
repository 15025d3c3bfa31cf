"""What goes into a shard's batches: tickets on their way in or out, and other operations."""

import asyncio
from collections.abc import Generator
from typing import Any, Literal

from keyedlock._api.protocols import Ticket
from keyedlock._api.terms import Terms
from keyedlock._loop.timers import Deadline


class Entry:
    """A ticket's life on the server, and the awaitable that confirms its release.

    `key` is the key's text. Entries and operations with one `group` are sent in the order of asking.
    """

    __slots__ = (
        "booking",
        "confirmation",
        "drawn_at",
        "first_delay",
        "first_token",
        "group",
        "home",
        "is_reported",
        "judged_by",
        "key",
        "number",
        "obstacle",
        "ready_at",
        "since",
        "state",
        "ticket",
        "timer",
        "times_late",
        "was_queued",
        "withdrawal",
    )

    def __init__(self, home: Any, ticket: Ticket, key: str, group: str, number: str, since: float) -> None:
        self.home = home  # The shard that has it.
        # Dropped at the end, as the ticket keeps its entry for `settle` and a cycle would outlive both.
        self.ticket: Ticket | None = ticket
        self.key = key
        self.group = group
        self.number = number
        self.since = since
        self.state: Literal["unsent", "waiting", "held", "leaving", "over"] = "unsent"
        self.is_reported = self.was_queued = False
        self.drawn_at = self.first_token = self.times_late = 0
        self.obstacle: str | None = None  # The id of the rate that last held it back.
        self.judged_by: object = False  # The server's own note of the live limits that admitted it, if newer.
        self.ready_at = self.first_delay = 0.0
        self.booking: object = None
        self.timer: Deadline | None = None
        self.withdrawal: Deadline | None = None
        self.confirmation: asyncio.Future[None] | None = None

    def __await__(self) -> Generator[Any, None, None]:
        if self.state != "leaving" or self.is_reported:
            return _done()
        self.confirmation = asyncio.Future(loop=self.home.loop)
        return self.confirmation.__await__()

    @property
    def is_dropped(self) -> bool:
        return self.ticket is None

    def stop_waiting(self) -> None:
        if self.confirmation is not None and not self.confirmation.done():
            self.confirmation.set_result(None)


def _done() -> Generator[Any, None, None]:
    yield from ()


class Operation:
    """Anything that a batch asks for besides entering and leaving. `terms`, if given, precede `arguments`."""

    __slots__ = ("answer", "arguments", "future", "is_dropped", "key", "name", "number", "since", "terms")

    def __init__(self, name: str, key: str = "", *arguments: object, terms: Terms | None = None) -> None:
        self.name = name
        self.key = key
        self.arguments = arguments
        self.terms = terms
        self.number = "0"
        self.since = 0.0
        self.is_dropped = False
        self.answer: list[Any] = []
        self.future: asyncio.Future[list[Any]] | None = None

    @property
    def group(self) -> str:
        return self.key

    @property
    def is_safe_to_repeat(self) -> bool:
        return self.name not in ("settle", "add")
