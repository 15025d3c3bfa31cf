"""One primitive's requests on one event loop."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from keyedlock._core.errors import LOOP_ENDED, Closed, KeyedLockError, describe
from keyedlock._core.events import Event, EventKind, EventQueue, logger
from keyedlock._core.keys import backend_name
from keyedlock._core.loops import clock_of
from keyedlock._core.protocols import Backend
from keyedlock._core.status import Holder
from keyedlock._core.terms import Terms
from keyedlock._memory.engine import Engine
from keyedlock._primitives.actors import Actor
from keyedlock._primitives.backlog import Backlog
from keyedlock._primitives.work import Work

if TYPE_CHECKING:
    from keyedlock._primitives.flights import Flight
    from keyedlock._primitives.jobs import Job
    from keyedlock._primitives.request import Request
    from keyedlock._primitives.ticket import Ticket

T = TypeVar("T")
E = TypeVar("E", bound=KeyedLockError)


class Settings(NamedTuple):
    """What a primitive was constructed with, beyond its limits."""

    label: str
    name: str | None
    max_waiters: int | None
    on_event: Callable[[Event[Any]], object] | None
    has_shortcut: bool
    has_rates: bool


class Line:
    """This process's tickets for one key."""

    __slots__ = ("holders", "queued", "waiters", "waking")

    def __init__(self) -> None:
        self.holders: dict[Ticket[Any], None] = {}
        self.waiters: dict[Ticket[Any], None] = {}
        self.queued = 0  # Waiters that the backend has said must wait.
        self.waking = 0  # Holders whose work has not started.


class Session:
    """Knows every unfinished request, so that they can be counted, awaited and ended."""

    def __init__(
        self, settings: Settings, plain_terms: Terms | None, backend: Backend, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.settings = settings
        self.loop = loop
        self.clock = clock_of(loop)
        self.events = None if settings.on_event is None else EventQueue(settings.on_event, loop)
        self.keyspace = backend.keyspace(backend_name(settings.name or ""), self._on_reaped)
        self.scope = (id(backend), settings.name)
        # A key on the shortcut maps straight to its holder; see `request.py`.
        self.lines: dict[Hashable, Line | Request[Any]] = {}
        self.has_shortcut = settings.has_shortcut
        self.has_rates = settings.has_rates
        self.engine = cast(Engine, self.keyspace)  # Only for the shortcut, which needs a private backend.
        is_plain_lock = plain_terms is not None and plain_terms.limits.slots == 1 and not settings.has_rates
        self.parkable_terms = plain_terms if is_plain_lock and settings.max_waiters is None else None
        # Work that goes on without a place in a line: jobs, and blocks that have lost their hold.
        self.other_work: dict[Work, None] = {}
        self.backlog = Backlog(loop)
        self.flights: dict[Hashable, Flight] = {}
        self.jobs_by_id: dict[Hashable, Job] = {}
        self.closing = False
        self.aborted = False
        self._pid = os.getpid()

    @property
    def is_gone(self) -> bool:
        """Whether the loop can never run again in this process."""
        return self.loop.is_closed() or self._pid != os.getpid()

    @property
    def is_current(self) -> bool:
        """Whether this is the session of the loop that is running."""
        return self.loop.is_running() and not self.is_gone and not self.aborted

    def line(self, key: Hashable) -> Line | None:
        line = self.lines.get(key)
        return line if line is None or isinstance(line, Line) else line.leave_shortcut()

    def all_work(self) -> Iterator[Work]:
        yield from list(self.other_work)
        for key in list(self.lines):
            if line := self.line(key):
                yield from [*line.waiters, *line.holders]

    def check_open(self, key: Hashable, actor: Actor) -> None:
        """Refuse a new request once `aclose` was called, unless it comes from work that is being drained."""
        if not self.closing:
            return
        if self.aborted or not any(ticket.session is self for ticket in actor.enclosing_tickets()):
            raise self.reject(Closed, key, "it is closed to new requests")

    def error(self, kind: type[E], key: Hashable, text: str, **details: Any) -> E:
        message = f"{describe(self.settings.label, key)}: {text.removesuffix('.')}."
        return kind(message, name=self.settings.name, key=key, **details)

    def reject(self, kind: type[E], key: Hashable, text: str, **details: Any) -> E:
        """Return the error for a request that gets no ticket, having told `on_event`."""
        error = self.error(kind, key, text, **details)
        self.note("rejected", key, error=error)
        self.deliver_events()
        return error

    def relabel(self, error: Exception, key: Hashable) -> Exception:
        """Return a backend's error as a new one that names this primitive and `key`."""
        if isinstance(error, KeyedLockError):
            labelled: Exception = self.error(type(error), key, str(error))
        elif type(error) in (TypeError, ValueError):
            labelled = type(error)(f"{describe(self.settings.label, key)}: {str(error).removesuffix('.')}.")
        else:
            return error
        labelled.__cause__ = error.__cause__
        return labelled

    async def ask(self, key: Hashable, question: Awaitable[T]) -> T:
        """Await something of the backend's, with its errors relabelled."""
        try:
            return await question
        except (KeyedLockError, TypeError, ValueError) as error:
            raise self.relabel(error, key) from error.__cause__

    def rank(self, key: Hashable) -> Any:
        try:
            return self.keyspace.rank(key)
        except (TypeError, ValueError) as error:
            raise self.relabel(error, key) from None

    def note(self, kind: EventKind, key: Hashable, **details: Any) -> None:
        if self.events is not None:
            self.events.add(Event(kind, self.settings.name, key, **details))

    def deliver_events(self) -> None:
        """Call `on_event` now. Never from a backend's callback, which leaves that to the loop."""
        if self.events is not None:
            self.events.deliver()

    def log_unheard(self, key: Hashable, error: BaseException) -> None:
        logger.error(
            "%s: work failed after it was cancelled.", describe(self.settings.label, key), exc_info=error
        )

    def end(self) -> None:
        """End every request, now that another loop or backend takes over."""
        self.closing = self.aborted = True
        self.has_shortcut = False
        if self.is_gone:
            return
        # The loop may yet run again, and its holders must not go on as though they had their keys.
        for work in list(self.all_work()):
            work.abort(Closed(LOOP_ENDED))
        for line in list(self.lines.values()):
            for ticket in list(line.holders) if isinstance(line, Line) else ():
                ticket.lose(LOOP_ENDED)
                self.keyspace.leave(ticket)

    def _on_reaped(self, key: Hashable, holder: Holder) -> None:
        logger.warning(
            "%s: freed a hold of %s, whose lease ran out.", describe(self.settings.label, key), holder.owner
        )
        self.note("reaped", key, fencing_token=holder.fencing_token)
