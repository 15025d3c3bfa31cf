"""One primitive's requests on one event loop."""

import asyncio
import os
from collections.abc import Awaitable, Hashable
from contextvars import Context
from typing import Any, NamedTuple, Protocol, TypeVar

from keyedlock._api.capabilities import knowing_limits, knows_limits, obstacle_of, outage_of
from keyedlock._api.errors import LOOP_ENDED, AcquireTimeout, Closed, E, Subject, TimeoutInOutage
from keyedlock._api.events import EventKind, EventQueue, Hooks, new_event
from keyedlock._api.protocols import Backend, Ticket
from keyedlock._api.status import Holder
from keyedlock._api.terms import Limits
from keyedlock._holds.local_queue import LocalQueue, LocalRequest
from keyedlock._holds.open_blocks import enclosing_requests
from keyedlock._holds.work import Work
from keyedlock._loop.burst_log import BurstLog
from keyedlock._loop.per_loop import clock_of
from keyedlock._loop.timers import Deadlines

T = TypeVar("T")


class Settings(NamedTuple):
    """What a primitive was constructed with, beyond its limits."""

    subject: Subject
    max_waiters: int | None
    hooks: Hooks
    raises_on_deadlock: bool
    name_on_backend: str
    engine_knows_holders: bool  # It may share its backend, or has a `max_hold`: see `shortcut.py`.
    has_max_hold: bool
    has_rates: bool  # It is a `Limiter`, whose keys can also be paused.


class Entrance(Protocol):
    """The part of a `Keyspace` that requests come and go by."""

    def enter(self, ticket: Ticket) -> None: ...

    def leave(self, ticket: Ticket) -> Awaitable[None] | None: ...

    async def flush(self) -> None: ...


