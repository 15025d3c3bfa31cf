"""Calling a user's function under a hold, so that `current_hold` can find it."""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from keyedlock._holds.loop_state import LoopState
from keyedlock._holds.request import DONE, Request

T = TypeVar("T")

_enclosing: ContextVar[tuple[Request[Any], ...]] = ContextVar("keyedlock.holds", default=())


async def call_holding(
    request: Request[Any],
    fn: Callable[..., Awaitable[T]],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
) -> T:
    outer = _enclosing.get()
    # Finished holds are left out, or a job that submits its successor would keep them all.
    token = _enclosing.set((request, *_unfinished(outer)) if outer else (request,))
    try:
        pending = fn(*args, **kwargs) if kwargs else fn(*args)
        try:
            request.result = result = await pending
        except TypeError:
            if hasattr(pending, "__await__") or hasattr(pending, "gi_code"):
                raise
            raise TypeError(
                f"{request.loop_state.subject.label}: {fn!r} was called and returned "
                f"{type(pending).__name__}, which cannot be awaited. Pass an async function."
            ) from None
    finally:
        try:  # noqa: SIM105 (`suppress` would add a fifth to the call)
            _enclosing.reset(token)
        except ValueError:
            pass  # An abandoned coroutine is being closed from another context.
    return result


def _unfinished(requests: tuple[Request[Any], ...]) -> list[Request[Any]]:
    return [request for request in requests if request.state is not DONE]


def innermost_hold(loop_state: LoopState | None) -> Request[Any] | None:
    return next((request for request in _enclosing.get() if request.loop_state is loop_state), None)
