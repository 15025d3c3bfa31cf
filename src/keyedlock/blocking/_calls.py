"""Waiting in a thread for a coroutine, or an async context manager, that runs on the background loop."""

import asyncio
import contextvars
import functools
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from types import FrameType
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from keyedlock._api.errors import Closed
from keyedlock._kernel.blocks import ThreadBlocks
from keyedlock.blocking._portal import (
    LoopWakeup,
    Portal,
    Wakeup,
    existing_portal,
    flush_at_worker_exit,
    new_wakeup,
    open_portal,
    uwsgi_may_fork,
)

T = TypeVar("T")
Q = TypeVar("Q")
W = TypeVar("W")

_CANCEL_TIMEOUT = 1.0


class Caller(NamedTuple):
    """Whose open blocks a call is inside of, for `Deadlock` and for draining.

    A thread alone does not identify a caller. A pool's thread may enter a block for one request, as in a
    FastAPI dependency, and serve another request while that block is open. So a caller is a thread within one
    context, which frameworks copy for each call, and within one job of a `ThreadPoolExecutor`.
    """

    identity: tuple[int, int, object]
    blocks: ThreadBlocks


latest_caller: contextvars.ContextVar[Caller | None] = contextvars.ContextVar(
    "keyedlock.blocking.caller", default=None
)


def current_caller() -> Caller:
    current_greenlet = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    thread_id = threading.get_ident() if current_greenlet is None else id(current_greenlet())
    identity = (os.getpid(), thread_id, _executor_job())
    caller = latest_caller.get()
    # Reuse a caller only while it has an open block. Otherwise every copy of this context would share it.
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


def portal_for(label: str) -> Portal:
    """Return the portal, or raise if the calling thread must not block on it."""
    if (loop := asyncio._get_running_loop()) is None:
        return running_portal(label)
    if (own := existing_portal()) is not None and loop is own.loop:
        raise RuntimeError(f"{label} cannot be used from on_event, which runs on keyedlock's own thread.")
    raise running_loop_error(label)


def running_portal(label: str) -> Portal:
    if (portal := open_portal()) is None:
        raise _exiting_error(label)
    return portal


def running_loop_error(label: str) -> RuntimeError:
    kind = label.split()[0].replace("CommandQueue", "commands.CommandQueue")
    return RuntimeError(
        f"{label} from keyedlock.blocking would block this thread's running event loop. Use the async class "
        f"keyedlock.{kind}, or move the call to a thread with asyncio.to_thread."
    )


def _exiting_error(label: str) -> BaseException:
    if threading.current_thread().daemon:
        return SystemExit()  # Python is about to kill the thread, and this ends it without a traceback.
    return Closed(f"{label}: the interpreter is exiting.")


def call(label: str, work: Callable[[], Awaitable[T]]) -> T:
    """Return `await work()`, for work that leaves nothing to undo if the wait is interrupted."""
    return PortalCall(portal_for(label), work).result(label)


