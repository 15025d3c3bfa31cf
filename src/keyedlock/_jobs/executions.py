"""Watching work that somebody else started."""

import asyncio
from collections.abc import Generator
from typing import Any, Generic

from keyedlock._api.errors import Deadlock, ExecutionCancelled
from keyedlock._api.keys import K
from keyedlock._kernel.request import Request, enclosing_requests


class Execution(Generic[K]):
    """The work that held a key when `current_execution` was called.

    Await it, as often as you like, for the function's result or exception. A block gives `None` or its
    exception, and cancelled work gives `ExecutionCancelled`. Cancelling the wait does not disturb the work.

    Attributes:
        key: The key that the work holds.
        fencing_token: The token of its hold.
    """

    def __init__(self, request: Request[K]) -> None:
        self.key = request.key
        self.fencing_token = request.fencing_token
        self._request = request
        self._ended = asyncio.Event()
        self._result: Any = None
        self._error: BaseException | None = None
        request.loop_state.watch(request, self._record)

    def done(self) -> bool:
        """Say whether the work has ended."""
        return self._ended.is_set()

    def _record(self, result: Any, error: BaseException | None) -> None:
        self._result, self._error = result, error
        self._ended.set()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._outcome().__await__()

    async def _outcome(self) -> Any:
        here = self._request.loop_state
        if not self.done() and not here.is_gone:
            if self._request in enclosing_requests(own=True):
                raise here.subject.error(Deadlock, self.key, "this task awaits its own execution")
            await self._ended.wait()
        if isinstance(self._error, Exception):
            raise self._error
        if self._error is not None or not self.done():
            raise here.subject.error(ExecutionCancelled, self.key, "the work was cancelled")
        return self._result


def execution_of(request: Request[K]) -> Execution[K]:
    """Return the request's one execution: polling during a long hold must not pile up watchers."""
    for watcher in request.loop_state.watchers.get(request, ()):
        if isinstance(known := getattr(watcher, "__self__", None), Execution):
            return known
    return Execution(request)
