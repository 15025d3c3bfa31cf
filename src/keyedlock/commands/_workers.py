"""When a replica may start a command: its count of free workers, and the quarantine after a crash."""

import asyncio
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from keyedlock.commands._store import Delivery, Suspect

# How long a suspect runs before the next may start beside it. With no limit, any ordinary crash would make
# long commands run one after another.
ISOLATION_SECONDS = 5.0
# Isolation for a whole run ends after this long if the running suspect awaits another command. That command
# may in turn await a suspect that is being kept out, which would be a deadlock.
MAX_BLOCKED_ISOLATION_SECONDS = 60.0


class WorkerCounter:
    """Counts a replica's free workers. Handlers that wait to get a worker back go before new commands."""

    def __init__(self, count: int, on_available: Callable[[], object]) -> None:
        self._free = count
        self._waiters: dict[asyncio.Future[None], None] = {}
        self._on_available = on_available

    @property
    def available(self) -> int:
        """How many new commands may start."""
        return self._free - len(self._waiters)

    def acquire(self, count: int = 1) -> None:
        """Take workers, even if that is more than are free."""
        self._free -= count

    def release(self, count: int = 1) -> None:
        self._free += count
        for waiter in itertools.islice(self._waiters, max(self._free, 0)):
            if not waiter.done():
                waiter.set_result(None)
        if self.available > 0:
            self._on_available()

    async def wait_until_free(self) -> None:
        """Wait for a free worker, without taking it.

        Before its next `await`, the caller must `acquire` the worker, or call `release(0)` to wake the next
        waiter.
        """
        if self.available <= 0:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters[waiter] = None
            try:
                await waiter
            finally:
                del self._waiters[waiter]


class WorkerSlot:
    """One run's worker. It is released for as long as any of the run's tasks waits for another command.

    Otherwise handlers could take up all the workers while they wait for commands that need one.
    """

    __slots__ = ("_is_closed", "_workers", "awaited")

    def __init__(self, workers: WorkerCounter) -> None:
        workers.acquire()
        self._workers = workers
        self.awaited: list[str] = []  # The ids of the commands that its tasks wait for.
        self._is_closed = False

    def begin_wait(self, command_id: str) -> None:
        self.awaited.append(command_id)
        if not self._is_closed:
            self._workers.release(1 if len(self.awaited) == 1 else 0)  # Even 0 tells the replica of the wait.

    async def wait_for_free_worker(self) -> None:
        if len(self.awaited) == 1 and not self._is_closed:
            await self._workers.wait_until_free()

    def end_wait(self, command_id: str) -> None:
        """Take a worker back even if none is free: a handler that timed out or is cancelled cannot wait."""
        self.awaited.remove(command_id)
        if not self.awaited and not self._is_closed:
            self._workers.acquire()
        self._workers.release(0)

    def close(self) -> None:
        self._is_closed = True
        self._workers.release(0 if self.awaited else 1)


class _IsolatedRun(NamedTuple):
    slot: WorkerSlot
    suspect: Suspect
    began: float


class Quarantine:
    """Starts one replica's suspects one at a time, so that another crash shows which of them is the cause.

    A suspect is a command that was running when its process crashed. After one starts, the next waits for
    `ISOLATION_SECONDS`. If either is on its last attempt, the next waits for the whole run, or a crash
    caused by one could fail the other for good. Commands that are not suspects start as usual.

    Waiting suspects have no worker and no lock, so other replicas can take them.
    """

    def __init__(self) -> None:
        self.waiting: dict[Delivery, Suspect] = {}
        self._running: dict[WorkerSlot, _IsolatedRun] = {}

    def next_at(self) -> float:
        """Return when the next suspect may start: infinity if there is none, or a run must end first."""
        suspect = next(iter(self.waiting.values()), None)
        if suspect is None:
            return math.inf
        if self._awaited() is not None:
            return -math.inf
        return max(
            (_isolated_until(running, suspect) for running in self._running.values()), default=-math.inf
        )

    def admit(self, slot: WorkerSlot, now: float) -> Delivery:
        delivery = self._awaited() or next(iter(self.waiting))
        self._running[slot] = _IsolatedRun(slot, self.waiting.pop(delivery), now)
        return delivery

    def remove(self, slot: WorkerSlot) -> None:
        self._running.pop(slot, None)

    def _awaited(self) -> Delivery | None:
        """Return a waiting suspect whose result a running suspect awaits. It has to start at once."""
        ids = {command_id for slot in self._running for command_id in slot.awaited}
        return next((each for each in self.waiting if each.id in ids), None) if ids else None


def _isolated_until(running: _IsolatedRun, suspect: Suspect) -> float:
    if not (suspect.is_on_last_attempt or running.suspect.is_on_last_attempt):
        return running.began + ISOLATION_SECONDS
    return running.began + MAX_BLOCKED_ISOLATION_SECONDS if running.slot.awaited else math.inf
