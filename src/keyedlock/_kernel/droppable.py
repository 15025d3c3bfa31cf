"""A hold from `acquire` that need not be released, as other rate limiters have nothing to release."""

import contextlib
from contextvars import Context

from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._kernel.request import Acquisition


class DroppableHold(Hold[K]):
    """Releases itself when it is dropped. The queue refers to the acquisition, so that is never dropped."""

    __slots__ = ("_held", "fencing_token", "key")

    def __init__(self, held: Acquisition[K]) -> None:
        self._held = held
        self.key = held.key
        self.fencing_token = held.fencing_token

    @property
    def lost(self) -> bool:
        return self._held.lost

    @property
    def is_fallback(self) -> bool:
        return self._held.is_fallback

    async def release(self) -> None:
        await self._held.release()

    async def settle(self, cost: int) -> None:
        await self._held.settle(cost)

    def __repr__(self) -> str:
        return repr(self._held)

    def __del__(self) -> None:
        here = self._held.request.loop_state
        if not self._held.is_over and not here.is_gone:
            # The collector runs on any thread, and in the middle of anything.
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                here.loop.call_soon_threadsafe(self._held.exit, None, context=Context())
