"""Giving a hold back without making the outcome of the work wait for the backend's answer."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

from keyedlock._api.hold import Hold
from keyedlock._holds.request import Request
from keyedlock._pool.job import PoolJob


async def call_and_release(
    job: PoolJob, current_hold: Callable[[], Hold[Any]], fn: Callable[[Request[Any]], Awaitable[Any]]
) -> Any:
    """Be the function of a primitive's `run`: call `fn` with the hold, and end the hold as `run` would.

    `run` would then wait for the confirmation, and a cancellation meanwhile would lose what `fn` did.
    """
    hold = cast(Request[Any], current_hold())
    try:
        hold.result = value = await fn(hold)
    except BaseException as error:
        if (loss := _release(job, hold, error)) is not None:
            raise loss from error
        raise
    _release(job, hold, None)
    return value


def _release(job: PoolJob, hold: Request[Any], error: BaseException | None) -> Exception | None:
    loss, confirmation = hold.exit(error)
    if confirmation is not None:
        job.confirmations += (confirmation,)
    return loss
