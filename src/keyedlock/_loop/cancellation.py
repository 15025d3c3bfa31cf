"""Cancelling a task on purpose, and telling why a task was cancelled."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from typing import Any, Final
from weakref import WeakValueDictionary

# How long work that was cancelled for the loss of a hold is left to roll back.
GRACE: Final = 5.0

_INTERRUPTED = "interrupted by keyedlock"

# By the id of its task, each interruption that was delivered, and whose work has yet to end.
_unwinding: "WeakValueDictionary[int, Interruption]" = WeakValueDictionary()


def is_cancelling(task: asyncio.Task[Any] | None) -> bool:
    """Say whether `task` was asked to stop, as opposed to having awaited something that was cancelled."""
    return task is not None and task.cancelling() > 0


def unwinding() -> AbstractContextManager[object]:
    """Keep anyio's cancel scopes, which cancel again at every `await`, from cutting the block short.

    A further `Task.cancel()` still does.
    """
    anyio = sys.modules.get("anyio")  # If it was never imported, there are no cancel scopes.
    return nullcontext() if anyio is None else anyio.CancelScope(shield=True)


class Interruption:
    """Cancels `task` once. `cancelling` is its count of cancel requests from before the work began.

    Holds are often lost together, and a second cancellation would cut short the rollback from the first.
    So it waits until the work that the first interrupted has ended, or for `GRACE`.
    """

    def __init__(self, task: asyncio.Task[Any], cancelling: int) -> None:
        self._task = task
        self._cancelling = self._cancelling_seen = cancelling
        self._delivered = self._ended = self._is_overdue = False
        self._followers: list[Interruption] = []
        self._patience: asyncio.TimerHandle | None = None
        loop = task.get_loop()
        if asyncio.current_task(loop) is None and loop.is_running():
            self._deliver()
        else:
            # Defer it: if `task` is the one running, it could leave the block before its next `await`.
            loop.call_soon(self._deliver)

    def end(self, error: BaseException | None) -> bool:
        """Withdraw the interruption, and say whether it, and no other cancellation, caused `error`."""
        self._ended = True
        if self._patience is not None:
            self._patience.cancel()
        if not self._delivered:
            return False
        self._delivered = False
        if _unwinding.get(id(self._task)) is self:
            del _unwinding[id(self._task)]
        for follower in self._followers:
            if not self._task.get_loop().is_closed():
                self._task.get_loop().call_soon(follower._deliver)
        others = self._task.uncancel()
        # Before 3.13, a TaskGroup that fails can leave the count raised, though nobody cancelled the task.
        is_only_ours = others <= self._cancelling or (
            others <= self._cancelling_seen and _messages_of_cancellations(error) == {(_INTERRUPTED,)}
        )
        is_same_task = asyncio.current_task(self._task.get_loop()) is self._task
        return is_only_ours and is_same_task and isinstance(error, asyncio.CancelledError)

    def _deliver(self) -> None:
        if self._ended or self._delivered:
            return
        seen, self._cancelling_seen = self._cancelling_seen, self._task.cancelling()
        first = _unwinding.get(id(self._task))
        if first is not None and self._cancelling_seen > self._cancelling and not self._is_overdue:
            first._followers.append(self)
            self._patience = self._patience or self._task.get_loop().call_later(GRACE, self._insist)
        elif self._cancelling_seen > seen:
            # Deliver the other cancellation first. asyncio merges two into one error, and anyio recognises
            # its own only by a message, which ours would overwrite.
            self._task.get_loop().call_soon(self._deliver)
        else:
            self._delivered = self._task.cancel(_INTERRUPTED)
            _unwinding[id(self._task)] = self

    def _insist(self) -> None:
        self._is_overdue = True
        self._deliver()


def is_being_cancelled(task: asyncio.Task[Any] | None, cancelling: int, error: BaseException | None) -> bool:
    """Say whether `task` has been cancelled since its count was `cancelling`, though it raised `error`."""
    if task is None or task.cancelling() <= cancelling:
        return False
    chain = _context_chain(error)
    # Before 3.13, a TaskGroup that fails can leave `cancelling()` raised, though nobody cancelled the task.
    is_left_over = sys.version_info < (3, 13) and any(isinstance(each, ExceptionGroup) for each in chain)
    return not is_left_over or any(isinstance(each, asyncio.CancelledError) for each in chain)


def _context_chain(error: BaseException | None) -> list[BaseException]:
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__context__
    return chain


def _messages_of_cancellations(error: BaseException | None) -> set[tuple[str, ...]]:
    chain = _context_chain(error)
    return {tuple(map(str, each.args)) for each in chain if isinstance(each, asyncio.CancelledError)}


class ShutdownSentinel:
    """One task that stands in for all queued work, as `asyncio.run` cancels only the tasks that exist.

    Without it, each cancelled job would admit the next, which would start as the loop closes and be cut off.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str, on_shutdown: Callable[[], object]) -> None:
        self._loop = loop
        self._name = name
        self._on_shutdown = on_shutdown
        self._task: asyncio.Task[None] | None = None
        self._is_idle = asyncio.Event()

    @property
    def loop_is_ending(self) -> bool:
        """Whether the task was cancelled, so that no queued work may start."""
        return self._task is not None and self._task.cancelling() > 0

    def start(self) -> None:
        """Say that there is queued work."""
        self._is_idle.clear()
        if self._task is None:
            # An empty context, or the task would keep some request's variables alive.
            self._task = asyncio.Task(self._stand_in(), loop=self._loop, name=self._name, context=Context())
            # Use a callback, as a task that is cancelled before its first step never reaches an `except`.
            self._task.add_done_callback(lambda _: self.check(), context=Context())

    def stop(self) -> None:
        """Say that no queued work is left."""
        self._is_idle.set()
        if self.loop_is_ending:
            self._task = None

    def check(self) -> None:
        """Call `on_shutdown` now if the loop is ending. Otherwise that happens when the task has ended."""
        if self.loop_is_ending:
            self._on_shutdown()
            self._task = None

    async def _stand_in(self) -> None:
        while not self._is_idle.is_set():
            await self._is_idle.wait()
        self._task = None
