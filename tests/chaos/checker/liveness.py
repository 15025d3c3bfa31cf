"""Checks that nobody waits for nothing."""

from collections import defaultdict

from tests.chaos import rules
from tests.chaos.checker.excuses import LONGEST_DELAY, PAUSED, takes_slots
from tests.chaos.checker.spans import Spans

# The outer of a nested request is judged in its place, and a claim has no queue. A pool takes its holds
# some time before a job can see them, and what a key has learnt may keep it free.
_UNSEEN = {*rules.WITHIN, "claims", rules.POOL_LOCK, rules.POOL_LIMITER, rules.LEARNING}
NAMES = {*rules.SLOTS, *rules.WINDOWS, "bucket"} - _UNSEEN


def _why_it_stood_free(excuses, request, gap, asking):
    """Only a worker that asked for a key can hold it up, but any can start a pause after a loss of data."""
    # A request that was held up for a lease starts another as it arrives.
    name, since, until = request.name, gap[0] - 2 * rules.LEASE, gap[1]
    workers = frozenset(worker for worker, spans in asking.items() if spans.touch(since, until))
    if takes_slots(name) and excuses.may_have_forgotten(since - rules.LEASE, until):
        workers = excuses.everyone
    is_paused = takes_slots(name) and excuses.pauses.touch(*gap)
    connected_at = excuses.first_connected_at(request.worker)
    unexplained = excuses.of_idle_keys(workers, is_paused).gaps(max(gap[0], connected_at), until)
    if any(ended - began > LONGEST_DELAY for began, ended in unexplained):
        return None
    return PAUSED if is_paused else "a process that used it was new, cut off, stalled or slow"


def check_waits(verdict, excuses, history, requests):
    """Nobody waits for long while nobody can have the key. A killed worker can, for one lease.

    It misses a semaphore that has lost only some of its slots, which `check_wedges` finds.
    """
    taken, deaths, asking = [], [], defaultdict(list)
    for request in requests:
        killed = history.killed.get(request.worker)
        asking[request.worker].append((request.asked, request.ended or killed or history.ended))
        if killed is not None and (request.ended or killed) > killed - LONGEST_DELAY:
            # A waiter may be granted the key after its death, and so may one whose leaving was not sent yet.
            taken.append((request.admitted or killed, killed + rules.LEASE))
            deaths += [killed + rules.LEASE] * (request.admitted is not None and request.ended is None)
        elif request.admitted is not None:
            taken.append((request.admitted, request.ended or history.ended))
        elif request.lost is not None:  # It had the key, and heard so too late to start.
            taken.append((request.lost - rules.MAX_HOLD.get(request.name, 0), request.lost))
    taken, waits = Spans(taken), []
    asking = {worker: Spans(spans) for worker, spans in asking.items()}
    for request in requests:
        until = request.admitted or request.ended or history.killed.get(request.worker, history.ended)
        waits.append((request.asked, until))
        for gap in taken.gaps(request.asked, until):
            if gap[1] - gap[0] > LONGEST_DELAY:
                excuse = _why_it_stood_free(excuses, request, gap, asking)
                verdict.report("waits", "a key stood free while someone waited", [gap, request], excuse)
                break
    verdict.judged["waits"] += len(requests)
    waits, excused = Spans(waits), excuses.of_idle_keys(excuses.everyone, True)
    verdict.judged["deaths"] += sum(
        waits.touch(due - LONGEST_DELAY, due) and not excused.touch(due, due + LONGEST_DELAY)
        for due in deaths
    )


def check_wedges(verdict, excuses, history):
    """Once the faults and the work are over, every worker can take the whole of every key."""
    for request in history.requests:
        if request.is_last and request.admitted is None and request.lost is None:
            was_in_line = excuses.long_lines.touch(request.asked, request.ended or history.ended)
            excuse = was_in_line and "the line for turns was too long to tell"
            verdict.report("wedges", "a key was wedged at the end", request, excuse)
        verdict.judged["wedges"] += request.is_last
