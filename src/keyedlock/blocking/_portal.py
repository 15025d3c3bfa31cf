"""The one background event loop that does the waiting, and the renewing, for all the threads of a process."""

import asyncio
import atexit
import contextlib
import contextvars
import os
import socket
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

from keyedlock._api.events import logger
from keyedlock._loop.threads import ForkSafeLock, never_collect, start_thread
from keyedlock._loop.timers import real_monotonic
from keyedlock.blocking._wakeups import ThreadWakeup, Wakeup

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_TIME_TO_EXIT = 5.0
_FAILED = (
    "The background loop of keyedlock.blocking failed. The threads' holds are lost and their waiters get "
    "Closed. The next call starts a new loop."
)


class _PortalLoop(asyncio.SelectorEventLoop):
    # This loop outlives any test that fakes the clock, and so would the deadlines read from a fake one.
    time = staticmethod(real_monotonic)

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        """Look up hosts on a plain thread: executors refuse work once the main thread has ended."""
        outcome: asyncio.Future[T] = self.create_future()

        def answer(setter: Callable[[Any], None], value: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self.call_soon_threadsafe(lambda: None if outcome.done() else setter(value))

        def work() -> None:
            try:
                answer(outcome.set_result, func(*args))
            except Exception as error:
                answer(outcome.set_exception, error)

        try:
            start_thread(work, "keyedlock-lookup")
        except RuntimeError:  # By then, Python 3.12.0 to 3.12.2 refuse new threads too.
            work()
        return outcome


class Portal:
    """The loop has a real thread even under gevent, so that a busy greenlet cannot delay a renewal."""

    loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self.pid = os.getpid()
        # One for each call under way, to tell its caller if the loop ends.
        self.unanswered: set[Wakeup] = set()
        self._is_closed = False
        self._inbox: deque[Callable[[], object]] = deque()
        self._is_woken = False
        self._sleep: Wakeup | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopping = asyncio.Event()
        self._started, self._ended = ThreadWakeup(), ThreadWakeup()
        self.failure: BaseException | None = None
        start_thread(self._run, "keyedlock")
        self._started.wait()
        if self.failure is not None:
            raise self.failure

    @property
    def is_open(self) -> bool:
        """Whether the loop takes calls. The thread does not survive a fork."""
        return not self._is_closed and self.pid == os.getpid()

    def post(self, action: Callable[[], object], *, insist: bool = False) -> None:
        """Have the loop call `action`, after all that was posted earlier.

        Whoever was interrupted in here must post again and `insist`, as the loop may not have been woken.
        """
        if self.pid != os.getpid():
            return
        self._inbox.append(action)
        if (sleep := self._sleep) is not None:
            sleep.set()
        if insist or not self._is_woken:
            self._is_woken = True
            with contextlib.suppress(OSError):  # The loop has ended, or has plenty to wake it.
                self._button.send(b"!")

    def spawn(
        self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> asyncio.Task[T]:
        """On the loop: start a task and keep it alive."""
        task = self.loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def forget(self, task: asyncio.Task[Any]) -> None:
        """Let go of a spawned task in its last step, which saves the loop a turn."""
        task.remove_done_callback(self._tasks.discard)
        self._tasks.discard(task)

    def sleep_until_posted(self) -> None:
        """In a spawned task: stop the loop's thread, timers and all, unless other work is under way."""
        self._sleep = sleep = ThreadWakeup()
        if not self._inbox and sum(not task.done() for task in self._tasks) == 1:
            sleep.wait()
        self._sleep = None

    def stop(self) -> None:
        """End the loop, at which each backend releases what is held. An outage delays this only so long."""
        self._is_closed = True
        self.post(self._stopping.set, insist=True)
        self._ended.wait(_TIME_TO_EXIT)
        self._close()

    def fail(self, error: BaseException) -> None:
        """On the loop's thread: end the loop because of `error`. The next call starts another."""
        if not self._is_closed:
            self.failure = error
            if hasattr(self, "loop"):  # Otherwise it never started, and the constructor raises the error.
                logger.error(_FAILED, exc_info=error)
        self._stopping.set()
        self._close()

    def _run(self) -> None:
        try:
            # Made in this thread, since under gevent a loop belongs to the hub of the thread that made it.
            self._button, self._bell = socket.socketpair()
            with self._bell, self._button, asyncio.Runner(loop_factory=_PortalLoop) as runner:
                try:
                    runner.run(self._serve(), context=contextvars.Context())
                except BaseException as error:
                    self.fail(error)  # Before the runner cancels the calls, so that they learn why.
        except BaseException as error:
            self.fail(error)
        finally:
            self._started.set()
            self._ended.set()

    async def _serve(self) -> None:
        self.loop = asyncio.get_running_loop()
        # `call_soon_threadsafe` would do, but makes every call a tenth slower.
        self._button.setblocking(False)
        self._bell.setblocking(False)
        self.loop.add_reader(self._bell, self._empty_inbox)
        self._started.set()
        await self._stopping.wait()
        self._close()

    def _close(self) -> None:
        self._is_closed = True
        for wakeup in list(self.unanswered):
            wakeup.set()

    def _empty_inbox(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(4096)
        self._is_woken = False
        for _ in range(len(self._inbox)):
            if not self._stopping.is_set():
                self._inbox.popleft()()


# By process id, because uWSGI forks without running the hooks of `os.register_at_fork`.
_portals: dict[int, Portal] = {}
_starting = ForkSafeLock()
_exited: set[int] = set()


def open_portal() -> Portal | None:
    """Return this process's portal, starting one if need be, or `None` once the interpreter is exiting."""
    if (portal := existing_portal()) is not None and portal.failure is None:
        return portal
    pid = os.getpid()
    with _starting.get():
        if pid in _portals and _portals[pid].failure is not None:
            # Wait for its loop to end, as a primitive in memory refuses a second one until then.
            _portals.pop(pid).stop()
        if pid not in _portals and pid not in _exited:
            _forget_inherited_portals()
            _portals[pid] = Portal()
        return _portals.get(pid)


def existing_portal() -> Portal | None:
    return _portals.get(os.getpid())


def _forget_inherited_portals() -> None:
    while _portals:
        never_collect(_portals.popitem()[1])  # Closing its loop would take the parent's sockets off it.


def _stop_at_exit() -> None:
    with _starting.get():
        _exited.add(os.getpid())
        portal = _portals.pop(os.getpid(), None)
        _forget_inherited_portals()
    if portal is not None:
        portal.stop()


# On import rather than on first use, so that the application's own exit handlers run before this one.
atexit.register(_stop_at_exit)
