"""When the guarantees page lets a promise lapse, going by the faults and by the stalls that workers felt."""

import bisect
import functools
import math
from dataclasses import replace

from tests.chaos.rules import LEASE

# Servers count on the wall clock, which may be slewed against the monotonic one.
CLOCK_SLACK = 0.001
LONGEST_WAIT = 60.0
# The page promises that nothing is lost under two thirds of a lease. The rest is room for a busy machine.
HARMLESS = LEASE / 3
# How far a replica may lag by itself.
REPLICATION_LAG = 0.5
# Hindrances this close together count as one, as a worker may not have got through between them.
SHORTEST_RESPITE = 0.15
# A fault hinders a worker until it has had the time to connect again.
ROUND_TRIPS_TO_RECONNECT = 10

DATA_LOSS = "Redis lost data"
CUT_OFF = "its process was cut off, stalled or kept in line"
STORES = "claims", "commands"


class Spans:
    """Spans of time, in which those that touch or are less than `respite` apart count as one."""

    def __init__(self, spans, respite=0, shortest=0):
        merged = []
        for began, ended in sorted(spans):
            if merged and began - merged[-1][1] <= respite:
                merged[-1][1] = max(merged[-1][1], ended)
            else:
                merged.append([began, ended])
        self._spans = [(began, ended) for began, ended in merged if ended - began >= shortest]

    def __iter__(self):
        return iter(self._spans)

    def touch(self, since, until):
        first = bisect.bisect_left(self._spans, since, key=lambda span: span[1])
        return first < len(self._spans) and self._spans[first][0] <= until

    def gaps(self, since, until):
        """Yield the parts of that time which no span covers."""
        for index in range(
            bisect.bisect_left(self._spans, since, key=lambda span: span[1]), len(self._spans)
        ):
            began, ended = self._spans[index]
            if began >= until:
                break
            if began > since:
                yield since, began
            since = ended
        if since < until:
            yield since, until


class Excuses:
    def __init__(self, history):
        self._history = history
        self._losses = [fault for fault in history.faults if fault.lost_data_at is not None]
        lines = [(stall.began, stall.ended) for stall in history.stalls if stall.worker is None]
        self.long_lines = Spans(lines, SHORTEST_RESPITE, HARMLESS)
        self.long_hindrances = functools.cache(self._long_hindrances)
        self._disturbances = functools.cache(self._all_disturbances)

    @functools.cached_property
    def of_anyone(self):
        """When some worker may have been granted a key without knowing it, or have kept one past its end."""
        workers = {None, *self._history.round_trips, *(fault.worker for fault in self._history.faults)}
        spans = [(f.began, f.ended) for each in workers for f in self._felt_by(each) if f.hinders or f.slows]
        spans += [(loss.began, loss.ended + LEASE) for loss in self._losses]
        for worker in workers:
            spans += [(began, ended + LEASE) for began, ended in self.long_hindrances(worker, False)]
        return Spans(spans)

    def of(self, worker, since, until, name=None):
        """Return why the worker may have lost its lease or its place in that span, if it may."""
        if self.may_have_forgotten(since - LEASE, until):
            return DATA_LOSS
        return self.was_cut_off(worker, since, until, name) and CUT_OFF

    def was_cut_off(self, worker, since, until, name=None):
        """Say whether the worker was stalled or kept from the server, for long enough to lose its lease.

        That may show up to one lease after the hindrance has ended, if the worker is slow to get back.
        """
        return self.long_hindrances(worker, name in STORES).touch(since - LEASE, until)

    def was_disturbed(self, worker, since, until):
        """Say whether any fault or stall, however brief, touched the worker in that span."""
        return self._disturbances(worker).touch(since, until)

    def gave_back_a_grant(self, request):
        times = self._history.returned.get((request.worker, request.name, request.key), ())
        return any(request.asked <= at <= request.admitted for at in times)

    def may_have_forgotten(self, since, until):
        """Say whether Redis may have lost something that was written, or still needed, in that span."""
        return any(loss.began - REPLICATION_LAG <= until and since <= loss.ended for loss in self._losses)

    def may_be_forgotten_hold(self, request, at):
        """Say whether the request may be a hold that Redis has lost by `at`, and that cannot know it yet."""
        # A claim has no renewal to tell it.
        told_within = math.inf if request.name == "claims" else LEASE
        return any(
            request.asked <= loss.ended and loss.lost_data_at <= at <= loss.ended + told_within
            for loss in self._losses
        )

    def _felt_by(self, worker):
        to_reconnect = ROUND_TRIPS_TO_RECONNECT * self._history.round_trips.get(worker, 0)
        faults = [replace(each, ended=each.ended + to_reconnect) for each in self._history.faults]
        return [each for each in (*faults, *self._history.stalls) if each.worker in (None, worker)]

    def _all_disturbances(self, worker):
        return Spans((fault.began, fault.ended) for fault in self._felt_by(worker))

    def _long_hindrances(self, worker, is_store):
        faults = self._felt_by(worker)
        spans = [(f.began, f.ended) for f in faults if f.hinders or (is_store and f.hinders_stores)]
        # What only slows a worker leaves it no room for anything else.
        others = Spans(spans)
        spans += [(f.began, f.ended) for f in faults if f.slows and others.touch(f.began, f.ended)]
        return Spans(spans, SHORTEST_RESPITE, HARMLESS)
