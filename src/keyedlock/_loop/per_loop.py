"""Tying an object to one event loop at a time."""

import asyncio
import os
import sys
import threading
import time
from asyncio import get_running_loop
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_rebinding = threading.RLock()


def after_fork() -> None:
    """Replace the lock, which a thread of the parent may have held. Some hosts fork without the hooks."""
    global _rebinding
    _rebinding = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)


# Before 3.12, `current_task` is a Python function around this lookup, and four times as slow.
task_running_on: Callable[[asyncio.AbstractEventLoop], asyncio.Task[Any] | None] = (
    asyncio.current_task if sys.version_info >= (3, 12) else vars(asyncio.tasks)["_current_tasks"].get
)


def clock_of(loop: asyncio.AbstractEventLoop) -> Callable[[], float]:
    """Return `loop.time`, or the built-in that it merely wraps, which is twice as quick."""
    is_standard = getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time
    return time.monotonic if is_standard else loop.time


def second_loop_error(label: str) -> RuntimeError:
    return RuntimeError(
        f"{label} is in use by another running event loop. "
        "To share it between threads, use keyedlock.blocking."
    )


class Binding(Generic[T]):
    """Some state and its loop."""

    __slots__ = ("loop", "pid", "state")

    def __init__(self, loop: asyncio.AbstractEventLoop, state: T) -> None:
        self.loop = loop
        self.state = state
        self.pid = os.getpid()


class PerLoop(Generic[T]):
    """State that belongs to one event loop, and starts afresh on the next loop or in a forked child.

    `start` makes the state for the running loop. `end` is given the state that it replaces.
    """

    def __init__(
        self,
        label: str,
        start: Callable[[asyncio.AbstractEventLoop], T],
        end: Callable[[T], object] | None = None,
    ) -> None:
        self._label = label
        self._start = start
        self._end = end
        self.bound: Binding[T] | None = None

    def get(self) -> T:
        """Return the running loop's state."""
        bound = self.bound
        loop = get_running_loop()
        if bound is not None and bound.loop is loop:
            return bound.state
        with _rebinding:
            if self._in_use_elsewhere():
                raise second_loop_error(self._label)
            self.reset()
            state = self._start(loop)
            self.bound = Binding(loop, state)
            return state

    def peek(self) -> T | None:
        """Return the state unless its loop has ended. This needs no running loop."""
        bound = self.bound
        return None if bound is None or bound.loop.is_closed() or bound.pid != os.getpid() else bound.state

    def reset(self) -> None:
        """End the present state, so that the next `get` starts afresh."""
        bound, self.bound = self.bound, None
        if bound is not None and self._end is not None:
            self._end(bound.state)

    def _in_use_elsewhere(self) -> bool:
        return self.bound is not None and self.bound.pid == os.getpid() and self.bound.loop.is_running()
