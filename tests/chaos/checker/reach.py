"""When one worker was kept from its server, and for long enough to lose what."""

import math
import statistics
from dataclasses import replace
from functools import cached_property

from tests.chaos.checker.spans import Spans
from tests.chaos.rules import LEASE, UNAVAILABLE_AFTER

# A hold survives this much of a stall or an outage.
HARMLESS = LEASE / 2
# An attempt may go unanswered for this long, which is also all that a hold survives of that.
ONE_ATTEMPT = LEASE / 3
# An exposed process has 0.8 s. Its last renewal can be 0.25 s old, and its next attempt as far off.
HARMLESS_IF_EXPOSED = 0.3
# Hindrances this close together count as one, as a worker may not have got through between them.
SHORTEST_RESPITE = 0.15
# A fault hinders a worker until it has had the time to connect again.
ROUND_TRIPS_TO_RECONNECT, TURNS_TO_RECONNECT = 10, 40


def _times(faults):
    return [(fault.began, fault.ended) for fault in faults]


class Reach:
    """With `is_store`, this is about its claims and commands, which an open slot move hinders too."""

    def __init__(self, history, worker, is_store=False):
        to_reconnect = ROUND_TRIPS_TO_RECONNECT * history.round_trips.get(worker, 0)
        faults = [f if f.is_stall else replace(f, ended=f.ended + to_reconnect) for f in history.faults]
        felt = [each for each in (*faults, *history.stalls) if each.worker in (None, worker)]
        self._hindrances = [each for each in felt if each.hinders or (is_store and each.hinders_stores)]
        self._slow_turns = [each for each in felt if each.slows and each.is_stall]
        self._turns = history.turns.get(worker, [])
        hindered = [(each.began, self._back_at(each.began, each.ended)) for each in self._hindrances]
        self.slow = Spans([*hindered, *_times(each for each in felt if each.slows)])
        self.delays = Spans(_times([*self._hindrances, *self._slow_turns]), SHORTEST_RESPITE)
        # A new worker connects once it is free to. That delays its own requests, and nobody else's.
        first = history.first_asked.get(worker, -math.inf)
        free_at = max((ended for _, ended in self.delays.touching(first, first)), default=first)
        self.first_connected_at = self._connected_at(free_at + to_reconnect)

    @cached_property
    def beyond_one_attempt(self):
        # Very slow turns leave no room for anything else.
        hindered = Spans(_times(self._hindrances))
        slowed = [span for span in _times(self._slow_turns) if hindered.touch(*span)]
        return Spans([*hindered, *slowed], SHORTEST_RESPITE, ONE_ATTEMPT)

    @cached_property
    def beyond_the_margin(self):
        """When it may have lost its lease."""
        unanswered = Spans(_times(each for each in self._hindrances if each.is_unanswered))
        return Spans(
            (began, ended)
            for began, ended in self.beyond_one_attempt
            if unanswered.touch(began, ended) or self._back_at(began, ended) - began > HARMLESS
        )

    @cached_property
    def beyond_the_margin_if_exposed(self):
        """When it may have lost a lease that a replica lacked. A blocked loop alone does not do that."""
        hindered = Spans(_times(self._hindrances), SHORTEST_RESPITE)
        outages = [(span[0], self._back_at(*span)) for span in hindered if self._outages.touch(*span)]
        return Spans(outages, shortest=HARMLESS_IF_EXPOSED)

    @cached_property
    def down(self):
        """When its backend may have counted as down.

        An outage runs from the first attempt that fails to the first that does not. One attempt can be
        under way at either end.
        """
        outages = Spans(
            (began - ONE_ATTEMPT, self._back_at(began, ended) + ONE_ATTEMPT)
            for began, ended in self.beyond_one_attempt
        )
        return Spans(
            (began + UNAVAILABLE_AFTER, ended)
            for began, ended in outages
            if ended - began >= UNAVAILABLE_AFTER and self._outages.touch(began, ended)
        )

    @cached_property
    def _outages(self):
        """When its server was away. The watch's ping is also slow while the worker itself stalls."""
        stalls = Spans(_times(each for each in self._hindrances if each.is_stall))
        spans = []
        for each in self._hindrances:
            if each.kind == "silence":
                spans += Spans(stalls.gaps(each.began, each.ended), shortest=HARMLESS_IF_EXPOSED)
            elif not each.is_stall:
                spans.append((each.began, each.ended))
        return Spans(spans)

    def _back_at(self, began, ended):
        """Return by when its loop had had the turns to connect again, if it had to."""
        return self._connected_at(ended) if self._outages.touch(began, ended) else ended

    def _connected_at(self, since):
        turns = [took for at, took in self._turns if since <= at - took <= since + LEASE / 2]
        return since + TURNS_TO_RECONNECT * statistics.fmean(turns or [0])
