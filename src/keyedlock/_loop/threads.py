"""Threads and locks that work under gevent and across a fork."""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def unpatched(module: str, name: str) -> Any:
    """Return a member of a standard module as it was before any monkey-patching."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


def start_thread(work: Callable[[], object], name: str) -> None:
    """Call `work` in a new daemon thread of the operating system's."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey is not None and monkey.is_module_patched("threading"):
        unpatched("_thread", "start_new_thread")(work, ())
    else:
        threading.Thread(target=work, name=name, daemon=True).start()


class ForkSafeLock:
    """A re-entrant lock that a forked child finds free, even if a thread of its parent held it."""

    def __init__(self) -> None:
        # By process id, because uWSGI forks without running the hooks of `os.register_at_fork`.
        self._by_pid: dict[int, AbstractContextManager[bool]] = {}

    def get(self) -> AbstractContextManager[bool]:
        """Return this process's lock."""
        pid = os.getpid()
        return self._by_pid.get(pid) or self._by_pid.setdefault(pid, unpatched("_thread", "RLock")())


def never_collect(value: object) -> None:
    """Keep the finalizers of `value`, and of all that it refers to, from ever running."""
    # Nothing plainer is as safe. A global is cleared at interpreter exit, and the child's finalizers would
    # then unregister the parent's sockets. `gc.freeze` affects the application's objects, and can be undone.
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
