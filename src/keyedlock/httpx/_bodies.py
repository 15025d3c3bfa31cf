"""A response's body, which keeps a hold until it is closed, fails or is dropped."""

import asyncio
import functools
import gc
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import Context
from typing import Any

from keyedlock import blocking
from keyedlock._kernel.droppable import DroppableHold
from keyedlock.blocking._hold import release
from keyedlock.blocking._portal import existing_portal

_UNREAD_FOR = 1.0
_LONGEST_WAIT = 8.0
_SHARE_FOR_COLLECTING = 0.05
_may_collect_at = 0.0


class _Body:
    """Calls `on_drop`, on any thread, if it is collected before it has ended."""

    def __init__(self, stream: Any, on_drop: Callable[[], None]) -> None:
        self._stream = stream
        self._finalizer = weakref.finalize(self, on_drop)
        self._finalizer.atexit = False
        # Two for each chunk: it is odd while the caller waits for one, and even while the caller has it.
        self._steps = 0


def _watch(reference: weakref.ref[_Body], steps: int | None = None, wait: float = _UNREAD_FOR) -> None:
    """On a loop: run the collector now and then, while a body is open and nobody reads it.

    A dropped response is in a reference cycle, in httpx and in SDKs. If everything else waits for its hold,
    nothing allocates, and Python would never collect it.
    """
    if (body := reference()) is None or not body._finalizer.alive:
        return
    earlier, steps = steps, body._steps
    del body  # Or it could not be collected.
    if steps != earlier or steps % 2:
        wait = _UNREAD_FOR
    elif _collect():
        wait = min(2 * wait, _LONGEST_WAIT)
    asyncio.get_running_loop().call_later(wait, _watch, reference, steps, wait, context=Context())


def _collect() -> bool:
    """Run the collector unless it has had its share of the time, and say whether it ran."""
    global _may_collect_at
    if (began := time.monotonic()) < _may_collect_at:
        return False
    used = time.thread_time()  # On a busy machine, the clock would count other processes' turns too.
    gc.collect()
    _may_collect_at = began + (time.thread_time() - used) / _SHARE_FOR_COLLECTING
    return True


class AsyncBody(_Body):
    def __init__(self, stream: Any, hold: DroppableHold[Any]) -> None:
        super().__init__(stream, hold.release_soon)
        self._hold = hold
        _watch(weakref.ref(self))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            self._steps += 1
            async for chunk in self._stream:
                self._steps += 1
                yield chunk
                self._steps += 1
        except BaseException:  # httpx does not close the response then, though its connection is gone.
            self.release()
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self.release()

    def release(self) -> None:
        self._finalizer.detach()
        self._hold.release_now()


class Body(_Body):
    def __init__(self, stream: Any, hold: blocking.Hold[Any]) -> None:
        super().__init__(stream, functools.partial(release, hold, may_wait=False))
        if (portal := existing_portal()) is not None:
            portal.post(functools.partial(_watch, weakref.ref(self)))

    def __iter__(self) -> Iterator[bytes]:
        try:
            self._steps += 1
            for chunk in self._stream:
                self._steps += 1
                yield chunk
                self._steps += 1
        except BaseException:  # As above.
            self.release()
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self.release()

    def release(self) -> None:
        self._finalizer()
