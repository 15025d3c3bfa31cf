"""Asking Redis something outside a batch, under the backend's rules for outages."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from keyedlock._core.errors import BackendError, Closed
from keyedlock.redis._link import Link

T = TypeVar("T")

BACKEND_CLOSED = "its backend was closed"


async def call(link: Link, about: str, action: Callable[[], Awaitable[T]]) -> T:
    """Return `await action()`, trying again during an outage. So `action` must be safe to repeat.

    `about` opens the message of any error.
    """
    timing = link.timing
    give_up_at = link.loop.time() + timing.unavailable_after
    for failures in itertools.count(1):
        if link.is_closed:
            break
        try:
            left = max(timing.patience, give_up_at - link.loop.time())
            async with asyncio.timeout(min(left, timing.patience_after(failures - 1))):
                return await action()
        except Exception as cause:
            error = link.server.translate(cause)
        # Two attempts at least, as the first may have met a connection that was closed while idle.
        if isinstance(error, BackendError) or (failures > 1 and link.loop.time() >= give_up_at):
            raise type(error)(f"{about}: {error}.") from error.__cause__
        await asyncio.sleep(timing.backoff(failures))
    raise Closed(f"{about}: {BACKEND_CLOSED}.")
