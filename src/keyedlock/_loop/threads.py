"""Real threads under gevent, and objects that a forked child must not clean up."""

import importlib
import sys
import threading
from collections.abc import Callable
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


def never_collect(value: object) -> None:
    """Keep `value` even through interpreter exit, which a global reference would not."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
