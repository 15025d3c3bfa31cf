"""Running the commands that a stopping replica's handlers wait for. It takes no others."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Collection, Container

from keyedlock._api.errors import KeyedLockError
from keyedlock._api.events import logger
from keyedlock._loop.timers import Alarm
from keyedlock.commands._context import QueueContext
from keyedlock.commands._run import Run
from keyedlock.commands._store import UNFINISHED, Delivery
from keyedlock.commands._workers import WorkerCounter

# The store's hints go to the replicas that still take work, so this one polls.
_POLL_SECONDS = 0.5


class Drain:
    """Starts each awaited command when it is due, and before it those that are ahead of it on its key.

    It does not `take` them, so other replicas are offered them too. The lock and `begin` decide, as always.

    Attributes:
        task: Runs for as long as a handler waits.
    """

    def __init__(
        self,
        context: QueueContext,
        types: Container[str],
        workers: WorkerCounter,
        runs: Collection[Run],
        start: Callable[[Delivery], object],
        on_done: Callable[[asyncio.Task[None]], object],
    ) -> None:
        self.task: asyncio.Task[None] | None = None
        self._context = context
        self._types = types
        self._workers = workers
        self._runs = runs
        self._start = start
        self._on_done = on_done
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._alarm = Alarm(self._loop, self._wake.set)
        self._is_closed = False
        self._keys: dict[str, str | None] = {}  # By id, so that many waits on one key cost one read.
        self._declined_until: dict[Delivery, float] = {}
        self._missing_types: set[str] = set()

    def wake(self) -> None:
        """Look again, as a handler has begun to wait or a worker is free."""
        self._wake.set()
        if not self._is_closed and (self.task is None or self.task.done()) and self._awaited():
            self.task = asyncio.Task(self._work(), name="keyedlock-drain", context=contextvars.Context())
            self.task.add_done_callback(self._on_done)

    def put_off(self, delivery: Delivery) -> None:
        """Do not try a command again at once. It could not begin, as when another replica is running it."""
        self._declined_until[delivery] = self._loop.time() + _POLL_SECONDS

    def close(self) -> None:
        self._is_closed = True
        if self.task is not None:
            self.task.cancel()

    def _awaited(self) -> list[str]:
        return [command_id for run in self._runs for command_id in run.slot.awaited]

    async def _work(self) -> None:
        try:
            while awaited := self._awaited():
                self._wake.clear()
                with contextlib.suppress(KeyedLockError):  # The handlers' own reads report an outage.
                    await self._start_due(awaited)
                self._alarm.ring_by(self._loop.time() + _POLL_SECONDS)
                await self._wake.wait()
        finally:
            self._alarm.cancel()

    async def _start_due(self, awaited: list[str]) -> None:
        store, seen_keys = self._context.store, set[str | None]()
        for command_id in awaited:
            if self._workers.available <= 0:
                return
            if self._keys.get(command_id) in seen_keys or self._is_here(command_id):
                continue
            found = await store.details(command_id)
            if found is not None and found.state in UNFINISHED and found.key is not None:
                self._keys[command_id] = found.key
                seen_keys.add(found.key)
            if found is not None and found.behind is not None:
                found = await store.details(found.behind)
            if found is not None and found.state in UNFINISHED:
                self._start_if_due(Delivery(found.type, found.id, found.key), found.due_in)

    def _start_if_due(self, delivery: Delivery, due_in: float | None) -> None:
        now = self._loop.time()
        due = max(now + (due_in or 0), self._declined_until.get(delivery, now))
        if delivery.type not in self._types:
            self._warn_of_missing_type(delivery)
        elif due > now:
            self._alarm.ring_by(due)
        elif self._workers.available > 0 and not self._is_here(delivery.id):
            self._start(delivery)

    def _is_here(self, command_id: str) -> bool:
        return any(run.delivery.id == command_id for run in self._runs)

    def _warn_of_missing_type(self, delivery: Delivery) -> None:
        if delivery.type not in self._missing_types:
            self._missing_types.add(delivery.type)
            logger.warning(
                "%s: aclose waits for another replica to run it, as this one has no handler for %r.",
                self._context.settings.about(delivery.id),
                delivery.type,
            )
