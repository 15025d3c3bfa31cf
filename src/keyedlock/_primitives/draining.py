"""Waiting for work to end: `wait_all` and `aclose`."""

import asyncio
from collections.abc import Iterable
from typing import Any

from keyedlock._core.errors import Closed, Deadlock
from keyedlock._primitives.actors import actor_of
from keyedlock._primitives.deadlock import lasts
from keyedlock._primitives.session import Session
from keyedlock._primitives.work import Work


async def wait_all(session: Session, timeout: float | None) -> None:
    await _check_outside(session, "wait_all")
    deadline = None if timeout is None else session.clock() + timeout
    if await _wait_for(session, session.all_work(), deadline):
        raise _out_of_time(session)
    await _flush(session, deadline)


async def close(session: Session, timeout: float | None) -> None:
    await _check_outside(session, "aclose")
    deadline = None if timeout is None else session.clock() + timeout
    session.closing = True
    session.has_shortcut = False
    # Work that is being drained may ask for more, and that is drained too.
    while not await _wait_for(session, session.all_work(), deadline):
        if not session.lines and not session.other_work:
            return await _flush(session, deadline)
    session.aborted = True
    # Last first, so that turning one waiter away does not admit the one behind it.
    work = list(session.all_work())[::-1]
    await _wait_for(
        session, [w for w in work if w.abort(Closed("it was closed while this request waited"))], None
    )
    await session.keyspace.flush()
    raise _out_of_time(session)


async def _check_outside(session: Session, method: str) -> None:
    tickets = actor_of(asyncio.current_task())
    if await lasts(lambda: any(ticket.session is session for ticket in tickets)):
        key = next(ticket.key for ticket in tickets if ticket.session is session)
        raise session.error(Deadlock, key, f"{method}() would wait for the task that called it")


async def _wait_for(session: Session, work: Iterable[Work], deadline: float | None) -> int:
    """Wait for `work` to end, always yielding to the loop. Return how much of it had not by `deadline`."""
    watched = list(work)
    left = len(watched)
    over = asyncio.Event()

    def on_end(result: Any, error: BaseException | None) -> None:
        nonlocal left
        left -= 1
        if not left:
            over.set()

    for each in watched:
        each.watch(on_end)
    timer = None if deadline is None else session.loop.call_at(deadline, over.set)
    try:
        await (over.wait() if left else asyncio.sleep(0))
    finally:
        if timer is not None:
            timer.cancel()
        for each in watched:
            each.unwatch(on_end)
    return left


async def _flush(session: Session, deadline: float | None) -> None:
    """Let the releases reach the backend. The work is done, so running out of time here is no error."""
    try:
        async with asyncio.timeout_at(deadline):
            await session.keyspace.flush()
    except TimeoutError:
        return


def _out_of_time(session: Session) -> TimeoutError:
    return TimeoutError(f"{session.settings.label}: work was still unfinished when the timeout passed.")
