"""The thread on which a blocking client is called."""

import asyncio
import concurrent.futures
import functools
import queue
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

_LOOP_CHECK_SECONDS = 0.5


class ClientThread:
    """Runs calls one at a time, in order.

    An executor would not do. A rebalance callback waits for the loop, and must run the loop's calls, such
    as a commit, meanwhile. And a call that is stuck on a silent broker must not keep the process alive.

    Attributes:
        is_in_callback: Whether the current call is being run from inside another, by `run_on_loop`.
    """

    def __init__(self, name: str, on_end: Callable[[], object]) -> None:
        self.is_in_callback = False
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._ending = False
        self._ended: concurrent.futures.Future[object] = concurrent.futures.Future()
        threading.Thread(target=self._run, args=[on_end], name=name, daemon=True).start()

    def call(self, fn: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        """Queue a call. Cancelling the future withdraws one that has not started."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._calls.put(functools.partial(_call_into, future, fn, *args))
        return asyncio.wrap_future(future, loop=self._loop)

    def end(self) -> asyncio.Future[object]:
        """Run `on_end` after the call in progress, and end. That also happens if the loop is closed."""
        self._ending = True
        self._calls.put(_wake)
        self._ended.set_running_or_notify_cancel()  # So that a caller who gives up cannot cancel it.
        return asyncio.wrap_future(self._ended, loop=self._loop)

    def run_on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T | None:
        """From inside a call, return the coroutine's result, or `None` if the loop ends first."""
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            return None
        future.add_done_callback(lambda _: self._calls.put(_wake))
        was_in_callback, self.is_in_callback = self.is_in_callback, True
        self._serve_until(future.done)
        self.is_in_callback = was_in_callback
        return future.result() if future.done() and not future.cancelled() else None

    def _run(self, on_end: Callable[[], object]) -> None:
        self._serve_until(lambda: self._ending)
        _settle(self._ended, on_end)

    def _serve_until(self, is_over: Callable[[], bool]) -> None:
        while not is_over() and not self._loop.is_closed():
            with suppress(queue.Empty):
                self._calls.get(timeout=_LOOP_CHECK_SECONDS)()


def _call_into(future: concurrent.futures.Future[T], fn: Callable[..., T], *args: object) -> None:
    if future.set_running_or_notify_cancel():
        _settle(future, fn, *args)


def _settle(future: concurrent.futures.Future[T], fn: Callable[..., T], *args: object) -> None:
    try:
        future.set_result(fn(*args))
    except Exception as error:
        future.set_exception(error)


def _wake() -> None:
    """Do nothing. Queueing this wakes the thread, so that it checks whether its wait is over."""