class PortalCall(Generic[T]):
    """`work()`, awaited in a task on the loop, with a copy of the caller's context variables.

    If the caller is interrupted and the work has already succeeded, `undo` is given the result.
    """

    _result: T
    _error: BaseException | None = None
    _task: asyncio.Task[None] | None = None
    _done: Wakeup | LoopWakeup | None = None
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

    def result(self, label: str) -> T:
        """Return the result. If the wait is interrupted, as by Ctrl-C, the work is cancelled or undone."""
        # The task takes on the caller's open blocks, so rules such as `Deadlock` apply to the thread.
        self._context.run(current_caller().blocks.act)
        try:
            self._wait()
            if hasattr(self, "_result"):
                return self._result
        except BaseException:
            self._withdraw().wait(_CANCEL_TIMEOUT)  # So that an `except` clause finds nothing queued or held.
            raise
        return self._raise(label)

    async def result_async(self, label: str) -> T:
        """Do as `result`, for a task of another loop. If cancelled, it does not wait for the undoing."""
        self._context.run(ThreadBlocks().act)
        self._done = done = LoopWakeup()
        self._portal.waiting_callers.add(done)
        try:
            if self._portal.is_open:
                self._portal.post(self._start)
                await done.event.wait()
        except BaseException:
            self._withdraw()
            raise
        finally:
            self._portal.waiting_callers.discard(done)
        return self._result if hasattr(self, "_result") else self._raise(label)

    def _raise(self, label: str) -> NoReturn:
        try:
            if self._portal.failure is not None:
                text = f"{label}: the background loop failed, and the next call starts a new one."
                raise Closed(text) from self._portal.failure
            raise self._error if self._error is not None and self._portal.is_open else _exiting_error(label)
        finally:
            self._error = None  # Its traceback refers to this object, which would make a cycle.

    def finish(self, wait: bool = True) -> None:
        """Run work that releases something. Unlike with `result`, an interruption does not cancel it."""
        try:
            # Never block a running loop. It may even be ours, if it collects a generator that is in a block.
            if (wait or uwsgi_may_fork()) and asyncio._get_running_loop() is None:
                self._wait()
            else:
                self._portal.post(self._start)
                flush_at_worker_exit(self._portal)
        except BaseException:
            self.start_in_background()
            raise
        if self._error is not None:
            raise self._error

    def start_in_background(self) -> None:
        """After an interruption, make sure that the work starts. Do not wait for it."""
        self._portal.post(self._start, force_wakeup=True)

    def _wait(self) -> None:
        portal = self._portal
        self._done = done = new_wakeup()
        portal.waiting_callers.add(done)
        try:
            if portal.is_open:
                portal.post(self._start)
                done.wait()
        finally:
            portal.waiting_callers.discard(done)
        if uwsgi_may_fork():
            portal.flush(then_suspend=True)

    def _withdraw(self) -> Wakeup:
        """Cancel or undo the work, and return what is set once that is done."""
        withdrawn = new_wakeup()
        self._portal.post(lambda: self._portal.spawn(self._cancel_or_undo(withdrawn)), force_wakeup=True)
        return withdrawn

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
            # Free the task here. That runs a weakref callback, which in the caller's thread could swallow
            # a Ctrl-C.
            self._task = None
            if self._done is not None:
                self._done.set()

    async def _cancel_or_undo(self, withdrawn: Wakeup) -> None:
        try:
            if self._task is not None:
                self._task.cancel()
                await asyncio.wait([self._task])
            if self._undo is not None and hasattr(self, "_result"):
                await self._undo(self._result)
        finally:
            withdrawn.set()


