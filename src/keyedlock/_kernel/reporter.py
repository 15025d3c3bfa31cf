"""What a primitive says about its requests: events for `on_event`, and warnings for the log."""

import asyncio
from collections.abc import Hashable
from contextvars import Context
from typing import Any

from keyedlock._api.errors import E, Subject
from keyedlock._api.events import EventKind, EventQueue, Hooks, new_event
from keyedlock._api.status import Holder
from keyedlock._loop.burst_log import BurstLog


class Reporter:
    """One primitive's, on one loop. `events` is `None` if it has no `on_event`."""

    def __init__(self, subject: Subject, hooks: Hooks, loop: asyncio.AbstractEventLoop) -> None:
        self.events = EventQueue(hooks, loop) if hooks else None
        self.log = BurstLog(subject.label, loop)
        self._subject = subject

    def tell(self, kind: EventKind, key: Hashable, error: BaseException) -> None:
        """Call `on_event` now. A backend's callback must use `post`, so that no user code runs inside it."""
        if self.events is not None:
            self.events.tell(new_event(kind, self._subject.name, key, error=error))

    def post(self, context: Context | None, kind: EventKind, key: Hashable, **details: Any) -> None:
        """Have `on_event` called in `context`, by the next `deliver` or on the next loop turn."""
        if self.events is not None:
            self.events.post(new_event(kind, self._subject.name, key, **details), context)

    def deliver(self) -> None:
        if self.events is not None:
            self.events.deliver()

    def reject(self, kind: type[E], key: Hashable, text: str, **details: Any) -> E:
        """Return the error for a request that never joins a queue, having told `on_event`."""
        error = self._subject.error(kind, key, text, **details)
        self.tell("rejected", key, error)
        return error

    def reaped(self, key: Hashable, holder: Holder) -> None:
        message = "%s: freed a hold of %s, which has died or let its lease run out."
        self.log.warn(f"freed holds of {holder.owner}", message, self._subject.about(key), holder.owner)
        self.post(None, "reaped", key, fencing_token=holder.fencing_token)

    def outlasting(self, outage: Exception) -> None:
        message = "%s: queued work waits until the backend is back. %s"
        self.log.warn("jobs that wait for the backend", message, self._subject.label, outage)
