"""Calling a user's function under a hold, so that `current_hold` can find it."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from keyedlock._core.loops import PerLoop
from keyedlock._primitives.session import Session
from keyedlock._primitives.ticket import DONE, Ticket

T = TypeVar("T")

_enclosing: ContextVar[tuple[Ticket[Any], ...]] = ContextVar("keyedlock.holds", default=())


async def call_holding(ticket: Ticket[Any], fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
    outer = _enclosing.get()
    # Finished holds are left out, or a job that submits its successor would keep them all.
    _enclosing.set((ticket, *[t for t in outer if t.state is not DONE]) if outer else (ticket,))
    try:
        pending = fn(*args)
        try:
            result = await pending
        except TypeError:
            if hasattr(pending, "__await__") or hasattr(pending, "gi_code"):
                raise
            raise TypeError(
                f"{ticket.session.settings.label}: {fn!r} was called and returned "
                f"{type(pending).__name__}, which cannot be awaited. Pass an async function."
            ) from None
    finally:
        # Not `reset`, which fails when an abandoned coroutine is closed from another context.
        if ticket in _enclosing.get():
            _enclosing.set(outer)
    ticket.result = result
    return result


def innermost_hold(sessions: PerLoop[Session]) -> Ticket[Any] | None:
    session = sessions.peek()
    return next((ticket for ticket in _enclosing.get() if ticket.session is session), None)
