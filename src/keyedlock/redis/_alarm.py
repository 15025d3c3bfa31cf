"""Timers that are cheap to ask for again and again."""

import asyncio
import contextvars
import math
from collections.abc import Callable
from typing import Any


class Alarm:
    """Rings at the earliest time that it was asked for. The callback must check whether anything is due."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        self._loop = loop
        self._callback = callback
        self._when = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def ring_by(self, when: float) -> None:
        if when < self._when:
            self.cancel()
            self._when = when
            self._timer = self._loop.call_at(when, self._ring, context=contextvars.Context())

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._when = None, math.inf

    def _ring(self) -> None:
        self._timer, self._when = None, math.inf
        self._callback()


class Watchdog:
    """Does what `asyncio.timeout` does, for one block after another, without a new timer for each."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._alarm = Alarm(loop, self._on_alarm)
        self._task: asyncio.Task[Any] | None = None
        self._deadline = math.inf
        self._interrupted: asyncio.Task[Any] | None = None

    def watch(self, task: asyncio.Task[Any] | None, deadline: float) -> "Watchdog":
        """Return a context manager that raises `TimeoutError` if `task` is still inside at `deadline`."""
        self._task, self._deadline = task, deadline
        self._alarm.ring_by(deadline)
        return self

    def stop(self) -> None:
        self._alarm.cancel()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        interrupted, self._task, self._interrupted = self._interrupted, None, None
        if interrupted is not None and interrupted.uncancel() == 0 and kind is asyncio.CancelledError:
            raise TimeoutError

    def _on_alarm(self) -> None:
        if self._task is None:
            return
        if self._loop.time() < self._deadline:
            self._alarm.ring_by(self._deadline)
        else:
            self._interrupted = self._task
            self._task.cancel()
