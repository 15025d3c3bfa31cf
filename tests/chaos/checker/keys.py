"""Checks of one key. Most take its admitted requests, in the order of their tokens."""

import bisect
import itertools

from tests.chaos import rules
from tests.chaos.checker.excuses import CLOCK_SLACK, DATA_LOSS

BUCKET_BACKDATING = 0.010
# An answer from before a change of plan may still be on its way for this long.
PLAN_SETTLES = 0.5


def check_exclusion(verdict, excuses, requests, slots):
    """A hold is live from when its work began until `hold.lost` was last seen false. No stall excuses this.

    That is within the true hold, so it misses an overlap that neither worker was running to see.
    """
    live = [request for request in requests if request.live_until is not None]
    holders = []
    for request in sorted(live, key=lambda request: request.admitted):
        now = request.admitted
        holders = [*(holder for holder in holders if holder.live_until > now), request]
        if sum(holder.weight for holder in holders) > slots:
            cases = [excuses.of_second_holder(holder, now, requests) for holder in holders]
            known = sum(holder.weight for holder, case in zip(holders, cases, strict=True) if not case)
            excuse = known <= slots and next(filter(None, cases))
            verdict.report("exclusion", "more holders than slots", holders, excuse)
    verdict.judged["exclusion"] += len(live)
    verdict.judged["recoveries"] += excuses.count_unexcused(live, requests)


def check_tokens(verdict, requests):
    """No two holds share a token, and one asked for after another began has the greater, come what may.

    Of two requests that waited at the same time, only the order check and the fenced resource can tell.
    """
    last_asked = requests[0]
    for earlier, request in itertools.pairwise(requests):
        if request.token == earlier.token:
            verdict.report("tokens", "a token was given twice", [earlier, request])
        elif request.admitted < last_asked.asked:
            verdict.report("tokens", "a later hold had a lower token", [request, last_asked])
        last_asked = max(last_asked, request, key=lambda request: request.asked)
    verdict.judged["tokens"] += len(requests)


def check_order(verdict, excuses, requests):
    """A request known to be queued goes before any that is asked for later with no better priority.

    Tokens tell who went first. A waiter that gave up is not judged: it may have been admitted, and not heard.
    """
    last_asked = {}
    for request in requests:
        if request.queued is not None:
            verdict.judged["order"] += 1
            rivals = [rival for priority, rival in last_asked.items() if priority >= request.priority]
            if rival := next((rival for rival in rivals if rival.asked > request.queued), None):
                excuse = excuses.of(request.worker, request.asked, request.admitted)
                excuse = excuse or (excuses.gave_back_a_grant(request) and "it gave back a late grant")
                verdict.report("order", "a waiter was overtaken", [request, rival], excuse)
        if request.asked >= last_asked.get(request.priority, request).asked:
            last_asked[request.priority] = request


def _admission_bounds(requests):
    """Each was admitted after all before it were asked for, and before any after it began."""
    earliest = list(itertools.accumulate((request.asked for request in requests), max))
    latest = list(itertools.accumulate((request.admitted for request in reversed(requests)), min))[::-1]
    return earliest, latest


def check_window(verdict, excuses, requests, n):
    """Admissions that cost over `n` together cannot all lie within `per`, even at the edges of their bounds.

    It misses an excess that a round trip's uncertainty could hide, and admissions whose work never began.
    """
    earliest, latest = _admission_bounds(requests)
    spent = [0, *itertools.accumulate(request.cost for request in requests)]
    for last in range(len(requests)):
        first = bisect.bisect_left(spent, spent[last + 1] - n) - 1
        if first >= 0 and latest[last] - earliest[first] < rules.WINDOW_PER - CLOCK_SLACK:
            excuse = excuses.may_have_forgotten(earliest[first], latest[last]) and DATA_LOSS
            verdict.report("rates", "a window was exceeded", [requests[first], requests[last]], excuse)
    verdict.judged["rates"] += len(requests)


def check_window_without_tokens(verdict, excuses, requests, n):
    """An outer's tokens are not seen, so this counts only requests that were asked and begun within `per`."""
    admitted = sorted((each for each in requests if each.admitted is not None), key=lambda each: each.asked)
    for index, first in enumerate(admitted):
        until = first.asked + rules.WINDOW_PER - CLOCK_SLACK
        last = bisect.bisect_left(admitted, until, key=lambda each: each.asked)
        inside = [each for each in admitted[index:last] if each.admitted < until]
        if sum(each.cost for each in inside) > n:
            excuse = excuses.may_have_forgotten(first.asked, until) and DATA_LOSS
            verdict.report("rates", "a window was exceeded", inside, excuse)
    verdict.judged["rates"] += len(admitted)


def check_lowered_slots(verdict, excuses, requests, rivals, refreshes):
    """A hold that was asked for and had while the plan allowed one slot has no earlier hold beside it.

    `refreshes` are those of the key. They bring limits to the server, as its `rivals` do.
    """
    longest = None
    for request in requests:
        since, until = request.asked - PLAN_SETTLES, request.admitted
        if since // rules.PLAN_LASTS == until // rules.PLAN_LASTS and rules.live_slots(since) == 1:
            verdict.judged["live"] += 1
            if longest and request.live_until and longest.live_until > request.admitted:
                excuse = excuses.of_second_holder(longest, request.admitted, rivals)
                excuse = excuse or excuses.of_raised_limit(request, [*rivals, *refreshes])
                verdict.report("live", "a lowered limit was exceeded", [longest, request], excuse)
        if request.live_until and (longest is None or request.live_until > longest.live_until):
            longest = request


def check_bucket(verdict, excuses, requests):
    """No span holds more than the burst and what the span earns. It misses what `check_window` does."""
    earliest, latest = _admission_bounds(requests)
    rate, first, spent = rules.BUCKET_PER_SECOND, 0, 0
    for last, request in enumerate(requests):
        # Start afresh if that gives the fuller span from here on.
        if spent <= rate * (earliest[last] - earliest[first]):
            first, spent = last, 0
        spent += request.cost
        span = latest[last] - earliest[first] + BUCKET_BACKDATING + CLOCK_SLACK
        if spent > rules.BUCKET_BURST + rate * span:
            excuse = excuses.may_have_forgotten(earliest[first], latest[last]) and DATA_LOSS
            verdict.report("rates", "a bucket was exceeded", [requests[first], request], excuse)
            first, spent = last, 0
    verdict.judged["rates"] += len(requests)
