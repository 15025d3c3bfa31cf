"""Watching work that somebody else started."""

import asyncio
from collections.abc import Generator
from typing import Any, Generic

from keyedlock._core.errors import Deadlock, ExecutionCancelled
from keyedlock._core.keys import K
from keyedlock._primitives.ticket import Ticket


class Execution(Generic[K]):
    """The work that held a key when `current_execution` was called.

    Await it, as often as you like, for the function's result or exception. A block gives `None` or its
    exception, and cancelled work gives `ExecutionCancelled`. Cancelling the wait does not disturb the work.

    Attributes:
        key: The key that the work holds.
        fencing_token: The token of its hold.
    """

    def __init__(self, ticket: Ticket[K]) -> None:
        self.key = ticket.key
        self.fencing_token = ticket.fencing_token
        self._ticket = ticket
        self._ended = asyncio.Event()
        self._result: Any = None
        self._error: BaseException | None = None
        ticket.watch(self._record)

    def done(self) -> bool:
        """Say whether the work has ended."""
        return self._ended.is_set()

    def _record(self, result: Any, error: BaseException | None) -> None:
        self._result, self._error = result, error
        self._ended.set()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._outcome().__await__()

    async def _outcome(self) -> Any:
        session = self._ticket.session
        if not self.done() and not session.is_gone:
            if self._ticket.task is asyncio.current_task():
                raise session.error(Deadlock, self.key, "this task awaits its own execution")
            await self._ended.wait()
        if isinstance(self._error, Exception):
            raise self._error
        if self._error is not None or not self.done():
            raise session.error(ExecutionCancelled, self.key, "the work was cancelled")
        return self._result


def execution_of(ticket: Ticket[K]) -> Execution[K]:
    """Return the ticket's one execution: polling during a long hold must not pile up watchers."""
    for watcher in ticket.watchers or ():
        if isinstance(known := getattr(watcher, "__self__", None), Execution):
            return known
    return Execution(ticket)
