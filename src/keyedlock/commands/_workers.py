"""When a replica may start a command: its count of free workers, and the quarantine after a crash."""

import asyncio
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from keyedlock.commands._store import Delivery, Suspect

# Seconds. Without an end to it, long commands would run one after another after every ordinary crash.
PROBATION = 5.0
# A suspect that awaits a command may be waiting, by way of others, for a suspect that it keeps out.
LONGEST_STANDSTILL = 60.0


class Workers:
    """Handlers that want their worker back go before new commands."""

    def __init__(self, count: int, on_room: Callable[[], object]) -> None:
        self._free = count
        self._returning: dict[asyncio.Future[None], None] = {}
        self._on_room = on_room

    @property
    def room(self) -> int:
        """How many new commands may start."""
        return self._free - len(self._returning)

    def take(self, count: int = 1) -> None:
        """Take workers, even if that is more than are free."""
        self._free -= count

    def give_back(self, count: int = 1) -> None:
        self._free += count
        for turn in itertools.islice(self._returning, max(self._free, 0)):
            if not turn.done():
                turn.set_result(None)
        if self.room > 0:
            self._on_room()

    async def until_one_is_free(self) -> None:
        """The caller must then `take` it, or pass it on with `give_back(0)`, before it awaits anything."""
        if self.room <= 0:
            turn = asyncio.get_running_loop().create_future()
            self._returning[turn] = None
            try:
                await turn
            finally:
                del self._returning[turn]


class Seat:
    """One run's worker. It is lent out for as long as any of the run's tasks waits for a command."""

    __slots__ = ("_is_over", "_workers", "awaited")

    def __init__(self, workers: Workers) -> None:
        workers.take()
        self._workers = workers
        self.awaited: list[str] = []  # The ids of the commands that its tasks wait for.
        self._is_over = False

    def lend(self, command_id: str) -> None:
        self.awaited.append(command_id)
        if len(self.awaited) == 1 and not self._is_over:
            self._workers.give_back()

    async def until_it_can_return(self) -> None:
        if len(self.awaited) == 1 and not self._is_over:
            await self._workers.until_one_is_free()

    def end_loan(self, command_id: str) -> None:
        """Take the worker back at once. A handler that timed out or was cancelled must not wait for one."""
        self.awaited.remove(command_id)
        if not self.awaited and not self._is_over:
            self._workers.take()
        self._workers.give_back(0)

    def leave(self) -> None:
        self._is_over = True
        self._workers.give_back(0 if self.awaited else 1)


class _Trial(NamedTuple):
    seat: Seat
    suspect: Suspect
    began: float


class Quarantine:
    """One replica's suspects. Those that wait have no worker and no lock, so other replicas can take them.

    Each has the replica to itself, among suspects, for `PROBATION`; and for the whole run if it is on its
    last attempt, as a crash that another causes would then fail it.
    """

    def __init__(self) -> None:
        self.waiting: dict[Delivery, Suspect] = {}
        self._trials: dict[Seat, _Trial] = {}

    def next_at(self) -> float:
        """Return when the first that waits may start, which is infinity until some run has ended."""
        suspect = next(iter(self.waiting.values()), None)
        if suspect is None:
            return math.inf
        if self._awaited() is not None:
            return -math.inf
        return max((_keeps_out_until(trial, suspect) for trial in self._trials.values()), default=-math.inf)

    def admit(self, seat: Seat, now: float) -> Delivery:
        delivery = self._awaited() or next(iter(self.waiting))
        self._trials[seat] = _Trial(seat, self.waiting.pop(delivery), now)
        return delivery

    def discharge(self, seat: Seat) -> None:
        self._trials.pop(seat, None)

    def _awaited(self) -> Delivery | None:
        """Return a waiting suspect that a running one cannot end without."""
        ids = {command_id for seat in self._trials for command_id in seat.awaited}
        return next((each for each in self.waiting if each.id in ids), None) if ids else None


def _keeps_out_until(trial: _Trial, suspect: Suspect) -> float:
    if not (suspect.is_on_last_attempt or trial.suspect.is_on_last_attempt):
        return trial.began + PROBATION
    return trial.began + LONGEST_STANDSTILL if trial.seat.awaited else math.inf
