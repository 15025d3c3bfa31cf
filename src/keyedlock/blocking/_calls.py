"""A caller waiting for a coroutine on the background loop, and what an interruption of that wait does."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from keyedlock._api.errors import Closed
from keyedlock.blocking import _workers
from keyedlock.blocking._callers import current_caller
from keyedlock.blocking._portal import Portal, existing_portal, open_portal
from keyedlock.blocking._wakeups import Wakeup, new_wakeup

T = TypeVar("T")

_TIME_TO_WITHDRAW = 1.0


def portal_for(label: str) -> Portal:
    """Return the portal, unless the calling thread must not wait for it."""
    if (loop := asyncio._get_running_loop()) is None:
        if (portal := open_portal()) is None:
            raise exiting(label)
        return portal
    if (own := existing_portal()) is not None and loop is own.loop:
        raise RuntimeError(f"{label} cannot be used from on_event, which runs on keyedlock's own thread.")
    raise on_a_loop(label)


def on_a_loop(label: str) -> RuntimeError:
    kind = label.split()[0].replace("CommandQueue", "commands.CommandQueue")
    return RuntimeError(
        f"{label} from keyedlock.blocking would block this thread's running event loop. Use the async class "
        f"keyedlock.{kind}, or move the call to a thread with asyncio.to_thread."
    )


def exiting(label: str) -> BaseException:
    if threading.current_thread().daemon:
        return SystemExit()  # It is about to be frozen, and this ends it without a traceback.
    return Closed(f"{label}: the interpreter is exiting.")


def ask(label: str, work: Callable[[], Awaitable[T]]) -> T:
    """Return `await work()`, for work that takes nothing."""
    return PortalCall(portal_for(label), work).ask(label)


class PortalCall(Generic[T]):
    """`work()`, awaited in a task on the loop, with a copy of the caller's context variables.

    `undo` reverses it, if it succeeded too late.
    """

    _result: T
    _error: BaseException | None = None
    _task: asyncio.Task[None] | None = None
    _answered: Wakeup | None = None
    _has_started = False

    def __init__(
        self,
        portal: Portal,
        work: Callable[[], Awaitable[T]],
        undo: Callable[[T], Awaitable[Any]] | None = None,
    ) -> None:
        self._portal = portal
        self._work = work
        self._undo = undo
        self._context = contextvars.copy_context()

    def ask(self, label: str) -> T:
        """Return the result. If the wait is interrupted, as by Ctrl-C, the work is cancelled or undone."""
        # This is how the rules for tasks, such as `Deadlock`, become rules for threads.
        self._context.run(current_caller().blocks.act)
        try:
            self._wait()
            if hasattr(self, "_result"):
                return self._result
        except BaseException:
            self._withdraw()
            raise
        try:
            if self._portal.failure is not None:
                text = f"{label}: the background loop failed, and the next call starts a new one."
                raise Closed(text) from self._portal.failure
            raise self._error if self._error is not None and self._portal.is_open else exiting(label)
        finally:
            self._error = None  # Its traceback leads back here.

    def finish(self, wait: bool = True) -> None:
        """See work through that gives something back. If the wait is interrupted, the work goes on."""
        try:
            # A running loop must not be blocked. It may be our own, collecting a generator.
            if (wait or _workers.uwsgi_may_fork()) and asyncio._get_running_loop() is None:
                self._wait()
            else:
                self._portal.post(self._start)
                _workers.flush_when_the_worker_ends(self._portal)
        except BaseException:
            self.set_off()
            raise
        if self._error is not None:
            raise self._error

    def set_off(self) -> None:
        """Have the work done after an interruption, and do not wait for it."""
        self._portal.post(self._start, insist=True)

    def _wait(self) -> None:
        portal = self._portal
        self._answered = answered = new_wakeup()
        portal.unanswered.add(answered)
        try:
            if portal.is_open:
                portal.post(self._start)
                answered.wait()
        finally:
            portal.unanswered.discard(answered)
        if _workers.uwsgi_may_fork():
            _workers.rest(portal)

    def _withdraw(self) -> None:
        """Wait for it too, so that whoever catches the interruption finds nothing queued or held."""
        withdrawn = new_wakeup()
        self._portal.post(lambda: self._portal.spawn(self._cancel_or_undo(withdrawn)), insist=True)
        withdrawn.wait(_TIME_TO_WITHDRAW)

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._task = self._portal.spawn(self._run(), self._context)

    async def _run(self) -> None:
        try:
            self._result = await self._work()
        except asyncio.CancelledError:
            raise
        except (SystemExit, KeyboardInterrupt) as error:
            self._portal.fail(error)  # asyncio would stop the loop too, but only after the caller has woken.
        except BaseException as error:
            self._error = error
        finally:
            assert self._task is not None
            self._portal.forget(self._task)
            # Freeing a task runs a weakref callback, and in the caller's thread that could swallow a Ctrl-C.
            self._task = None
            if self._answered is not None:
                self._answered.set()

    async def _cancel_or_undo(self, withdrawn: Wakeup) -> None:
        try:
            if self._task is not None:
                self._task.cancel()
                await asyncio.wait([self._task])
            if self._undo is not None and hasattr(self, "_result"):
                await self._undo(self._result)
        finally:
            withdrawn.set()
