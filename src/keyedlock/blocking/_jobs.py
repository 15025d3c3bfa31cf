"""`Limiter.run` with a `job_id` or a `retry`: the job runs on the loop, and its function in the thread."""

import asyncio
import contextlib
import contextvars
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
from keyedlock.blocking._calls import Relay, current_caller, latest_caller
from keyedlock.blocking._portal import Portal

T = TypeVar("T")


class _RetryMarker(Exception):
    """Stands in for a `StopIteration`, which cannot pass through a coroutine."""


class ThreadJob:
    """Runs an `InlineJob` on the loop. Its function gives the hold to the thread, which calls the user's."""

    # The error that the thread wants retried, and after how long.
    _failure: Exception | None = None
    _delay = 0.0

    def __init__(self, factory: RequestFactory[Any], retry: Retries | None) -> None:
        self._factory = factory
        self._retry = retry
        self._attempts = Attempts(retry)
        self._relay: Relay[Hold[Any]] = Relay(factory.subject.label, contextvars.copy_context())
        self._caller = current_caller()

    def run(
        self, key: Hashable, terms: Terms, job_id: Hashable | None, attempt: Callable[[Portal, Hold[Any]], T]
    ) -> T:
        return self._relay.run(partial(self._run_job, key, terms, job_id), partial(self._serve, attempt))

    def _serve(self, attempt: Callable[[Portal, Hold[Any]], T], hold: Hold[Any] | None) -> T:
        while True:
            assert hold is not None
            latest_caller.set(self._caller)  # So that nested calls see the job's hold as their own.
            try:
                return attempt(self._relay.portal, hold)
            except Exception as error:
                # Decide in the thread, as the user's `on` and `delay` functions may block.
                if (delay := self._attempts.delay_after(error)) is None:
                    raise
                self._failure = _RetryMarker() if isinstance(error, StopIteration) else error
                self._delay = delay
                if (hold := self._relay.answer(self._failure)) is None:
                    raise  # The job was cancelled during this attempt.

    async def _run_job(self, key: Hashable, terms: Terms, job_id: Hashable | None) -> None:
        self._caller.blocks.act()
        # The loop follows the thread's decision. It needs only the delay, and whether there is a limit.
        retry = self._retry and (
            Retry(None, on=lambda _: self._attempts.is_endless, delay=lambda *_: self._delay),
            Retry(MAX_COUNT, delay=lambda *_: self._delay),
        )
        try:
            await InlineJob(self._factory, key, terms, self._attempt, (), job_id, retry).run()
        except Exception as error:
            if error is not self._failure:
                raise
        finally:
            self._failure = None  # Its traceback refers to this object.

    async def _attempt(self) -> None:
        hold = innermost_hold(self._factory.states.get())
        assert hold is not None
        failure = self._relay.ask(hold)
        while not failure.done() and self._relay.portal.is_open:
            # `Limiter.cancel` cannot stop the thread, so keep the key until the thread is done.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([failure])
        if failure.done() and failure.result() is not None:
            raise failure.result()
