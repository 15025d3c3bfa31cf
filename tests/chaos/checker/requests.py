"""Checks of how each request ended, and of what it spent or wrote."""

import math
from collections import Counter, defaultdict

from tests.chaos import rules
from tests.chaos.checker.excuses import (
    CLOCK_SLACK,
    CUT_OFF,
    DATA_LOSS,
    DOWN,
    LONGEST_DELAY,
    LONGEST_WAIT,
    PAUSED,
    STORES,
    takes_slots,
)

# A request that does not wait rides out a pause that ends within this time.
SHORT_PAUSE = 3.0
# Only the previous release's pool fails a job in an outage.
WITH_NO_QUEUE = *STORES, "refresh", "pool"
USUAL_OUTCOMES = None, "done", "cancelled", "AcquireTimeout", "HoldLost", "unknown", "not retried"


def _leased_by(request):
    """A claim is admitted before its job takes a hold."""
    return math.inf if request.name == "claims" else request.admitted or math.inf


def check_losses(verdict, excuses, history):
    """A hold is lost only to `max_hold`, with Redis's data, or to a hindrance: a long one, unless exposed."""
    for request in history.requests:
        if request.lost is not None:
            max_hold = rules.MAX_HOLD.get(request.name, math.inf)
            if (
                request.worker in history.released
            ):  # It counts from the earliest that it could have had the key.
                max_hold /= 2
            is_overdue = request.lost - request.asked >= max_hold - CLOCK_SLACK
            excuse = is_overdue and "its max_hold may have passed"
            excuse = excuse or excuses.of(
                request.worker, request.asked, request.lost, leased_by=_leased_by(request)
            )
            verdict.report("losses", "a hold was lost", request, excuse)
    verdict.judged["losses"] += sum(request.token is not None for request in history.requests)


def check_answers(verdict, excuses, history):
    """Every request of a worker that lived on has ended, in good time, in a way that its options allow.

    A timeout of 0 waits for a round trip, however slow, so only the others can be late.
    """
    for request in history.requests:
        killed = history.killed.get(request.worker)
        answered = request.admitted or request.ended or killed or history.ended
        waited = answered - request.asked
        if request.ended is None and killed is None:
            verdict.report("answers", "a request was left waiting", request)
        elif waited > LONGEST_WAIT:  # It rejoins at the back whenever its process loses its lease.
            in_line = excuses.time_sure_of_its_lease(request.worker, request.asked, answered)
            verdict.report(
                "answers", "a request waited very long", request, in_line <= LONGEST_WAIT and CUT_OFF
            )
        elif request.timeout and waited > request.timeout + LONGEST_DELAY:
            unexplained = excuses.time_undisturbed(request.worker, request.asked + request.timeout, answered)
            excuse = unexplained <= LONGEST_DELAY and CUT_OFF
            verdict.report("answers", "an answer came well after its timeout", request, excuse)
        if not excuses.of(request.worker, request.asked, request.ended or answered):
            verdict.judged["strictly"] += 1
        _check_outcome(verdict, excuses, request, waited)
    verdict.judged["answers"] += len(history.requests)


def _may_have_met_a_pause(excuses, request, until):
    # A process may take a lease to find its writes gone, and then starts a pause of its own.
    is_late_pause = excuses.may_have_forgotten(request.asked - 2 * rules.LEASE, until)
    return takes_slots(request.name) and (is_late_pause or excuses.pauses.touch(request.asked, until))


def _could_not_ride_out_a_pause(excuses, request):
    """A job that has its claim takes a hold to run, and does not wait for that."""
    ends = [ended for _, ended in excuses.pauses.touching(request.asked, request.ended)]
    # The pause may also have begun just as the request was answered.
    is_too_long = max([*ends, request.ended + rules.LEASE]) > request.asked + SHORT_PAUSE
    does_not_wait = request.timeout == 0 or (request.name == "claims" and request.admitted is not None)
    return does_not_wait and is_too_long and _may_have_met_a_pause(excuses, request, request.ended)


def _why_unavailable(excuses, request):
    """A hold gets this error from its `settle`, which also fails if the lease ends before its answer."""
    span = request.asked, request.ended
    is_settle = request.admitted is not None and request.name not in STORES
    may_fail_at_once = request.timeout == 0 or request.name in WITH_NO_QUEUE or is_settle
    has_waited = request.ended - request.asked >= rules.UNAVAILABLE_AFTER - CLOCK_SLACK
    if (may_fail_at_once or has_waited) and excuses.was_down(request.worker, *span, request.name):
        return DOWN
    if _could_not_ride_out_a_pause(excuses, request):
        return PAUSED
    return is_settle and excuses.of(request.worker, *span, leased_by=request.admitted)


