"""The one background event loop that does the waiting, and the renewing, for all the threads of a process."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

from anyio.from_thread import start_blocking_portal

from keyedlock._core.leaks import never_collect
from keyedlock._primitives.actors import Actor

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_TIME_TO_EXIT = 5.0


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        """Look up hosts on a plain thread: executors refuse work once the main thread has ended."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(func(*args))
                except Exception as error:
                    outcome.set_exception(error)

        try:
            threading.Thread(target=work, name="keyedlock-lookup", daemon=True).start()
        except RuntimeError:  # By then, Python 3.12.0 to 3.12.2 refuse new threads too.
            work()
        return asyncio.wrap_future(outcome, loop=self)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.actor = Actor(0, ())


class Portal:
    """anyio's portal starts and stops the loop. Calls go through `post`, which is lighter than its `call`."""

    def __init__(self) -> None:
        self._lifetime = start_blocking_portal("asyncio", {"loop_factory": _Loop})
        self._portal = self._lifetime.__enter__()
        self.loop, self._thread = self._portal.call(_whereabouts)
        self._thread.name = "keyedlock"
        self.this_thread = _PerThread()
        self.is_open = True
        # For each call under way, what tells its thread that the loop has ended.
        self.unanswered: set[Callable[[], None]] = set()
        self._inbox: deque[Callable[[], object]] = deque()
        self._is_woken = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._context = contextvars.Context()
        self.post(lambda: self.spawn(self._notice_the_end()))

    def post(self, action: Callable[[], object], *, insist: bool = False) -> None:
        """Have the loop call `action`, after all that was posted earlier.

        Whoever was interrupted in here must post again and `insist`, as the loop may not have been woken.
        """
        self._inbox.append(action)
        if insist or not self._is_woken:
            self._is_woken = True
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self.loop.call_soon_threadsafe(self._empty_inbox, context=self._context)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """On the loop: start a task and keep it alive."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def stop(self) -> None:
        """End the loop, at which each backend releases what is held. An outage delays this only so long."""
        self.is_open = False
        self.post(lambda: self.spawn(self._portal.stop()), insist=True)
        self._thread.join(_TIME_TO_EXIT)
        self._close()
        if self._thread.is_alive():
            never_collect(self)  # Collecting it would wait for a thread that will never answer.
        else:
            self._lifetime.__exit__(None, None, None)

    def _close(self) -> None:
        self.is_open = False
        for turn_away in list(self.unanswered):
            turn_away()

    async def _notice_the_end(self) -> None:
        """A `SystemExit` in `on_event` ends the loop too, and no thread may be left waiting for it."""
        try:
            await self.loop.create_future()
        finally:
            self._close()

    def _empty_inbox(self) -> None:
        self._is_woken = False
        for _ in range(len(self._inbox)):
            self._inbox.popleft()()


def _whereabouts() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    return asyncio.get_running_loop(), threading.current_thread()


_portal: Portal | None = None
_starting = threading.RLock()
_has_exited = False


def open_portal() -> Portal | None:
    """Return this process's portal, starting it if need be, or `None` once the interpreter is exiting."""
    global _portal
    if _portal is None:
        with _starting:
            if _portal is None and not _has_exited:
                _portal = Portal()
    return _portal


def existing_portal() -> Portal | None:
    return _portal


def _stop_at_exit() -> None:
    global _portal, _has_exited
    with _starting:
        portal, _portal, _has_exited = _portal, None, True
    if portal is not None:
        portal.stop()


def _start_afresh_after_fork() -> None:
    global _portal, _starting
    portal, _portal, _starting = _portal, None, threading.RLock()
    if portal is not None:
        portal.is_open = False
        never_collect(portal)  # Its thread is not in this process.


# On import rather than on first use, so that the application's own exit handlers run before this one.
atexit.register(_stop_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_after_fork)
