"""What `on_event` is told, and how it is called."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, TypeAlias

from keyedlock._core.keys import K_co

logger = logging.getLogger("keyedlock")

EventKind: TypeAlias = Literal[
    "queued", "acquired", "released", "abandoned", "rejected", "lost", "reaped", "retry", "error"
]


@dataclass(frozen=True, slots=True)
class Event(Generic[K_co]):
    """Something that happened to a request. A field that does not fit the kind is `None`.

    Attributes:
        kind: What happened.
        name: The primitive's name.
        key: The key concerned.
        fencing_token: The token of the hold concerned.
        waited: Seconds since the request was made, on `acquired` and `abandoned`.
        held: Seconds since the grant, on the one `released` or `lost` that ends each acquired hold.
        error: The error that the caller got, that is being retried, or that was only logged.
        was_queued: True on the one `acquired` or `abandoned` that ends each `queued`.
    """

    kind: EventKind
    name: str | None
    key: K_co
    _: KW_ONLY
    fencing_token: int | None = None
    waited: float | None = None
    held: float | None = None
    error: BaseException | None = None
    was_queued: bool = False


def emit(on_event: Callable[[Event[Any]], object], event: Event[Any]) -> None:
    """Call the user's hook, which cannot change what we do."""
    try:
        on_event(event)
    except (Exception, asyncio.CancelledError):
        logger.exception("on_event failed for %r, key %r", event.name, event.key)


class EventQueue:
    """Keeps events, in order, until no state is half changed: the hook may call straight back in."""

    def __init__(self, on_event: Callable[[Event[Any]], object], loop: asyncio.AbstractEventLoop) -> None:
        self._on_event = on_event
        self._loop = loop
        self._pending: deque[Event[Any]] = deque()
        self._scheduled = False
        self._delivering = False

    def add(self, event: Event[Any]) -> None:
        self._pending.append(event)
        if not self._scheduled and not self._loop.is_closed():
            self._scheduled = True
            self._loop.call_soon(self._deliver_scheduled)

    def deliver(self) -> None:
        if self._delivering:
            return
        self._delivering = True
        try:
            while self._pending:
                emit(self._on_event, self._pending.popleft())
        finally:
            self._delivering = False

    def _deliver_scheduled(self) -> None:
        self._scheduled = False
        self.deliver()
