"""The one retry loop."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from keyedlock._api.retry import Retry, delay_after

T = TypeVar("T")


async def retrying(
    retry: Retry | None,
    attempt: Callable[[], Awaitable[T]],
    may_retry: Callable[[Exception], bool],
    pause: Callable[[int, Exception, float], Awaitable[bool]],
) -> T:
    """Return the result of the first attempt that succeeds, or raise the error of the last.

    It awaits nothing but `attempt` and `pause`, so a thread can drive it with `send(None)` if those block.

    Args:
        retry: The user's policy.
        attempt: Makes one attempt.
        may_retry: Says whether the policy is to be asked about an error at all.
        pause: Given the failed attempt's number, its error and the delay. Waits, and says whether to go on.
    """
    number = 0
    while True:
        number += 1
        try:
            return await attempt()
        except Exception as error:
            delay = delay_after(retry, number, error) if may_retry(error) else None
            if delay is None or not await pause(number, error, delay):
                raise
