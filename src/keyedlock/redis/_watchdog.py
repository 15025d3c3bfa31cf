"""A time limit that is cheap to set on every round trip."""

import asyncio
import math
from typing import Any

from keyedlock._core.alarm import Alarm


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
