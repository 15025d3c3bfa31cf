"""Trying the commands that were running in a crash apart from one another, to find the one that caused it."""

import math
from typing import NamedTuple

from keyedlock.commands._store import Delivery, Suspect
from keyedlock.commands._workers import Seat

# Seconds. Without an end to it, long commands would run one after another after every ordinary crash.
PROBATION = 5.0
# A suspect that awaits a command may be waiting, by way of others, for a suspect that it keeps out.
LONGEST_STANDSTILL = 60.0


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
