"""What a task that is being cancelled can still find out and wait for."""

import asyncio
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def is_cancelling(task: asyncio.Task[Any] | None) -> bool:
    """Say whether `task` was asked to stop, as opposed to having awaited something that was cancelled."""
    return task is not None and task.cancelling() > 0


def unwinding() -> AbstractContextManager[object]:
    """Keep anyio's cancel scopes, which cancel again at every `await`, from cutting the block short.

    A further `Task.cancel()` still does.
    """
    anyio = sys.modules.get("anyio")  # Until it is imported, there are no such scopes.
    return nullcontext() if anyio is None else anyio.CancelScope(shield=True)
