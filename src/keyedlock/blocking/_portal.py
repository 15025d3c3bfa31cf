"""The background event loop that waits, and renews leases, for all the threads of a process."""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Coroutine
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol, TypeVar, TypeVarTuple

from keyedlock._api.events import logger
from keyedlock._kernel.request import LoopState
from keyedlock._loop import overrides
from keyedlock._loop.threads import ForkSafeLock, never_collect, start_thread, unpatched
from keyedlock._loop.timers import real_monotonic

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_STOP_TIMEOUT = 5.0
_FLUSH_TIMEOUT = 1.0
_TIME_TO_SUSPEND = 0.005
_LOOK_FOR_SIGNALS_EVERY = 1.0
_AN_HOUR = 3600.0
_FAILED = (
    "The background loop of keyedlock.blocking failed. The threads' holds are lost and their waiters get "
    "Closed. The next call starts a new loop."
)

_new_lock = unpatched("_thread", "allocate_lock")


class Wakeup(Protocol):
    """A one-shot event with one waiter. Any thread may `set` it, at any time and more than once."""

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
        if timeout is not None:
            return bool(self._lock.acquire(True, timeout))
        # A signal does not end the wait if another thread gets it, or if it comes just before the sleep.
        while not self._lock.acquire(True, _LOOK_FOR_SIGNALS_EVERY):
            pass
        return True


class GreenletWakeup:
    """Lets the thread's other greenlets run during the wait, as one of them may hold the key."""

    __slots__ = ("_event", "_hub")

    def __init__(self, gevent: ModuleType) -> None:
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


