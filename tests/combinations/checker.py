"""Judges a history by the manual's promises, with none of the library's code.

A rule yields what went wrong, in words that are the same each time, and then the evidence.
"""

import collections
import itertools
import math
from typing import NamedTuple

from tests.combinations.history import NEVER

_EPSILON = 1e-6
_BACKDATING = 0.010  # A bucket may date an admission so far back.
_TIME_TO_RECOVER = 1.0  # A backend that is down is asked twice a second.
_PROBE_INTERVAL = 0.1  # One that reports no outages is asked so often while a fallback has waiters.
_PREDECESSORS_IN_USE = 2  # The latest may still be ending.


class Breach(NamedTuple):
    rule: str
    what: str
    evidence: str

    def __str__(self):
        return f"{self.rule}: {self.what}\n    " + self.evidence.strip().replace("\n", "\n    ")


def check(program, history):
    facts = _Facts(program, history)
    return [
        Breach(rule.__name__, what, "\n".join(map(str, evidence)))
        for rule in RULES
        for what, *evidence in rule(facts)
    ]


class _Facts:
    """What several rules need to know."""

    def __init__(self, program, history):
        self.program, self.history, self.attempts = program, history, history.attempts
        # What each (name, key) admitted, in the order of starting. Entering again takes nothing.
        self.admissions = collections.defaultdict(list)
        self.by_name = {each.name: each for each in program.primitives}
        for attempt in sorted(self.attempts, key=lambda each: each.started):
            if attempt.started != NEVER and not _is_reentry(attempt):
                for primitive, key in program.levels(attempt.request):
                    name = primitive.fallback if (primitive.id, key) in attempt.fell_back else primitive.name
                    self.admissions[name, key].append(attempt)

    def chain(self, attempt):
        return self.program.chain(attempt.request.on)

    def fallbacks(self, attempt):
        return [self.program.primitive(each.fallback) for each in self.chain(attempt) if each.fallback]

    def latency(self, attempt):
        """Return how long a round trip for each level takes."""
        servers = (self.program.server(primitive) for primitive, _ in self.program.levels(attempt.request))
        return sum(2 * server.delay for server in servers if server)

    def had_outage(self, primitives, since, until):
        servers = {each.backend for each in primitives}
        return any(s in servers and a <= until and since <= b for s, a, b in self.history.outages)

    def waited_in_outage(self, attempt):
        until = min(attempt.started, attempt.answered).time
        return self.had_outage(self.chain(attempt), attempt.asked.time - self.latency(attempt), until)

    def can_lose(self, primitive):
        return primitive.max_hold is not None or primitive.backend in self.history.lossy_servers

    def factor(self, name, since, until):
        """Return the most that a live primitive's functions may have answered between two moments."""
        scales = [(when, factor) for each, when, factor in self.history.scales if each == name]
        at_first = [1, *(factor for when, factor in scales if when < since)][-1]
        return max([at_first, *(factor for when, factor in scales if since < when < until)])

    def closings(self, attempt):
        ids = {each.id for each in self.chain(attempt)}
        return [each for each in self.history.drains if each.step.how == "aclose" and each.step.on in ids]


def _is_reentry(attempt):
    outer = attempt.enclosing
    is_same_primitive = outer is not None and outer.request.on == attempt.request.on
    return is_same_primitive and attempt.tokens.items() <= outer.tokens.items()


def _enclosing(attempt):
    while (attempt := attempt.enclosing) is not None:
        yield attempt


def _has_no_block(attempt):
    return attempt.request.how in ("acquire", "try_acquire")


def _cost(attempt, rate=None):
    return 1 if rate and rate.per_call else attempt.request.cost or 1


# Exclusion.


def exclusion(facts):
    """The weights that work holds on a key never exceed its slots, at any level."""
    for (name, key), admitted in facts.admissions.items():
        primitive = facts.by_name[name]
        for newest in admitted:
            now = newest.started
            holders = [each for each in admitted if _holds(facts, each, primitive, now)]
            if holders and _overflows(facts, primitive, holders, now):
                yield "a key has more holders than slots", f"{name}[{key}]", *holders