class Relay(Generic[Q]):
    """Work on the loop that needs a thread to call the user's function. It asks one question at a time."""

    result: Any = None  # What the work returned.
    _task: asyncio.Task[Any] | None = None
    _last_asked: asyncio.Future[Any] | None = None
    _with_thread: asyncio.Future[Any] | None = None
    _is_over = False

    def __init__(self, label: str, context: contextvars.Context) -> None:
        self.portal = portal_for(label)
        self._label = label
        self._context = context
        self._questions: asyncio.Queue[tuple[Q, asyncio.Future[Any]] | None] = asyncio.Queue()

    def ask(self, question: Q) -> asyncio.Future[Any]:
        """On the loop: return a future of the thread's answer, which is `None` if `end` comes first."""
        self._last_asked = answer = self.portal.loop.create_future()
        self._questions.put_nowait((question, answer))
        return answer

    def run(self, work: Callable[[], Coroutine[Any, Any, Any]], serve: Callable[[Q | None], T]) -> T:
        """Start `work`, and return `serve` of its first question. The work ends when that call does."""
        try:
            return serve(PortalCall(self.portal, functools.partial(self._start, work)).result(self._label))
        finally:
            try:
                self.end()
            except BaseException:  # Ctrl-C may have struck before `finish` reached its own `try`.
                PortalCall(self.portal, self._end).start_in_background()
                raise

    def answer(self, answer: object) -> Q | None:
        """Return the next question, or `None` if the work is over, or raise the work's error."""
        return PortalCall(self.portal, functools.partial(self._answer, answer)).result(self._label)

    def end(self) -> None:
        """In any thread: cancel the work, and wait for it to end."""
        PortalCall(self.portal, self._end).finish()

    async def _start(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Q | None:
        if self._is_over:
            return None
        self._task = self.portal.spawn(work(), self._context)
        self._task.add_done_callback(lambda _: self._questions.put_nowait(None))
        return await self._answer(None)

    async def _answer(self, answer: object) -> Q | None:
        _resolve(self._with_thread, answer)
        while (asked := await self._questions.get()) is not None:
            question, self._with_thread = asked
            if not self._with_thread.done():  # Otherwise the work has stopped waiting for the answer.
                return question
        if self._task is not None and not self._task.cancelled():
            self.result = self._task.result()
        return None

    async def _end(self) -> None:
        self._is_over = True
        if self._task is not None:
            self._task.cancel()
            _resolve(self._last_asked, None)
            await asyncio.gather(self._task, return_exceptions=True)
        # Free the task on the loop, as in `PortalCall._run`. An answer may be an error that refers to us.
        self._task = self._last_asked = self._with_thread = None


def _resolve(future: asyncio.Future[Any] | None, result: object) -> None:
    if future is not None and not future.done():
        future.set_result(result)


class _GuardedExit:
    """A descriptor for `SyncBlock.__exit__`, which releases the key even if Ctrl-C prevents the call.

    Ctrl-C can strike as a function starts, before any `try` of its own. But `with` looks up `__exit__` before
    it enters, and keeps it until the statement ends. So if that object is freed while the block is still
    open, the exit was interrupted, and a weakref callback does the release.
    """

    def __get__(self, block: "SyncBlock[Any, Any] | None", owner: object = None) -> Callable[..., None]:
        if block is None:
            return SyncBlock._exit
        # Not a bound method, which Python would unpack and free before the call.
        leave = functools.partial(SyncBlock._exit, block)
        if block._portal is None:
            block._watch = weakref.ref(leave, block._abandon)
        return leave


class SyncBlock(Generic[T, W]):
    """An async context manager as a plain one, which any thread may exit.

    `wrap` turns the async block's value into the one that the thread gets.
    """

    _portal: Portal | None = None
    _watch: object = None
    _is_open = False

    def __init__(
        self,
        label: str,
        block: AbstractAsyncContextManager[T, None],
        wrap: Callable[[Portal, T], W],
        waits_for_exit: bool = True,
    ) -> None:
        self._label = label
        self._block = block
        self._wrap = wrap
        self._waits_for_exit = waits_for_exit

    def __enter__(self) -> W:
        self._portal = portal = portal_for(self._label)
        return PortalCall(portal, self._enter, self._undo).result(self._label)

    __exit__ = _GuardedExit()

    async def __aenter__(self) -> NoReturn:
        raise running_loop_error(self._label)

    async def __aexit__(self, *exc_info: object) -> None:
        """Never reached, but `async with` looks for it first."""

    def _exit(self, *exc_info: Any) -> None:
        if self._portal is not None:
            PortalCall(self._portal, functools.partial(self._leave, *exc_info)).finish(self._waits_for_exit)
        self._watch = None

    def _abandon(self, watch: object) -> None:
        self._watch = None
        if self._is_open and self._portal is not None:
            PortalCall(self._portal, self._undo).start_in_background()

    async def _enter(self) -> W:
        # Wrap on the loop. In the thread, a Ctrl-C could strike after the key was taken and before `with`.
        assert self._portal is not None
        entered = await self._block.__aenter__()
        self._is_open = True
        return self._wrap(self._portal, entered)

    async def _leave(self, *exc_info: Any) -> None:
        if self._is_open:
            self._is_open = False
            await self._block.__aexit__(*exc_info)

    async def _undo(self, entered: object = None) -> None:
        await self._leave(asyncio.CancelledError, asyncio.CancelledError(), None)