class LoopState:
    """Knows every unfinished request, so that they can be counted, awaited and ended.

    Attributes:
        entrance: The keyspace, unless the requests involve other primitives too.
        queues: This process's requests, by key. A key with only one maps straight to it.
        other_work: What goes on without a place in a queue: jobs, and blocks that have lost their hold.
        scope: Equal for primitives that share their keys.
        shortcut: Belongs to `shortcut.py`. It is `None` if requests may not take the shortcut.
        workload: Belongs to `keyedlock._jobs`.
    """

    def __init__(self, settings: Settings, backend: Backend, loop: asyncio.AbstractEventLoop) -> None:
        self.subject = settings.subject
        self.engine_knows_holders = settings.engine_knows_holders
        self.max_waiters = settings.max_waiters
        self.raises_on_deadlock = settings.raises_on_deadlock
        self.loop = loop
        self.clock = clock_of(loop)
        self.deadlines = Deadlines(loop)
        self.events = EventQueue(settings.hooks, loop) if settings.hooks else None
        self.log = BurstLog(self.subject.label, loop)
        self.keyspace = backend.keyspace(settings.name_on_backend, self._on_reaped)
        self.knows_limits = knows_limits(self.keyspace)
        self.entrance: Entrance = self.keyspace
        self.scope = (id(backend), settings.name_on_backend)
        self.queues: dict[Hashable, LocalQueue | LocalRequest] = {}
        self.other_work: dict[Work, None] = {}
        self.shortcut: Any = None
        self.workload: Any = None
        self.closing = False
        self.aborted = False
        self._pid = os.getpid()

    @property
    def is_gone(self) -> bool:
        """Whether the loop can never run again in this process."""
        return self.loop.is_closed() or self._pid != os.getpid()

    @property
    def is_current(self) -> bool:
        """Whether this is the state of the loop that is running."""
        return self.loop.is_running() and not self.is_gone and not self.aborted

    def queue(self, key: Hashable) -> LocalQueue:
        """Return the holders and waiters of `key`, to read."""
        found = self.queues.get(key)
        if found is None:
            return LocalQueue()
        return found if isinstance(found, LocalQueue) else found.local_queue()

    def all_work(self) -> list[Work]:
        work: list[Any] = list(self.other_work)
        for queue in map(self.queue, list(self.queues)):
            work += [*queue.waiters, *queue.holders]
        return work

    def close(self) -> None:
        self.shortcut = None
        for key in () if self.is_gone else list(self.queues):
            self.queue(key)  # Those on the shortcut must join their queues before newcomers are refused.
        self.closing = True

    def check_open(self, key: Hashable) -> None:
        """Refuse a new request once `aclose` was called, unless it comes from work that is being drained."""
        if self.closing and (self.aborted or not any(r.loop_state is self for r in enclosing_requests())):
            raise self.reject(Closed, key, "it is closed to new requests")

    def reject(self, kind: type[E], key: Hashable, text: str, **details: Any) -> E:
        """Return the error for a request that never joins a queue, having told `on_event`."""
        error = self.subject.error(kind, key, text, **details)
        self.tell("rejected", key, error)
        return error

    def timeout_error(self, request: Ticket, text: str) -> AcquireTimeout:
        """Return the error for a request that is still waiting when a timeout ends."""
        outage = outage_of(self.keyspace, request)
        kind, text = (AcquireTimeout, text) if outage is None else (TimeoutInOutage, f"{text}, as {outage}")
        return self.refusal(kind, request, text)

    def refusal(self, kind: type[E], request: Ticket, text: str) -> E:
        """Return the error for a request that is turned away, with what the backend knows of its wait."""
        error = self.subject.error(kind, request.key, text, retry_after=self.keyspace.retry_after(request))
        if isinstance(error, AcquireTimeout) and request.terms.limits.rates:
            error.rate = obstacle_of(self.keyspace, request)
        return error

    def note_outlasting(self, error: Exception) -> None:
        message = "%s: queued work waits until the backend is back. %s"
        self.log.warn("jobs that wait for the backend", message, self.subject.label, error)

    async def ask(self, key: Hashable, question: Awaitable[T]) -> T:
        """Await something of the backend's, with its errors labelled."""
        with self.subject.labelling(key, TypeError, ValueError):
            return await question

    async def refresh(self, key: Hashable, limits: Limits) -> None:
        """Have the key's waiters judged by `limits`, which are live."""
        self.queue(key)  # The backend has not heard of the requests that took the shortcut.
        with self.subject.labelling(key, TypeError, ValueError):
            await knowing_limits(self.keyspace, "refresh").refresh(key, limits)

    def tell(self, kind: EventKind, key: Hashable, error: BaseException) -> None:
        """Call `on_event` now. A backend's callback must use `post`, so that no user code runs inside it."""
        if self.events is not None:
            self.events.tell(new_event(kind, self.subject.name, key, error=error))

    def post(self, context: Context | None, kind: EventKind, key: Hashable, **details: Any) -> None:
        """Have `on_event` called in `context`, by the next `deliver_events` or on the next loop turn."""
        if self.events is not None:
            self.events.post(new_event(kind, self.subject.name, key, **details), context)

    def deliver_events(self) -> None:
        if self.events is not None:
            self.events.deliver()

    def end(self) -> None:
        """End every request, now that another loop or backend takes over."""
        self.close()
        self.aborted = True
        if self.is_gone:
            return
        # The loop may yet run again, and its holders must not go on as though they had their keys.
        for work in self.all_work():
            work.abort(Closed(LOOP_ENDED))
        for request in [holder for key in self.queues for holder in self.queue(key).holders]:
            request.lose(LOOP_ENDED)
            self.entrance.leave(request)

    def _on_reaped(self, key: Hashable, holder: Holder) -> None:
        message = "%s: freed a hold of %s, whose lease ran out."
        self.log.warn(f"freed holds of {holder.owner}", message, self.subject.about(key), holder.owner)
        self.post(None, "reaped", key, fencing_token=holder.fencing_token)