class LoopWakeup:
    """Wakes a task of the loop that it was made on. Any thread may `set` it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.event = asyncio.Event()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self.event.set)


def new_wakeup() -> Wakeup:
    """Return the kind that suits the caller. This is not cached, as gevent may patch after our import."""
    if "gevent" in sys.modules:
        gevent, monkey = import_module("gevent"), import_module("gevent.monkey")
        if monkey.is_anything_patched() or isinstance(gevent.getcurrent(), gevent.Greenlet):
            return GreenletWakeup(gevent)
    return ThreadWakeup()


class _PortalLoop(asyncio.SelectorEventLoop):
    # This loop outlives any test that fakes the clock, and so would the deadlines read from a fake one.
    time = staticmethod(real_monotonic)

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        """Resolve host names on a plain thread, as executors refuse work once the main thread has ended."""
        outcome: asyncio.Future[T] = self.create_future()

        def report(setter: Callable[[Any], None], value: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self.call_soon_threadsafe(lambda: None if outcome.done() else setter(value))

        def work() -> None:
            try:
                report(outcome.set_result, func(*args))
            except Exception as error:
                report(outcome.set_exception, error)

        try:
            start_thread(work, "keyedlock-lookup")
        except RuntimeError:  # Python 3.12.0 to 3.12.2 also refuse new threads once the main one has ended.
            work()
        return outcome


class Portal:
    """Runs the loop on a thread of the operating system's, so that a busy greenlet cannot delay a renewal.

    Attributes:
        waiting_callers: A wakeup for each call in progress. All are set if the loop ends.
        failure: The error that ended the loop, if one did.
    """

    loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.waiting_callers: set[Wakeup | LoopWakeup] = set()
        self.failure: BaseException | None = None
        self._is_closed = False
        self._inbox: deque[Callable[[], object]] = deque()
        self._is_woken = False
        self._resume: Wakeup | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopping = asyncio.Event()
        self._started, self._ended = ThreadWakeup(), ThreadWakeup()
        start_thread(self._run, "keyedlock")
        self._started.wait()
        if self.failure is not None:
            raise self.failure

    @property
    def is_open(self) -> bool:
        """Whether the loop takes calls. Its thread does not survive a fork."""
        return not self._is_closed and self.pid == os.getpid()

    def post(self, action: Callable[[], object], *, force_wakeup: bool = False) -> None:
        """Have the loop call `action`, after all that was posted earlier.

        Ctrl-C in here can leave the loop marked as woken when it was not. After one, pass `force_wakeup`.
        """
        if self.pid != os.getpid():
            return
        self._inbox.append(action)
        if (resume := self._resume) is not None:
            resume.set()
        if force_wakeup or not self._is_woken:
            self._is_woken = True
            with contextlib.suppress(OSError):  # The loop has ended, or a full socket will wake it anyway.
                self._wakeup_writer.send(b"!")

    def spawn(
        self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> asyncio.Task[T]:
        """On the loop: start a task, and keep it alive until it ends."""
        task = self.loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def forget(self, task: asyncio.Task[Any]) -> None:
        """Drop a spawned task during its last step. That saves the loop turn for its done callback."""
        task.remove_done_callback(self._tasks.discard)
        self._tasks.discard(task)

    def flush(self, *, then_suspend: bool = False) -> None:
        """Wait a short time for the releases so far to reach their backends.

        With `then_suspend`, the loop's thread then blocks until the next `post`, if it has nothing to do.
        """
        flushed = ThreadWakeup()
        if self.is_open:
            self.post(lambda: self.spawn(self._flush(flushed, then_suspend)))
            flushed.wait(_FLUSH_TIMEOUT)
        if then_suspend:
            time.sleep(_TIME_TO_SUSPEND)

    def stop(self) -> None:
        """End the loop, which makes each backend release what is held. In an outage, give up waiting."""
        self._is_closed = True
        self.post(self._stopping.set, force_wakeup=True)
        self._ended.wait(_STOP_TIMEOUT)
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
            # Made in this thread, since under gevent a socket or a loop belongs to its thread's hub.
            self._wakeup_writer, self._wakeup_reader = socket.socketpair()
            with self._wakeup_reader, self._wakeup_writer, asyncio.Runner(loop_factory=_PortalLoop) as runner:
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
        # A socket of our own, as `call_soon_threadsafe` makes every call a tenth slower.
        self._wakeup_writer.setblocking(False)
        self._wakeup_reader.setblocking(False)
        self.loop.add_reader(self._wakeup_reader, self._drain_inbox)
        self._started.set()
        await self._stopping.wait()
        self._close()

    def _close(self) -> None:
        self._is_closed = True
        for wakeup in list(self.waiting_callers):
            wakeup.set()

    def _drain_inbox(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)
        self._is_woken = False
        for _ in range(len(self._inbox)):
            if not self._stopping.is_set():
                self._inbox.popleft()()

    async def _flush(self, flushed: Wakeup, then_suspend: bool) -> None:
        found = (dependent.peek() for dependent in overrides.all_dependents())
        states = [state for state in found if isinstance(state, LoopState) and state.loop is self.loop]
        await asyncio.gather(*(state.keyspace.flush() for state in states))
        flushed.set()
        if then_suspend and not any(state.queues for state in states):  # A hold needs its renewals.
            self._resume = resume = ThreadWakeup()
            is_the_only_task = sum(not task.done() for task in self._tasks) == 1
            if is_the_only_task and not self._inbox:
                resume.wait()
            self._resume = None


def uwsgi_may_fork() -> bool:
    """Say whether uWSGI has yet to fork its workers. Until then, each call must leave the loop suspended.

    uWSGI forks without taking or resetting the GIL. A worker hangs for good if another thread had the GIL,
    or was waiting for it, at that moment.
    """
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and hasattr(uwsgi, "worker_id") and uwsgi.worker_id() == 0


@functools.cache
def flush_at_worker_exit(portal: Portal) -> None:
    """Have a `multiprocessing` worker send its last releases. It ends with `os._exit`, so `atexit` cannot."""
    if (util := sys.modules.get("multiprocessing.util")) and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, portal.flush, exitpriority=0)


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
        # Collecting it would close its loop, and unregister sockets from the epoll that the parent shares.
        never_collect(_portals.popitem()[1])


def _stop_at_exit() -> None:
    with _starting.get():
        _exited.add(os.getpid())
        portal = _portals.pop(os.getpid(), None)
        _forget_inherited_portals()
    if portal is not None:
        portal.stop()


# On import rather than on first use, so that the application's own exit handlers run before this one.
atexit.register(_stop_at_exit)
