"""The hold that `acquire` returns, which notices when its caller drops it."""

import contextlib
import warnings
from contextvars import Context

from keyedlock._api.checks import Duration
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._kernel.request import Acquisition


class DroppableHold(Hold[K]):
    """Wraps the acquisition, which is never dropped, as the queue refers to it.

    A hold that only spends is released, as other rate limiters have nothing to release. Any other stays held,
    as its work may be going on.
    """

    __slots__ = ("held",)

    def __init__(self, held: Acquisition[K]) -> None:
        self.held = held

    @property
    def key(self) -> K:
        return self.held.key

    @property
    def fencing_token(self) -> int:
        return self.held.fencing_token

    @property
    def lost(self) -> bool:
        return self.held.lost

    @property
    def is_fallback(self) -> bool:
        return self.held.is_fallback

    async def release(self) -> None:
        await self.held.release()

    async def settle(self, cost: int) -> None:
        await self.held.settle(cost)

    async def back_off(self, retry_after: Duration | None = None) -> None:
        await self.held.back_off(retry_after)

    async def observe(
        self, remaining: float, resets_in: Duration, per_call: bool = True, *, refill: float = 0
    ) -> None:
        await self.held.observe(remaining, resets_in, per_call, refill=refill)

    def release_now(self) -> None:
        """On the hold's loop: release it, and do not wait for the backend to confirm that."""
        self.held.exit(None)

    def release_soon(self) -> None:
        """Have its loop release it. This is for the collector, which runs on any thread, amid anything."""
        if not (here := self.held.request.loop_state).is_gone:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                here.loop.call_soon_threadsafe(self.held.exit, None, context=Context())

    def __repr__(self) -> str:
        return repr(self.held)

    def __del__(self) -> None:
        if self.held.is_over or (here := self.held.request.loop_state).is_gone:
            return
        if not self.held.request.terms.only_spends:
            text = f"{here.subject.about(self.key)}: a hold from acquire() was dropped, and never released."
            warnings.warn(text, ResourceWarning, stacklevel=2)
        else:
            self.release_soon()
