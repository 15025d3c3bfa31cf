"""What keeps a view's hold after the view has ended: its streamed response, and its calls in threads."""

import asyncio
import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from django.core.signals import request_finished, request_started

from keyedlock._transactions import Keeper
from keyedlock.django._transactions import enclosing_holds


def _end(streams: list[Keeper], error: BaseException | None) -> None:
    while streams:
        streams.pop().end(error)


class _Unclosed:
    """The streams of one thread's current request.

    Under ASGI each request has a thread, whose end is the only sign that a body has raised.
    """

    def __init__(self) -> None:
        self.streams: list[Keeper] = []
        weakref.finalize(self, _end, self.streams, GeneratorExit()).atexit = False


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.unclosed = _Unclosed()


_thread = _PerThread()


def new_stream() -> Keeper:
    """Return a keeper that ends with the request at the latest. Call it on the request's thread.

    Django does not close a response that a middleware replaces, nor under ASGI one whose body raises or whose
    client left early. Such a response is often in a reference cycle, so its collection may come too late.
    """
    _thread.unclosed.streams.append(stream := Keeper())
    return stream


def end_when_closed(response: Any, stream: Keeper) -> None:
    dropped = weakref.finalize(response, stream.end, GeneratorExit())
    response._resource_closers += [stream.end, dropped.detach, _forget_streams]


def _forget_streams(**signal_arguments: object) -> None:
    """A test may keep a stream open beside other requests, whose ends must not be taken for its own."""
    _thread.unclosed.streams.clear()


def _end_streams(**signal_arguments: object) -> None:
    _end(_thread.unclosed.streams, None)


request_started.connect(_forget_streams)
request_finished.connect(_end_streams)


def keep_holds_for_threads() -> None:
    """From now on, what an open block hands to one of this loop's executors keeps that block's holds.

    Cancelling `sync_to_async` or `asyncio.to_thread` ends the wait, and the function runs on. Only the loop's
    `run_in_executor` sees all such calls, so this wraps that method.
    """
    loop: Any = asyncio.get_running_loop()
    if not hasattr(loop, "keyedlock_keeps_holds"):
        loop.keyedlock_keeps_holds = True
        loop.run_in_executor = functools.partial(_run_in_executor, loop, loop.run_in_executor)


def _run_in_executor(
    loop: asyncio.AbstractEventLoop,
    original: Callable[..., Any],
    executor: Executor | None,
    func: Callable[..., Any],
    *args: Any,
) -> Any:
    kept = enclosing_holds()
    if not kept:
        return original(executor, func, *args)
    # The executor's future, unlike the loop's, cannot be cancelled once the function has started.
    work = (_DefaultExecutor(original) if executor is None else executor).submit(func, *args)
    keeper = Keeper(*kept)
    work.add_done_callback(lambda _: keeper.end())
    return asyncio.wrap_future(work, loop=loop)


class _DefaultExecutor:
    """Stands for the executor that a loop uses for `None`, which it does not give out."""

    def __init__(self, run_in_executor: Callable[..., Any]) -> None:
        self._run_in_executor = run_in_executor

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        work: Future[Any] = Future()

        def run() -> None:
            if work.set_running_or_notify_cancel():
                try:
                    work.set_result(function(*args))
                except BaseException as error:
                    work.set_exception(error)

        self._run_in_executor(None, run)
        return work