def was_in_an_outage(excuses, request, since, until):
    """Say whether the request may have found its backend away in that span. The shortest outage will do."""
    return (
        excuses.was_disturbed(request.worker, since, until)
        or excuses.was_cut_off(request.worker, request.asked, until)
        or _may_have_met_a_pause(excuses, request, until)
    )


def _check_outcome(verdict, excuses, request, waited):
    outcome = request.outcome
    if outcome in ("AcquireTimeout", "TimeoutInOutage") and waited < (request.timeout or 0) - CLOCK_SLACK:
        verdict.report("answers", "a request timed out early", request)
    elif outcome in ("AcquireTimeout", "TimeoutInOutage") and request.timeout is None:
        verdict.report("answers", "a request timed out that had no timeout", request)
    elif outcome == "BackendUnavailable":
        verdict.report(
            "answers", "a request got BackendUnavailable", request, _why_unavailable(excuses, request)
        )
    elif outcome == "TimeoutInOutage":
        excuse = was_in_an_outage(excuses, request, request.ended, request.ended) and "there was one"
        verdict.report("answers", "a timeout was blamed on an outage", request, excuse)
    elif outcome not in USUAL_OUTCOMES and (request.name, outcome) != ("claims", "Duplicate"):
        verdict.report("answers", "a request ended in an error", request)


def check_fence(verdict, excuses, history):
    """Holders add one to a counter, without looking whether they are lost. Nothing excuses a stale write.

    A write is stale if it did not see the one before, or if a hold asked for after its own began wrote first.
    """
    holds = {(r.key, r.token): r for r in history.requests if r.name == "fenced" and r.token is not None}
    counts, last_asked = Counter(), defaultdict(float)
    for key, token, value in history.writes:
        hold = holds[key, token]
        if value != counts[key] + 1 or hold.admitted < last_asked[key]:
            verdict.report("fencing", "a stale write was accepted", [value, hold])
        counts[key], last_asked[key] = value, max(last_asked[key], hold.asked)
    for hold in holds.values():
        if hold.value is False:
            rivals = [each for each in history.requests if (each.name, each.key) == (hold.name, hold.key)]
            excuse = hold.lost and "its hold was lost"
            excuse = excuse or excuses.of_second_holder(hold, hold.live_until or hold.admitted, rivals)
            verdict.report("fencing", "a write was refused", hold, excuse)
    verdict.judged["fencing"] += len(history.writes)


def check_charges(verdict, excuses, history):
    """A reservoir has exactly what was not spent. A grant that was lost before its work began is refunded."""
    for audit in history.audits:
        is_forgotten = excuses.may_have_forgotten(audit.began, audit.ended) and DATA_LOSS
        if audit.found == "less":
            excuse = excuses.of_overcharge(audit.worker, audit.began, audit.ended, audit.name)
            verdict.report("charges", "a reservoir was charged too much", audit, excuse)
        elif audit.found == "more":
            verdict.report("charges", "a reservoir was charged too little", audit, is_forgotten)
    verdict.judged["charges"] += len(history.audits)


def check_quotas(verdict, excuses, history):
    """All workers together spend no more than a quota, and are refused only what does not fit in it."""
    by_key = defaultdict(list)
    for request in history.requests:
        if request.name == "quota":
            by_key[request.key].append(request)
    for key, requests in by_key.items():
        since, until = (
            min(each.asked for each in requests),
            max(each.ended or each.asked for each in requests),
        )
        refused = [each for each in requests if each.outcome == "AcquireTimeout"]
        if (spent := sum(each.cost for each in requests if each.admitted)) > rules.QUOTA:
            excuse = excuses.may_have_forgotten(since, until) and DATA_LOSS
            verdict.report("quotas", "a quota was exceeded", [key, spent], excuse)
        # One that was refused in the end may have had a grant before, which counted until its refund.
        may_be_spent = sum(
            each.cost
            for each in requests
            if each.outcome != "AcquireTimeout" or excuses.of(each.worker, each.asked, each.ended)
        )
        if refused and may_be_spent + min(each.cost for each in refused) <= rules.QUOTA:
            cases = (excuses.of_overcharge(each.worker, since, until, "quota") for each in requests)
            excuse = next(filter(None, cases), None)
            verdict.report("quotas", "a quota refused what it had room for", [key, may_be_spent], excuse)
    verdict.judged["quotas"] += len(by_key)
