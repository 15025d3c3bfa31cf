"""What one queue has going on one event loop."""

import asyncio

from keyedlock._api.errors import LOOP_ENDED, Closed
from keyedlock.commands._replica import Replica
from keyedlock.commands._run import QueueContext, Run, live_run


class QueueState:
    """Knows the queue's replicas, and how far `aclose` has got."""

    def __init__(self, place: QueueContext, loop: asyncio.AbstractEventLoop) -> None:
        self.place = place
        self.loop = loop
        # More than one only while a `serve` that was cancelled winds down.
        self.replicas: list[Replica] = []
        self.is_closing = self.is_closed = False

    def callers_run(self) -> Run | None:
        """Return the unfinished run of this queue's that the calling task belongs to, or was started by."""
        run = live_run()
        return run if run is not None and run.place is self.place else None

    def close(self) -> None:
        self.is_closing = self.is_closed = True
        self.place.endings.on_ended(None)

    def end(self) -> None:
        """Stop everything, now that another loop or backend takes over."""
        if not self.loop.is_closed():
            for replica in self.replicas:
                replica.error = replica.error or self.place.settings.error(Closed, None, LOOP_ENDED)
                replica.interrupt()
            self.close()
