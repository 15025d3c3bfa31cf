"""When the guarantees page lets a promise lapse, going by the faults and by the stalls that workers felt."""

import functools
import math

from tests.chaos.checker.reach import ONE_ATTEMPT, SHORTEST_RESPITE, Reach
from tests.chaos.checker.spans import Spans
from tests.chaos.rules import LEASE, ON_THEIR_OWN, SLOTS, UNMIXED, UNMIXED_BUDGET, WITHIN, live_slots

# Servers count on the wall clock, which may be slewed against the monotonic one.
CLOCK_SLACK = 0.001
LONGEST_WAIT = 60.0
# Room for a message to reach a busy worker across a slow link, and for any of the rates to rest.
LONGEST_DELAY = LEASE / 2
# How far a replica may lag by itself.
REPLICATION_LAG = 0.5
# Redis tells when it started in whole seconds.
UPTIME_STEP = 1.0
# An exposed process gives up this long after its last renewal.
EXPOSED_TRUSTED_FOR = 0.8
# A replica confirms once a second unless it is asked, and the process hears of that with its next renewal.
EXPOSED_FOR = 1.5
# A process asks Sentinel twice a second, and a promoted replica waits for one second.
LATE_TO_HEAR = 0.4
# How long a request can be on its way with no fault, from a busy worker.
IN_FLIGHT = 0.25

DATA_LOSS = "Redis lost data"
CUT_OFF = "its process was cut off, stalled or kept in line"
DOWN = "an outage had lasted unavailable_after"
EXPOSED = "its process was without its master before a replica had its lease"
PAUSED = "Redis was pausing its grants"
LOST_CLAIM = "Redis lost data, and with it a claim"
NEWCOMER = "Redis lost data, and a newcomer could not tell"
RELEASE = "Redis lost data, and the previous release does not pause"
NO_REFUND = "the previous release may have removed a lost grant"
OLD_LIMIT = "a request of the previous release was held up"
OLD_MASTER = "Redis lost data, and the holder was late to hear from Sentinel"
STORES = "claims", "commands"


def takes_slots(name):
    return name in SLOTS or name in WITHIN


def _backend_of(request):
    return request.worker, request.loop, request.name in ON_THEIR_OWN and request.name


