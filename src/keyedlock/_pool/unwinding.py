"""Waiting for cancelled work to end, in a task that is being cancelled itself."""

import sys
from contextlib import AbstractContextManager, nullcontext


def unwinding() -> AbstractContextManager[object]:
    """Keep anyio's cancel scopes, which cancel again at every `await`, from cutting the block short.

    A further `Task.cancel()` still does.
    """
    anyio = sys.modules.get("anyio")  # Until it is imported, there are no such scopes.
    return nullcontext() if anyio is None else anyio.CancelScope(shield=True)
