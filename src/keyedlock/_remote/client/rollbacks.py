"""Waiting for the blocks that a loss has cancelled, so that no successor overlaps their rollbacks."""

import asyncio
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from keyedlock._api.capabilities import watch_rollback
from keyedlock._api.protocols import Ticket
from keyedlock._loop.cancellation import GRACE


class _Wait(NamedTuple):
    tasks: dict[Ticket, asyncio.Task[Any]]
    then: Callable[[], object]
    timer: asyncio.TimerHandle


class Rollbacks:
    """What is put off until some blocks have ended."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pending: dict[asyncio.Future[None], _Wait] = {}

    def after(self, lost: Iterable[Ticket], then: Callable[[], object], at_most: float = math.inf) -> None:
        """Call `then` once the tickets' blocks have rolled back, or after `GRACE`. With none, call it now."""
        done = self._loop.create_future()
        tasks = {
            ticket: task
            for ticket in lost
            if (task := watch_rollback(ticket, partial(self._stop_waiting_for, ticket, done))) is not None
        }
        if tasks:
            timer = self._loop.call_later(min(at_most, GRACE), self._end, done)
            self._pending[done] = _Wait(tasks, then, timer)
        else:
            then()

    async def wait(self) -> None:
        """Wait until all that was put off so far is done."""
        if self._pending:
            await asyncio.wait(list(self._pending))

    def excuse(self, task: asyncio.Task[Any] | None) -> None:
        """Wait no longer for the blocks of `task`."""
        for done, wait in list(self._pending.items()):
            for ticket in [ticket for ticket, owner in wait.tasks.items() if owner is task]:
                self._stop_waiting_for(ticket, done)

    def _stop_waiting_for(self, ticket: Ticket, done: asyncio.Future[None]) -> None:
        if (wait := self._pending.get(done)) is not None:
            wait.tasks.pop(ticket, None)
            if not wait.tasks:
                self._end(done)

    def _end(self, done: asyncio.Future[None]) -> None:
        wait = self._pending.pop(done)
        wait.timer.cancel()
        done.set_result(None)
        wait.then()
