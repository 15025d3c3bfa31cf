"""A reaper whose `is_alive` is a plain function, called in the thread that runs it."""

import asyncio
import contextvars
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

import keyedlock
from keyedlock import Claim, Sweep
from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.keys import K
from keyedlock.blocking._calls import PortalCall, ask, portal_for
from keyedlock.blocking._face import with_linked_docs
from keyedlock.blocking._portal import existing_portal
from keyedlock.blocking._unique import UniqueJobs

T = TypeVar("T")


class _Interview(Generic[T]):
    """On the loop: runs a reaper's work, and passes its questions to a thread one by one."""

    def __init__(self, work: Callable[[Callable[[Claim[Any]], Any]], Coroutine[Any, Any, T]]) -> None:
        self.task: asyncio.Task[T] | None = None
        self._work = work
        self._questions: asyncio.Queue[tuple[Claim[Any], asyncio.Future[Any]] | None] = asyncio.Queue()
        self._answer: asyncio.Future[Any] | None = None
        self._is_over = False

    async def next_question(self, answer: object) -> Claim[Any] | None:
        """Answer the last question, maybe with an error. Return the next, or `None` if the work is over."""
        if self.task is None:
            if self._is_over:
                return None
            self.task = asyncio.create_task(self._work(self._put_question), context=contextvars.Context())
            self.task.add_done_callback(lambda _: self._questions.put_nowait(None))
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(answer)
        while (question := await self._questions.get()) is not None:
            claim, self._answer = question
            if not self._answer.done():  # Otherwise its cycle has run out of time.
                return claim
        return None

    async def end(self) -> None:
        self._is_over = True
        if self.task is not None and self.task.cancel():
            await asyncio.wait([self.task])

    async def _put_question(self, claim: Claim[Any]) -> Any:
        pending = asyncio.get_running_loop().create_future()
        self._questions.put_nowait((claim, pending))
        if isinstance(answer := await pending, Exception):
            raise answer
        return answer


@with_linked_docs
class Reaper(Generic[K]):
    """[keyedlock.Reaper][] for a `blocking.UniqueJobs`.

    `is_alive` is a plain function. It is called in the thread that calls `run` or `sweep`, for one claim at a
    time, so it may use that thread's database connection. Nothing can interrupt it: give its I/O a timeout.
    """

    def __init__(
        self,
        unique: UniqueJobs[K],
        is_alive: Callable[[Claim[K]], bool | None],
        *,
        interval: Duration = 600,
        grace: Duration = 10,
        batch: int = 1000,
        timeout: Duration = 10,
    ) -> None:
        if not isinstance(unique, UniqueJobs):
            kind = f"{type(unique).__module__}.{type(unique).__name__}"
            raise TypeError(f"blocking.Reaper needs a keyedlock.blocking.UniqueJobs, not {kind}.")
        self._label = f"Reaper of {unique._label}"
        checks.plain_function(f"{self._label}: is_alive", is_alive)
        self._is_alive = is_alive
        self._new_reaper = functools.partial(
            keyedlock.Reaper,
            unique._inner,
            interval=interval,
            grace=grace,
            batch=batch,
            timeout=timeout,
            concurrency=1,
        )
        self._new_reaper(is_alive)  # A bad option is refused now.
        self._runs: set[_Interview[Any]] = set()
        self._is_closed = False

    def run(self) -> None:
        """As [keyedlock.Reaper.run][]. It blocks until `close` is called, or it is interrupted."""
        interview: _Interview[None] = _Interview(lambda is_alive: self._new_reaper(is_alive).run())
        self._runs.add(interview)
        try:
            if not self._is_closed:
                self._answer_questions(interview)
        finally:
            self._runs.discard(interview)
        if interview.task is not None and not interview.task.cancelled():
            interview.task.result()

    def sweep(self) -> Sweep:
        """As [keyedlock.Reaper.sweep][]."""
        interview = _Interview(lambda is_alive: self._new_reaper(is_alive).sweep())
        self._answer_questions(interview)
        assert interview.task is not None
        return interview.task.result()

    def close(self) -> None:
        """Make `run` return, in whichever thread it is, so that another process takes over. This is final."""
        self._is_closed = True
        if (portal := existing_portal()) is not None:
            for interview in list(self._runs):
                PortalCall(portal, interview.end).finish()

    def _answer_questions(self, interview: _Interview[Any]) -> None:
        portal = portal_for(self._label)
        answer: object = None
        try:
            while (claim := ask(self._label, functools.partial(interview.next_question, answer))) is not None:
                try:
                    answer = self._is_alive(claim)
                except Exception as error:
                    answer = error
        finally:
            PortalCall(portal, interview.end).finish()
