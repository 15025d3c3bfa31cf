"""Keeping SQLite's connections from crossing a fork.

SQLite notes for each process which locks it has on a file. A child inherits those notes but not the locks, so
even its new connections would go without. It must first close those that it inherited, and it can do that
only if none was in use as it was forked.
"""

import os
from collections.abc import Callable
from weakref import WeakValueDictionary

from keyedlock._api.errors import BackendError
from keyedlock._loop.threads import ForkSafeLock, unpatched

_guards: WeakValueDictionary[int, "ForkGuard"] = WeakValueDictionary()
# Keeps `_guards` as it is during a fork, and lets one of a child's threads at a time close what it inherited.
_lock = ForkSafeLock()
_held: list["ForkGuard"] = []


class ForkGuard:
    """A fork waits for `lock`, and the child calls `let_go`."""

    def __init__(self, let_go: Callable[[], None]) -> None:
        self.lock = unpatched("_thread", "RLock")()
        self.let_go = let_go
        self.pid = os.getpid()

    def register(self) -> None:
        """Call this before anything is opened, and not under `lock`."""
        with _lock.get():
            _let_go_of_inherited()  # Some servers fork without running the hooks.
            _guards[id(self)] = self


def _before_fork() -> None:
    _lock.get().__enter__()
    for guard in [guard for guard in _guards.values() if guard.pid == os.getpid()]:
        guard.lock.acquire()
        _held.append(guard)


def _after_fork_in_parent() -> None:
    while _held:
        _held.pop().lock.release()
    _lock.get().__exit__(None, None, None)


def _let_go_of_inherited() -> None:
    for guard in [guard for guard in _guards.values() if guard.pid != os.getpid()]:
        if guard not in _held and not guard.lock.acquire(blocking=False):
            raise BackendError(
                "this process was forked in the middle of a transaction on SQLite, by a server that does not "
                "run Python's fork hooks. Load the application after the fork, as uWSGI's --lazy-apps does"
            )
        guard.let_go()
        del _guards[id(guard)]
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_let_go_of_inherited
    )
