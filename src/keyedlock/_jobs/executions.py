"""Watching work that somebody else started."""

import asyncio
from collections.abc import Generator
from typing import Any, Generic

from keyedlock._api.errors import Deadlock, ExecutionCancelled
from keyedlock._api.keys import K
from keyedlock._kernel.deadlock import detector_of
from keyedlock._kernel.long_waits import state_of
from keyedlock._kernel.request import Request, Table, enclosing_requests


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
        request.loop_state.watch([request], self._record)

    def done(self) -> bool:
        """Say whether the work has ended."""
        return self._ended.is_set()

    def _record(self, work: object, error: BaseException | None) -> None:
        del self._request.loop_state.extension(_Executions)[self._request]
        self._error = error
        self._ended.set()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._outcome().__await__()

    async def _outcome(self) -> Any:
        here = self._request.loop_state
        if not self.done() and not here.is_gone:
            if self._request in enclosing_requests(own=True):
                raise here.subject.error(Deadlock, self.key, "this task awaits its own execution")
            await detector_of(here.loop).stalls.wait(
                self._ended.wait(), here.report.log, lambda: f"an execution to end. {state_of(self._request)}"
            )
        if isinstance(self._error, Exception):
            raise self._error
        if self._error is not None or not self.done():
            raise here.subject.error(ExecutionCancelled, self.key, "the work was cancelled")
        return self._result


class _Executions(Table[Execution[Any]]):
    """One primitive's unfinished executions on one loop."""


def execution_of(request: Request[K]) -> Execution[K]:
    """Return the request's one execution: polling during a long hold must not pile up watchers."""
    executions = request.loop_state.extension(_Executions)
    if request not in executions:
        executions[request] = Execution(request)
    return executions[request]


def note_result(request: Request[Any], result: object) -> None:
    """Have the request's execution, if it has one, give `result` once the request has ended."""
    if (execution := request.loop_state.extension(_Executions).get(request)) is not None:
        execution._result = result
