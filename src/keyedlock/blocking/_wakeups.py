"""How a caller sleeps until the background loop has its answer."""

import contextlib
import sys
from importlib import import_module
from typing import Any, Protocol

from keyedlock._loop.threads import unpatched

_new_lock = unpatched("_thread", "allocate_lock")
_AN_HOUR = 3600.0


class Wakeup(Protocol):
    """One caller waits once. Any thread may `set` it, before or after, and more than once."""

    def set(self) -> None: ...

    def wait(self, timeout: float | None = None) -> bool: ...


class ThreadWakeup:
    """A bare lock, which is several times quicker than a `threading.Event`."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = _new_lock()
        self._lock.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._lock.release()

    def wait(self, timeout: float | None = None) -> bool:
        return bool(self._lock.acquire(True, -1 if timeout is None else timeout))


class GreenletWakeup:
    """Lets the thread's other greenlets run meanwhile. One of them may have the key."""

    __slots__ = ("_event", "_hub")

    def __init__(self, gevent: Any) -> None:
        self._hub = gevent.get_hub()
        self._event = import_module("gevent.event").Event()

    def set(self) -> None:
        if (loop := self._hub.loop) is not None:  # A destroyed hub has none.
            loop.run_callback_threadsafe(self._event.set)

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is not None:
            return bool(self._event.wait(timeout))
        # With no timer, a hub that has nothing else to wait for raises LoopExit.
        while not self._event.wait(_AN_HOUR):
            pass
        return True


def new_wakeup() -> Wakeup:
    """Return the kind that suits the caller. It is asked each time, as gevent may patch after our import."""
    if "gevent" in sys.modules:
        gevent, monkey = import_module("gevent"), import_module("gevent.monkey")
        if monkey.is_anything_patched() or isinstance(gevent.getcurrent(), gevent.Greenlet):
            return GreenletWakeup(gevent)
    return ThreadWakeup()