class Excuses:
    def __init__(self, history):
        self._history = history
        self._losses = [fault for fault in history.faults if fault.lost_data_at is not None]
        lines = [(stall.began, stall.ended) for stall in history.stalls if stall.worker is None]
        self.long_lines = Spans(lines, SHORTEST_RESPITE, ONE_ATTEMPT)
        self._reach = functools.cache(functools.partial(Reach, history))
        self.pauses = Spans(self._pauses())
        self.everyone = frozenset(request.worker for request in history.requests)
        self.of_idle_keys = functools.cache(self._times_of_idle_keys)

    def _times_of_idle_keys(self, workers, with_pauses):
        """Return when one of them may have had a key without knowing it, or have kept one past its end."""
        spans = list(self.pauses) if with_pauses else []
        for reach in map(self._reach, workers):
            spans += [*reach.slow, *((began, ended + LEASE) for began, ended in reach.beyond_the_margin)]
        return Spans(spans)

    def of(self, worker, since, until, name=None, leased_by=math.inf):
        """Return why the worker may have lost its lease or its place in that span, if it may.

        `leased_by` is a time by which that lease is known to have begun.
        """
        if self.may_have_forgotten(since - LEASE, until):
            return DATA_LOSS
        if self.was_cut_off(worker, since, until, name):
            return CUT_OFF
        exposed_until = min(until, leased_by + EXPOSED_FOR)
        is_exposed = self._history.has_replicas and worker not in self._history.released
        hindrances = self._reach(worker).beyond_the_margin_if_exposed
        return is_exposed and hindrances.touch(since - EXPOSED_TRUSTED_FOR, exposed_until) and EXPOSED

    def of_overcharge(self, worker, since, until, name):
        """Return why a cost may have stayed spent, for a worker that lived on and got its answer."""
        if self.may_have_forgotten(since - LEASE, until):
            return DATA_LOSS
        is_mixed = self._history.released and name != UNMIXED_BUDGET
        return is_mixed and self.of(worker, since, until) and NO_REFUND

    def was_cut_off(self, worker, since, until, name=None):
        """Say whether the worker was stalled or kept from the server, for long enough to lose its lease.

        That may show up to one lease after the hindrance has ended, if the worker is slow to get back.
        """
        return self._reach(worker, name in STORES).beyond_the_margin.touch(since - LEASE, until)

    def may_have_left_a_claim(self, job):
        """A job waits only for one attempt to free its claim."""
        return self._reach(job.worker, True).beyond_one_attempt.touch(job.asked - LEASE, job.ended)

    def was_down(self, worker, since, until, name):
        """Say whether the worker may have been in an outage that had lasted `unavailable_after`."""
        return self._reach(worker, name in STORES).down.touch(since - LONGEST_DELAY, until)

    def was_disturbed(self, worker, since, until):
        """Say whether anything, however brief, may have kept an answer from the worker in that span."""
        return self._reach(worker, True).slow.touch(since - LONGEST_DELAY, until)

    def first_connected_at(self, worker):
        return self._reach(worker).first_connected_at

    def time_undisturbed(self, worker, since, until):
        return sum(ended - began for began, ended in self._reach(worker).slow.gaps(since, until))

    def time_sure_of_its_lease(self, worker, since, until):
        return sum(ended - began for began, ended in self._reach(worker).beyond_the_margin.gaps(since, until))

    def of_raised_limit(self, request, rivals):
        """Return why an older and higher limit may have admitted `request`.

        The previous release dates an answer from its arrival. So one that was held up from before `request`
        was asked for, and by as much as it is older, passes for the newest.
        """
        for old in rivals:
            if old.worker not in self._history.released or live_slots(old.asked) <= live_slots(request.asked):
                continue
            for began, ended in self._reach(old.worker).delays.touching(request.asked, request.admitted):
                was_on_its_way = old.asked < request.asked and began - IN_FLIGHT <= (old.ended or began)
                if was_on_its_way and request.asked - old.asked <= ended - began + IN_FLIGHT:
                    return OLD_LIMIT
        return None

    def stalled(self, worker, since, until, shortest=0):
        """Say whether the worker itself felt a stall in that span."""
        stalls = [(each.began, each.ended) for each in self._history.stalls if each.worker == worker]
        return Spans(stalls, SHORTEST_RESPITE, shortest).touch(since, until)

    def gave_back_a_grant(self, request):
        times = self._history.returned.get((request.worker, request.name, request.key), ())
        return any(request.asked <= at <= request.admitted for at in times)

    def may_have_forgotten(self, since, until):
        """Say whether Redis may have lost something that was written, or still needed, in that span."""
        return any(loss.began - REPLICATION_LAG <= until and since <= loss.ended for loss in self._losses)

    def of_second_holder(self, holder, at, rivals):
        """Return why another may have been admitted at `at` beside `holder`, if the page lists that case.

        `rivals` are all the requests for the key.
        """
        for loss in self._losses:
            if holder.asked > loss.ended or at < loss.lost_data_at:
                continue
            if holder.name == "claims":  # No pause covers a claim, and it has no renewal to tell it.
                return LOST_CLAIM
            if at <= loss.ended + LEASE and (case := self._listed_case(loss, holder, at, rivals)):
                return case
        return None

    def count_unexcused(self, holds, rivals):
        """Count the holds that were live at a loss of data, and beside which nothing would excuse another."""
        return sum(
            not self.of_second_holder(hold, min(hold.live_until, loss.ended + LEASE), rivals)
            for loss in self._losses
            for hold in holds
            if hold.admitted <= loss.lost_data_at < hold.live_until
        )

    def _listed_case(self, loss, holder, at, rivals):
        """The page's other cases need several replicas, unequal leases or no INFO, which no run has."""
        released = self._history.released
        if loss.change == "promotion":
            if released and holder.name != UNMIXED:  # Its sweep can grant a key that it never asked for.
                return RELEASE
            is_late = loss.old_master_lives and self.stalled(holder.worker, loss.began, at, LATE_TO_HEAR)
            return is_late and OLD_MASTER
        # An empty server has nothing to sweep, so a grant comes of a request for that key.
        for rival in rivals:
            ended = rival.ended or self._history.killed.get(rival.worker, math.inf)
            if rival.asked <= at and ended >= loss.began - REPLICATION_LAG:
                if rival.worker in released:
                    return RELEASE
                if self._first_answers.get(_backend_of(rival), math.inf) > loss.began - UPTIME_STEP:
                    return NEWCOMER
        return None

    @functools.cached_property
    def _first_answers(self):
        """By when each backend had reached the queues of its server, from each event loop."""
        firsts = {}
        for request in self._history.requests:
            if request.name not in STORES and (at := request.queued or request.admitted):
                firsts[_backend_of(request)] = min(at, firsts.get(_backend_of(request), at))
        return firsts

    def _pauses(self):
        """Yield when Redis may grant no slot.

        A process that is late to find its writes gone starts a later pause, which `of_idle_keys` covers.
        """
        was_promoted = False
        for fault in sorted(self._history.faults, key=lambda fault: fault.began):
            was_promoted = was_promoted or fault.change == "promotion"
            if fault.change == "restart":
                yield fault.began, fault.ended + LEASE + UPTIME_STEP
            elif fault.change and was_promoted:  # A shard cannot tell a move to that node from its promotion.
                yield fault.began, fault.ended + LEASE