def _holds(facts, attempt, primitive, now):
    if not attempt.started <= now < attempt.finished:
        return False
    if now < attempt.lost:
        return True
    # A block keeps the levels that were not lost. A fallback goes by the `max_hold` of its primitive.
    owners = [each for each in facts.chain(attempt) if primitive.name in (each.name, each.fallback)]
    if _has_no_block(attempt):
        return False
    if not any(map(facts.can_lose, owners)):
        return True
    if attempt.request.on_lost == "continue" or any(e.backend in facts.history.lossy_servers for e in owners):
        return False
    # It was cancelled for outlasting `max_hold`, and has five seconds to roll back.
    return not _is_reentry(attempt) and now.time < attempt.started.time + min(e.max_hold for e in owners) + 5


def _overflows(facts, primitive, holders, now):
    if primitive.is_lock:
        return len(holders) > 1 and any(each.request.how != "read" for each in holders)
    factor = facts.factor(primitive.name, min(each.asked for each in holders), now)
    return sum(each.request.weight or 1 for each in holders) > (primitive.slots or math.inf) * factor


def losses(facts):
    """A hold is lost only to `max_hold` or to a server."""
    for attempt in facts.attempts:
        if attempt.lost != NEVER and not any(map(facts.can_lose, facts.chain(attempt))):
            yield "a hold was lost for no reason", attempt


# Order.


def order(facts):
    """A key's requests start by priority and then by arrival."""
    queues = collections.defaultdict(list)
    for attempt in facts.attempts:
        # `many` has no place in a key's queue until it reaches that key.
        if len(attempt.request.keys) == 1 and not _is_reentry(attempt):
            queues[attempt.request.on, attempt.request.keys].append(attempt)
    for queue in queues.values():
        for ahead, behind in itertools.permutations(queue, 2):
            if behind.started == NEVER or not _was_waiting(facts, ahead, behind.started):
                continue
            if (why := _why_ahead(facts, ahead, behind)) and not _may_overtake(facts, ahead, behind):
                yield f"a request started before {why}", behind, ahead


def _was_waiting(facts, attempt, when):
    if attempt.request.how == "try_acquire":
        return False  # It never has a place in the queue.
    if attempt.started != NEVER:
        return attempt.asked < when < attempt.started
    # One that is about to time out may have left the queue, or been passed over at an outer.
    has_timed_out = attempt.error is not None and "AcquireTimeout" in attempt.error.classes
    if not has_timed_out or not attempt.request.timeout or len(facts.chain(attempt)) > 1:
        return False
    return attempt.asked < when and when.time < attempt.answered.time - 3 * facts.latency(attempt)


def _why_ahead(facts, ahead, behind):
    first, second = ahead.request.priority or 0, behind.request.priority or 0
    if first <= second and ahead.asked < behind.asked:
        return "an earlier one"
    # Otherwise the other may have been admitted already, with its grant on the way.
    if first < second and ahead.asked.time + facts.latency(ahead) < behind.started.time:
        return None if facts.waited_in_outage(behind) else "a more urgent one"
    return None


def _may_overtake(facts, ahead, behind):
    if behind.fell_back and _never_fits(facts, ahead):
        return True  # It is too much for a fallback, and waits for the backend.
    servers = {each.backend for each in facts.chain(ahead)[:-1]}
    if any(s in servers and ahead.asked < when < behind.started for s, when in facts.history.evictions):
        return True  # An operator may have given its key to the next waiter while it waited at the outer.
    outer_keys = [facts.program.levels(each.request)[1:] for each in (ahead, behind)]
    return facts.chain(ahead)[0].share > 1 and outer_keys[0] != outer_keys[1]


# Charges.


def rates(facts):
    """No span of time admits more than a rate allows."""
    for (name, key), admitted in facts.admissions.items():
        for rate in facts.by_name[name].rates:
            if excess := _excess(facts, name, rate, admitted):
                yield f"a {rate.kind} was exceeded", f"{name}[{key}] {rate}", *excess


