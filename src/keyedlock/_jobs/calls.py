"""Calling a user's function: under a hold, so that `current_hold` can find it, and again if it fails."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar, Token
from types import CoroutineType
from typing import Any, TypeVar

from keyedlock._api.checks import name_of_function
from keyedlock._api.retry import Attempts
from keyedlock._jobs.executions import note_result
from keyedlock._kernel.request import Acquisition, LoopState
from keyedlock._loop.burst_log import BurstLog

T = TypeVar("T")

_enclosing: ContextVar[tuple[Acquisition[Any], ...]] = ContextVar("keyedlock.holds", default=())
_get_enclosing, _set_enclosing = _enclosing.get, _enclosing.set


def expose(hold: Acquisition[Any]) -> Token[tuple[Acquisition[Any], ...]]:
    """Have `current_hold` find `hold` in the running context."""
    outer = _get_enclosing()
    # Finished holds are left out, or a job that submits its successor would keep them all.
    return _set_enclosing((hold, *(each for each in outer if not each.is_over)) if outer else (hold,))


def require_awaitable(hold: Acquisition[Any], fn: object, pending: object) -> None:
    if not inspect.isawaitable(pending):
        raise TypeError(
            f"{hold.request.loop_state.subject.label}: {name_of_function(fn)} was called and returned "
            f"{type(pending).__name__}, which cannot be awaited. Pass an async function."
        )


async def call_holding(
    hold: Acquisition[Any],
    fn: Callable[..., Awaitable[T]],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
) -> T:
    token = expose(hold)
    try:
        pending = fn(*args, **kwargs) if kwargs else fn(*args)
        if type(pending) is not CoroutineType:
            require_awaitable(hold, fn, pending)
        result: T = await pending
    finally:
        try:  # noqa: SIM105 (`suppress` would add a fifth to the call)
            _enclosing.reset(token)
        except ValueError:
            pass  # An abandoned coroutine is being closed from another context.
    if (request := hold.request).loop_state.watchers:
        note_result(request, result)
    return result


def innermost_hold(loop_state: LoopState | None) -> Acquisition[Any] | None:
    return next((hold for hold in _enclosing.get() if hold.request.loop_state is loop_state), None)


async def retrying(
    attempts: Attempts,
    attempt: Callable[[], Awaitable[T]],
    may_retry: Callable[[Exception], bool],
    pause: Callable[[Exception, float], Awaitable[None]],
) -> T:
    """Return the result of the first attempt that succeeds, or raise the error of the last.

    Args:
        attempts: The user's policy, and the failures so far.
        attempt: Makes one attempt.
        may_retry: Says whether the policy is to be asked about an error at all.
        pause: Given the failed attempt's error and the delay, and waits.
    """
    while True:
        try:
            return await attempt()
        except Exception as error:
            delay = attempts.delay_after(error) if may_retry(error) else None
            if delay is None:
                raise
            await pause(error, delay)


def warn_of_endless_retry(
    log: BurstLog, where: str, attempts: Attempts, error: BaseException, delay: float
) -> None:
    """Such work never fails, so nothing else would show that it is getting nowhere."""
    message = "%s: attempt %d failed with %.500r. Trying again in %.3g s, with no limit on the attempts."
    log.warn("retries with no limit", message, where, sum(attempts.counts), error, delay)
