"""Waiting for work to end: `wait_all` and `aclose`."""

import asyncio
from typing import Any

from keyedlock._api.errors import Closed, Deadlock
from keyedlock._jobs.jobs import Job
from keyedlock._kernel.blocks import still_deadlocked
from keyedlock._kernel.deadlock import detector_of
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.long_waits import state_of
from keyedlock._kernel.request import HELD, Acquisition, LoopState, Work, enclosing_requests

# Once `aclose` is out of time, it waits only this long for a backend to hear of the withdrawals.
_LAST_FLUSH_SECONDS = 0.5


async def wait_all(factory: RequestFactory[Any], timeout: float | None) -> None:
    here = factory.states.get()
    await _check_outside(here, "wait_all")
    deadline = None if timeout is None else here.clock() + timeout
    if await _wait_for(here, set(here.all_work()), deadline):
        raise _out_of_time(here)
    await _flush(factory, deadline)


async def close(factory: RequestFactory[Any], timeout: float | None) -> None:
    here = factory.states.get()
    await _check_outside(here, "aclose")
    deadline = None if timeout is None else here.clock() + timeout
    here.close()
    # Work that is being drained may ask for more, and that is drained too.
    while not await _wait_for(here, set(here.all_work()), deadline):
        if not here.queues and not here.other_work:
            return await _flush(factory, deadline)
    here.aborted = True
    # Last first, so that turning one waiter away does not admit the one behind it.
    work = here.all_work()[::-1]
    await _wait_for(
        here, {w for w in work if w.abort(Closed("it was closed while this request waited"))}, None
    )
    await _flush(factory, here.clock() + _LAST_FLUSH_SECONDS)
    raise _out_of_time(here)


async def _check_outside(here: LoopState, method: str) -> None:
    def own_keys() -> list[Any]:
        return [request.key for request in enclosing_requests(own=True) if request.loop_state is here]

    if await still_deadlocked(own_keys):
        raise here.subject.error(
            Deadlock, own_keys()[-1], f"{method}() would wait for the task that called it"
        )


async def _wait_for(here: LoopState, unfinished: set[Work], deadline: float | None) -> bool:
    """Wait for the work to end, always yielding to the loop. Say whether any had not by `deadline`."""
    over = asyncio.Event()

    def on_end(work: Work, error: BaseException | None) -> None:
        unfinished.remove(work)
        if not unfinished:
            over.set()

    here.watch(unfinished, on_end)
    timer = None if deadline is None else here.loop.call_at(deadline, over.set)
    try:
        work, stalls = over.wait() if unfinished else asyncio.sleep(0), detector_of(here.loop).stalls
        await stalls.wait(work, here.report.log, lambda: _describe(here, unfinished), unfinished.__len__)
    finally:
        if timer is not None:
            timer.cancel()
        here.unwatch(unfinished, on_end)
    return bool(unfinished)


def _describe(here: LoopState, unfinished: set[Work]) -> str:
    holds = (work.hold if isinstance(work, Job) else work for work in unfinished)
    requests = (hold.request for hold in holds if isinstance(hold, Acquisition))
    first = max(requests, key=lambda request: request.state is HELD, default=None)
    return f"the work of {here.subject.label} to end" + ("" if first is None else f". {state_of(first)}")


async def _flush(factory: RequestFactory[Any], deadline: float | None) -> None:
    """Let the releases reach the backend. The work is done, so running out of time here is no error."""
    try:
        async with asyncio.timeout_at(deadline):
            await factory.flush()
    except TimeoutError:
        return


def _out_of_time(here: LoopState) -> TimeoutError:
    return TimeoutError(f"{here.subject.label}: work was still unfinished when the timeout passed.")