def _excess(facts, name, rate, admitted):
    # An inner's rates hold for the starts to within `share` requests of each process.
    inners = [each for each in facts.program.primitives if name in (each.name, each.fallback) and each.within]
    spare = sum(each.share for each in inners)
    earliest = {each: _earliest_admission(facts, each) for each in admitted}
    for since in sorted(set(earliest.values())):
        inside = []
        for last in (each for each in admitted if earliest[each] >= since):
            inside.append(last)
            costs = sorted((_cost(each, rate) for each in inside), reverse=True)
            factor = facts.factor(name, min(each.asked for each in admitted), last.started)
            if sum(costs[spare:]) > _allowance(rate, factor, last.started.time - since) + _EPSILON:
                return inside
    return None


def _earliest_admission(facts, attempt):
    if len(attempt.request.keys) > 1 or facts.waited_in_outage(attempt):
        return attempt.asked.time
    return max(attempt.asked.time, attempt.started.time - facts.latency(attempt))


def _allowance(rate, factor, span):
    if rate.kind == "Bucket":
        return rate.burst + rate.n * factor * (span + _BACKDATING) / rate.per
    return rate.n * factor * (1 + (span + _EPSILON) // rate.per)


def charges(facts):
    """Each level is charged the cost of the work that started, and nothing else."""
    for (name, key), spent in facts.history.spent.items():
        due = sum(map(_cost, facts.admissions.get((name, key), ())))
        if spent != due:
            what = "a request that never started was charged" if spent > due else "work was not charged"
            yield what, f"{name}[{key}] was charged {spent}, and the work that started cost {due}"


# Endings.


def hangs(facts):
    """No program can deadlock, so everything ends, and a timeout ends the wait on time."""
    if hung := [
        each for each in facts.attempts if each.answered == NEVER or each.started < each.finished == NEVER
    ]:
        yield "a request never ended", *hung
        return
    for draining in facts.history.drains:
        if draining.returned == NEVER:
            yield f"{draining.step.how} never returned", draining
    for attempt in facts.attempts:
        timeout, waited = (
            attempt.request.timeout,
            min(attempt.started, attempt.answered).time - attempt.asked.time,
        )
        # With no time left, `many` still asks for its next key, and waits for the answer.
        if not timeout or (attempt.request.how == "many" and facts.waited_in_outage(attempt)):
            continue
        if waited > timeout + facts.latency(attempt) + _EPSILON:
            yield "a request outwaited its timeout", attempt


def cancellation(facts):
    """A request that is cancelled while it waits never starts."""
    for attempt in facts.attempts:
        if attempt.asked < attempt.cancelled and attempt.cancelled.time < attempt.started.time < math.inf:
            yield "a cancelled request started", attempt


def errors(facts):
    """Nothing raises in a callback, and a caller gets only errors that have a cause."""
    for crash in facts.history.crashes:
        yield f"{crash.classes[0]} where no caller could catch it", crash.text
    for attempt in facts.attempts:
        if attempt.error is not None:
            kind = next((each for each in attempt.error.classes if each in CAUSES), attempt.error.classes[0])
            if kind not in CAUSES or not CAUSES[kind](facts, attempt):
                yield f"{kind} with no cause", attempt, attempt.error.text
        elif attempt.started == NEVER != attempt.answered and attempt.request.how != "try_acquire":
            yield "a request succeeded without its work", attempt
    for draining in facts.history.drains:
        if draining.error and (draining.step.timeout is None or "TimeoutError" not in draining.error.classes):
            yield f"{draining.step.how} raised {draining.error.classes[0]}", draining


def _was_cancelled(facts, attempt):
    task = [attempt, *_enclosing(attempt)]
    if any(each.cancelled < attempt.answered for each in task):
        return True
    if any(each.lost != NEVER for each in task[1:]):
        return True
    is_job = task[-1].request.how == "submit"
    return is_job and any(each.step.timeout is not None for each in facts.closings(task[-1]))


def _timed_out(facts, attempt):
    timeout = attempt.request.timeout
    return timeout is not None and attempt.answered.time >= attempt.asked.time + timeout - _EPSILON


def _never_fits(facts, attempt):
    def is_too_small(primitive):
        sizes = [
            rate.burst if rate.kind == "Bucket" else rate.n for rate in primitive.rates if not rate.per_call
        ]
        is_heavy = (attempt.request.weight or 1) > (primitive.slots or math.inf)
        return is_heavy or _cost(attempt) > min(sizes, default=math.inf)

    fallbacks = facts.fallbacks(attempt) if facts.waited_in_outage(attempt) else []
    return any(map(is_too_small, facts.chain(attempt) + fallbacks))


def _was_unreachable(facts, attempt):
    """Submitted work may wait an outage out, but need not.

    A level with a fallback raises this only under `within`, behind a job that is too much for the fallback.
    """
    is_stuck = any(
        job.request.how == "submit"
        and any(each.within and each in facts.chain(attempt) for each in facts.chain(job))
        and job.asked <= attempt.answered <= job.answered
        and job is not attempt
        and _never_fits(facts, job)
        for job in facts.attempts
    )
    exposed = [each for each in facts.chain(attempt) if is_stuck or not each.fallback]
    return facts.had_outage(exposed, attempt.asked.time, attempt.answered.time)


CAUSES = {
    "WorkFailed": lambda facts, attempt: attempt.request.fails,
    "CancelledError": _was_cancelled,
    "AcquireTimeout": _timed_out,
    "NeverFits": _never_fits,
    "BackendUnavailable": _was_unreachable,
    "QueueFull": lambda facts, attempt: any(each.max_waiters is not None for each in facts.chain(attempt)),
    "HoldLost": lambda facts, attempt: any(map(facts.can_lose, facts.chain(attempt))),
    "Closed": lambda facts, attempt: any(each.called < attempt.answered for each in facts.closings(attempt)),
}


def fallbacks(facts):
    """A fallback admits only in an outage, as its waiters go back to a backend that answers."""
    for attempt in facts.attempts:
        levels = facts.program.levels(attempt.request)
        for primitive, key in levels:
            if (primitive.id, key) not in attempt.fell_back or _is_reentry(attempt):
                continue
            # It may have waited at a later level since, and a minimal backend does not say that it is back.
            is_prompt = not primitive.within and len(attempt.request.keys) == 1
            if facts.program.server(primitive).is_minimal:
                since = attempt.asked.time - facts.latency(attempt) - _PROBE_INTERVAL
            else:
                since = attempt.started.time - _TIME_TO_RECOVER if is_prompt else attempt.asked.time
            if not facts.had_outage([primitive], since, attempt.started.time):
                yield "a fallback admitted while its backend was up", attempt


def draining(facts):
    """`wait_all` and `aclose` wait for the work before them, and `aclose` refuses what is new."""
    for drain in facts.history.drains:
        for attempt in facts.attempts:
            if attempt.started == NEVER:
                continue
            is_closed = drain in facts.closings(attempt)
            if attempt.asked > drain.called:
                if is_closed and attempt.enclosing is None and not attempt.is_spawned:
                    yield "a closed primitive took a new request", drain, attempt
            elif (is_closed or attempt.request.on == drain.step.on) and _outlasts(attempt, drain):
                yield f"{drain.step.how} returned before the work ended", drain, attempt


def _outlasts(attempt, drain):
    if drain.error is not None or len(attempt.request.keys) > 1:
        return False  # `many` asks for its later keys after the call.
    is_forgotten = attempt.lost != NEVER and (_has_no_block(attempt) or _is_reentry(attempt))
    return drain.returned < attempt.finished and not is_forgotten


def memory(facts):
    """Finished work leaves nothing behind, even while its successors are running."""
    yield from facts.history.leftovers
    for attempt in facts.attempts:
        if attempt.predecessors_kept > _PREDECESSORS_IN_USE:
            yield "a job keeps its predecessors", f"{attempt.predecessors_kept} are alive", attempt


RULES = exclusion, losses, order, rates, charges, hangs, cancellation, errors, fallbacks, draining, memory
