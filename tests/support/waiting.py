"""Wait on the real clock for something that another process or thread brings about."""

import asyncio
import inspect
import time

PATIENCE = 30  # Seconds. Generous, since only a failing test waits this long and machines get busy.


async def eventually(predicate, timeout=PATIENCE, *, interval=0.01):
    """Call `predicate` (sync or async) until its result is true, and return that; fail after `timeout`."""
    try:
        async with asyncio.timeout(timeout) as limit:
            while True:
                result = predicate()
                if inspect.isawaitable(result):
                    result = await result
                if result:
                    return result
                await asyncio.sleep(interval)
    except TimeoutError:
        if not limit.expired():
            raise
    raise _never_true(predicate, timeout)


def eventually_sync(predicate, timeout=PATIENCE, *, interval=0.01):
    """The blocking twin of `eventually`."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise _never_true(predicate, timeout)
        time.sleep(interval)
    return result


def _never_true(predicate, timeout):
    return AssertionError(f"{getattr(predicate, '__qualname__', predicate)} was not true within {timeout} s")
