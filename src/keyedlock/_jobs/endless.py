"""Work that retries with no limit. It never fails, so it must show in the log, and `aclose` must end it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from keyedlock._api.retry import Attempts
from keyedlock._kernel.long_waits import LONG_WAIT
from keyedlock._loop.burst_log import BurstLog

_LOOK_SECONDS = 60.0

GAVE_UP = f"gave up on work that had been retried for {LONG_WAIT:g} s with no limit on its attempts"


def warn_of_endless_retry(
    log: BurstLog, where: str, attempts: Attempts, error: BaseException, delay: float
) -> None:
    message = "%s: attempt %d failed with %r. Trying again in %.3g s, with no limit on the attempts."
    log.warn("retries with no limit", message, where, sum(attempts.counts), error, delay)


@contextlib.contextmanager
def giving_up(timeout: float | None, give_up: Callable[[float], None]) -> Iterator[None]:
    """Around the wait of an `aclose`. If it has no `timeout`, call `give_up` now and then.

    That is given a time on the loop's clock. Work that has been retried since before it is to be ended.
    Ending it at once would lose all the work that meets a short outage while it is drained.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        timer = loop.call_later(_LOOK_SECONDS, look)
        if timeout is None:
            give_up(loop.time() - LONG_WAIT)

    timer = loop.call_later(_LOOK_SECONDS, look)
    try:
        yield
    finally:
        timer.cancel()
