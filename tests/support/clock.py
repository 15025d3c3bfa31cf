"""An event loop on a virtual clock, and ways to step a loop without sleeping."""

import asyncio
import selectors


class _SkippingSelector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = 0.0

    def select(self, timeout=None):
        ready = super().select(0)
        if not ready and timeout is None:
            raise AssertionError("Every task is blocked and no timer is set: this would hang.")
        if not ready:
            self.now += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    """Starts at time 0 and jumps to the next timer whenever it has nothing to do."""

    def __init__(self):
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now

    def stall(self, seconds):
        """Let time pass while no callback runs, as when a task blocks the loop."""
        self._skipping.now += seconds


def now():
    return asyncio.get_running_loop().time()


async def until_blocked(turns=20):
    """Yield to the loop often enough for every task that can move to have moved."""
    for _ in range(turns):
        await asyncio.sleep(0)
