"""Keeping an object's state for each event loop that uses it."""

import asyncio
import contextlib
import os
import sys
import threading
import time
from asyncio import AbstractEventLoop, get_running_loop
from collections.abc import Callable
from contextvars import Context
from typing import Any, Generic, TypeVar

from keyedlock._loop.threads import ForkSafeLock

T = TypeVar("T")

# Some programs make a loop for each call and never close it. Without a limit, each would keep its sockets.
_STOPPED_LOOPS_PER_THREAD = 4

USE_A_SERVER_OR_BLOCKING = (
    "To share it, give it a SQLite, Redis or PostgreSQL backend that can serve it, and no fallback. Or use "
    "only the class from keyedlock.blocking, which async code calls through asyncio.to_thread."
)

# One for all instances, as one's `start` calls another's `get`, and several locks could deadlock.
_lock = ForkSafeLock()

if sys.version_info >= (3, 12):
    running_task = asyncio.current_task
else:
    # `current_task` is a Python function around this table, and makes a system call to find the loop.
    _tasks_by_loop: dict[AbstractEventLoop, asyncio.Task[Any]] = vars(asyncio.tasks)["_current_tasks"]
    _running_tasks = _tasks_by_loop.values()

    def running_task() -> asyncio.Task[Any] | None:
        """Return the caller's task. A caller that is in none may get another thread's."""
        try:
            [task] = _running_tasks
        except ValueError:  # Another thread is in a task too, or the parent of this process was.
            return asyncio.current_task()
        return task


def clock_of(loop: AbstractEventLoop) -> Callable[[], float]:
    """Return `loop.time`, or the built-in that it merely wraps, which is twice as quick."""
    is_standard = getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time
    return time.monotonic if is_standard else loop.time


class Binding(Generic[T]):
    """Some state and its loop."""

    __slots__ = ("is_shared", "loop", "pid", "state", "thread_id")

    def __init__(self, loop: AbstractEventLoop, state: T, is_shared: bool) -> None:
        self.loop = loop
        self.state = state
        self.is_shared = is_shared
        self.pid = os.getpid()
        self.thread_id = threading.get_ident()

    @property
    def is_live(self) -> bool:
        """Whether the loop can still run in this process."""
        return not self.loop.is_closed() and self.pid == os.getpid()

    @property
    def is_running(self) -> bool:
        return self.loop.is_running() and self.pid == os.getpid()


class PerLoop(Generic[T]):
    """State that belongs to an event loop. A new loop, or a forked child, starts afresh.

    By default it serves one loop at a time: a new loop ends the last one's state, or is refused if that loop
    is still running. If it is shared, each loop keeps its own state until it is closed.

    Args:
        label: What the error for a second running loop calls the owner.
        start: Makes the running loop's state.
        end: Given each state that is dropped. If that state's loop is running, it is called there.
        is_shared: Says whether other loops may have a state beside the one that was just made.
        remedy: What that error advises.

    Attributes:
        bound: A cache of the binding that was used last, by any loop. Check its `loop`, or else call `get`.
    """

    def __init__(
        self,
        label: str,
        start: Callable[[AbstractEventLoop], T],
        end: Callable[[T], object] = lambda state: None,
        *,
        is_shared: Callable[[T], bool] = lambda state: False,
        remedy: str = "Make one for each loop.",
    ) -> None:
        self._label = label
        self._start = start
        self._end = end
        self._is_shared = is_shared
        self._remedy = remedy
        # Copy-on-write, so that any thread can read it without the lock.
        self._bindings: dict[AbstractEventLoop, Binding[T]] = {}
        self.bound: Binding[T] | None = None

    def get(self) -> T:
        """Return the running loop's state, making it if need be."""
        bound = self.bound
        loop = get_running_loop()
        if bound is not None and bound.loop is loop:
            return bound.state
        bindings = self._bindings
        self.bound = bound = bindings.get(loop)
        # If another thread has just dropped this binding, it must not stay in the cache.
        if bound is None or self._bindings is not bindings:
            with _lock.get():
                self.bound = None
                self.bound = bound = self._bindings.get(loop) or self._bind(loop)
        return bound.state

    def get_on(self, loop: AbstractEventLoop | None) -> T:
        """Do as `get`. Knowing the running `loop` spares Python 3.11 a system call."""
        bound = self.bound
        if bound is not None and bound.loop is loop:
            return bound.state
        return self.get()

    def peek(self) -> T | None:
        """Return the running loop's state, if any. A state that is not shared is seen from anywhere."""
        loop = asyncio._get_running_loop()
        for binding in self._bindings.values():
            if (binding.loop is loop or not binding.is_shared) and binding.is_live:
                return binding.state
        return None

    def all(self) -> list[T]:
        """Return the state of each loop that can still run. Any thread may call this."""
        return [binding.state for binding in self._bindings.values() if binding.is_live]

    def is_shared(self) -> bool:
        """Say whether other loops may have a state beside the running loop's, which this makes if need be."""
        with _lock.get():
            self.get()
            return self._bindings[get_running_loop()].is_shared

    def discard(self) -> T | None:
        """End and return the running loop's state, if it has one. The next `get` there starts afresh."""
        with _lock.get():
            if (binding := self._bindings.get(get_running_loop())) is None:
                return None
            self._drop(binding)
            return binding.state

    def reset(self) -> None:
        """End the state of every loop. Any thread may call this."""
        with _lock.get():
            for binding in self._bindings.values():
                self._drop(binding)

    def _bind(self, loop: AbstractEventLoop) -> Binding[T]:
        stopped: list[Binding[T]] = []
        for other in self._bindings.values():
            if other.is_running:
                if not other.is_shared:
                    raise RuntimeError(
                        f"{self._label} is in use by another running event loop. {self._remedy}"
                    )
            elif not (other.is_shared and other.is_live):
                self._drop(other)
            elif other.thread_id == threading.get_ident():
                stopped.append(other)
        for abandoned in stopped[:-_STOPPED_LOOPS_PER_THREAD]:
            self._drop(abandoned)
        state = self._start(loop)
        binding = Binding(loop, state, self._is_shared(state))
        self._bindings = {**self._bindings, loop: binding}
        return binding

    def _drop(self, binding: Binding[T]) -> None:
        self._bindings = {loop: other for loop, other in self._bindings.items() if other is not binding}
        self.bound = None
        if binding.is_running and binding.loop is not asyncio._get_running_loop():
            with contextlib.suppress(RuntimeError):  # The loop has just closed, so end the state here.
                binding.loop.call_soon_threadsafe(self._end, binding.state, context=Context())
                return
        self._end(binding.state)
