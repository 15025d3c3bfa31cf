"""`Limiter.run` with a `job_id` or a `retry`: the job runs on the loop, and its function in the thread."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from keyedlock._api.checks import MAX_COUNT
from keyedlock._api.hold import Hold
from keyedlock._api.retry import Attempts, Retries, Retry
from keyedlock._api.terms import Terms
from keyedlock._jobs.calls import innermost_hold
from keyedlock._jobs.jobs import InlineJob
from keyedlock._kernel.factory import RequestFactory
from keyedlock.blocking._calls import PortalCall, current_caller, latest_caller, portal_for
from keyedlock.blocking._portal import Portal

T = TypeVar("T")


class _RetryMarker(Exception):
    """Stands in for a `StopIteration`, which cannot pass through a coroutine."""


class ThreadJob:
    """Runs an `InlineJob` on the loop. Its function, `_attempt`, waits while the thread calls the user's."""

    _admitted: asyncio.Future[Hold[Any] | None]
    _task: asyncio.Task[None] | None = None
    # The error that the thread wants retried, and after how long.
    _failure: Exception | None = None
    _delay = 0.0

    def __init__(
        self,
        factory: RequestFactory[Any],
        key: Hashable,
        terms: Terms,
        job_id: Hashable | None,
        retry: Retries | None,
    ) -> None:
        self._factory = factory
        self._attempts = Attempts(retry)
        # The loop follows the thread's decision. It needs only the delay, and whether there is a limit.
        retry_on_the_loop = retry and (
            Retry(None, on=lambda _: self._attempts.is_endless, delay=lambda *_: self._delay),
            Retry(MAX_COUNT, delay=lambda *_: self._delay),
        )
        self._new_job = partial(InlineJob, factory, key, terms, self._attempt, (), job_id, retry_on_the_loop)
        self._portal = portal_for(factory.subject.label)
        self._attempted = asyncio.Event()
        self._caller = current_caller()

    def run(self, attempt: Callable[[Portal, Hold[Any]], T]) -> T:
        try:
            hold = self._next_hold()
            while True:
                assert hold is not None
                latest_caller.set(self._caller)  # So that nested calls see the job's hold as their own.
                try:
                    return attempt(self._portal, hold)
                except Exception as error:
                    # Decide in the thread, as the user's `on` and `delay` functions may block.
                    if (delay := self._attempts.delay_after(error)) is None:
                        raise
                    self._failure = _RetryMarker() if isinstance(error, StopIteration) else error
                    self._delay = delay
                    if (hold := self._next_hold()) is None:
                        raise
        finally:
            try:
                PortalCall(self._portal, self._end).finish()
            except BaseException:  # Ctrl-C may have struck before `finish` reached its own `try`.
                PortalCall(self._portal, self._end).start_in_background()
                raise

    def _next_hold(self) -> Hold[Any] | None:
        """Return the next attempt's hold, or `None` if the job was cancelled during the last."""
        return PortalCall(self._portal, self._wait_for_admission).result(self._factory.subject.label)

    async def _wait_for_admission(self) -> Hold[Any] | None:
        self._admitted = self._portal.loop.create_future()
        self._task = self._task or self._portal.spawn(self._run_job())
        self._attempted.set()
        return await self._admitted

    async def _end(self) -> None:
        if self._task is None:
            return
        self._failure = None
        self._attempted.set()
        if self._admitted.cancelled():
            self._task.cancel()
        await asyncio.wait([self._task])
        self._task = None  # Free it on the loop: see `PortalCall._run`.
        del self._new_job  # It refers to this object, and the cycle would keep the caller's error alive.

    async def _run_job(self) -> None:
        self._caller.blocks.act()
        try:
            await self._new_job().run()
        except Exception as error:
            if not self._admitted.done():
                if error is self._failure:
                    self._admitted.set_result(None)
                else:
                    self._admitted.set_exception(error)

    async def _attempt(self) -> None:
        if self._admitted.done():
            return  # The thread was interrupted just as it was admitted.
        self._attempted.clear()
        self._failure = None
        self._admitted.set_result(innermost_hold(self._factory.states.get()))
        while not self._attempted.is_set() and self._portal.is_open:
            # `Limiter.cancel` cannot stop the thread, so keep the key until the thread is done.
            with contextlib.suppress(asyncio.CancelledError):
                await self._attempted.wait()
        if self._failure is not None:
            raise self._failure
