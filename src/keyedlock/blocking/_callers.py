"""Telling one caller's open blocks from another's, for `Deadlock` and for draining.

A thread alone does not identify a caller. A pool's thread may enter a block for one request, as in a FastAPI
dependency, and then serve another request while the block is still open. Frameworks give each such call its
own copy of the context variables, and a bare executor at least makes it a job of its own.
"""

import os
import sys
import threading
import weakref
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from keyedlock._kernel.blocks import ThreadBlocks


class Caller(NamedTuple):
    identity: tuple[int, int, object]
    blocks: ThreadBlocks


latest_caller: ContextVar[Caller | None] = ContextVar("keyedlock.blocking.caller", default=None)


def current_caller() -> Caller:
    current_greenlet = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    thread_id = threading.get_ident() if current_greenlet is None else id(current_greenlet())
    identity = (os.getpid(), thread_id, _executor_job())
    caller = latest_caller.get()
    # One with no open block is not reused, or all the copies of this context would share it.
    if caller is None or caller.identity != identity or not caller.blocks:
        caller = Caller(identity, ThreadBlocks())
        latest_caller.set(caller)
    return caller


def _executor_job() -> object:
    """Identify the job that a `ThreadPoolExecutor` is running in this thread. Only the stack shows it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_job = frame.f_code.co_qualname == "_WorkItem.run"
        if is_job and frame.f_globals["__name__"] == "concurrent.futures.thread":
            return weakref.ref(frame.f_locals["self"])
        frame = frame.f_back
    return None
