"""When the guarantees page lets a promise lapse, going by the faults and by the stalls that workers felt."""

import bisect
import math

from tests.chaos.rules import LEASE

# The page promises that nothing is lost under two thirds of a lease. The rest is room for a busy machine.
HARMLESS = LEASE / 3
# How far a replica may lag by itself.
REPLICATION_LAG = 0.5
# Hindrances this close together count as one, as a worker may not have got through between them.
SHORTEST_RESPITE = 0.15


class Excuses:
    def __init__(self, history):
        self._history = history
        self._losses = [fault for fault in history.faults if fault.lost_data_at is not None]
        self._outages = {}

    def was_cut_off(self, worker, since, until):
        """Say whether the worker was stalled or kept from Redis, for long enough to lose its lease.

        That may show up to one lease after the hindrance has ended, if the worker is slow to get back.
        """
        if worker not in self._outages:
            self._outages[worker] = self._long_hindrances(worker)
        outages = self._outages[worker]
        first = bisect.bisect_left(outages, since - LEASE, key=lambda outage: outage[1])
        return first < len(outages) and outages[first][0] <= until

    def may_have_forgotten(self, since, until):
        """Say whether Redis may have lost something that was written, or still needed, in that span."""
        return any(loss.began - REPLICATION_LAG <= until and since <= loss.ended for loss in self._losses)

    def may_be_forgotten_hold(self, request, at):
        """Say whether the request may be a hold that Redis has lost by `at`, and that cannot know it yet."""
        return any(
            request.asked <= loss.ended and loss.lost_data_at <= at <= loss.ended + LEASE
            for loss in self._losses
        )

    def _long_hindrances(self, worker):
        faults = [*self._history.faults, *self._history.stalls]
        spans = sorted((f.began, f.ended) for f in faults if f.hinders and f.worker in (None, worker))
        merged = [[-math.inf, -math.inf]]
        for began, ended in spans:
            if began - merged[-1][1] < SHORTEST_RESPITE:
                merged[-1][1] = max(merged[-1][1], ended)
            else:
                merged.append([began, ended])
        return [(began, ended) for began, ended in merged[1:] if ended - began >= HARMLESS]
