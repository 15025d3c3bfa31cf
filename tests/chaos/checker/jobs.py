"""Checks of commands and claims."""

import itertools
import math
from collections import defaultdict

from tests.chaos import rules
from tests.chaos.checker.excuses import CLOCK_SLACK, CUT_OFF, DATA_LOSS, LONGEST_WAIT
from tests.chaos.history import Request


def _runs_by_command(history):
    runs = defaultdict(list)
    for run in sorted(history.runs, key=lambda run: run.token):
        runs[run.command].append(run)
    return runs


def _why_a_run_was_lost(excuses, history, run, since, until):
    if history.killed.get(run.worker, math.inf) <= until:
        return "its runner was killed"
    return excuses.of(run.worker, since, until, "commands")


def check_commands(verdict, excuses, history):
    """A confirmed command runs to its end, runs again only for a reason, and gives the result of such a run.

    A handler cannot ask whether it is lost, so two runners at once are judged as any second run is.
    """
    runs = _runs_by_command(history)
    for request in history.requests:
        if request.name != "commands":
            continue
        verdict.judged["commands"] += 1
        its_runs = runs[request.key]
        for earlier, later in itertools.pairwise(its_runs):
            until = max(earlier.began, later.began)
            excuse = earlier.ending == "failed" and "it had asked for a retry"
            excuse = excuse or _why_a_run_was_lost(excuses, history, earlier, request.asked, until)
            if earlier.token == later.token:
                verdict.report("tokens", "two runs had one token", [earlier, later])
            verdict.report("commands", "a command ran again", [earlier, later], excuse)
        complete = [run for run in its_runs if run.ending == "complete"]
        if request.outcome == "done" and request.value not in [run.token for run in complete]:
            verdict.report("commands", "a result came from no complete run", [request, *its_runs])
        elif request.queued is not None and not complete:
            waited_until = request.outcome != "cancelled" and request.ended  # It stays queued after that.
            until = min(waited_until or math.inf, request.asked + LONGEST_WAIT)
            excuse = excuses.may_have_forgotten(request.asked, until) and DATA_LOSS
            verdict.report("commands", "a command never ran to its end", request, excuse)
        elif request.outcome == "unknown":
            has_expired = request.ended - min(run.ended for run in complete) >= rules.RETENTION - CLOCK_SLACK
            is_forgotten = excuses.may_have_forgotten(request.asked, request.ended) and DATA_LOSS
            excuse = is_forgotten or (has_expired and "its retention had passed")
            verdict.report("commands", "a result was gone", request, excuse)


def _why_two_ran(excuses, history, earlier, later):
    """A handler whose hold is lost is interrupted before the next begins, unless its process stalls."""
    span = min(earlier.began, later.began), earlier.ended or later.began
    if excuses.stalled(earlier.worker, *span) and excuses.was_cut_off(earlier.worker, *span):
        return CUT_OFF
    # Each main loop that enqueues commands also serves them, and so may ask for any line's lock.
    rivals = [request for request in history.requests if request.name == "commands" and not request.loop]
    holder = Request(earlier.worker, "commands", earlier.command, asked=earlier.began)
    return excuses.of_second_holder(holder, max(earlier.began, later.began), rivals)


def check_lines(verdict, excuses, history):
    """A key's commands run one at a time, and none before one that was already in its line."""
    runs, lines = _runs_by_command(history), defaultdict(list)
    for request in history.requests:
        if request.line is not None:
            lines[request.line] += [(run, request) for run in runs[request.key]]
            verdict.judged["lines"] += 1
    for line in lines.values():
        line.sort(key=lambda each: each[0].token)
        last_asked = None
        for (earlier, its_request), (run, request) in itertools.pairwise(line):
            last_asked = max(last_asked or its_request, its_request, key=lambda each: each.asked)
            if request.queued is not None and request.queued < last_asked.asked:
                excuse = excuses.may_have_forgotten(request.asked, run.began) and DATA_LOSS
                verdict.report("lines", "a command ran out of order", [run, request, last_asked], excuse)
            if (earlier.ended or history.killed.get(earlier.worker, math.inf)) > run.began:
                excuse = _why_two_ran(excuses, history, earlier, run)
                verdict.report("lines", "two commands of a key ran at once", [earlier, run], excuse)


def check_claims(verdict, excuses, history):
    """A job keeps its claim until it has run, and has it no more once it has finished."""
    jobs = {request.job: request for request in history.requests if request.name == "claims"}
    for request in jobs.values():
        if request.outcome != "Duplicate":
            continue
        owner = jobs[request.value]
        if request.admitted is not None:
            excuse = excuses.may_have_forgotten(request.asked, request.ended) and DATA_LOSS
            verdict.report("claims", "a job lost its claim", [request, owner], excuse)
        elif owner.outcome == "done" and owner.ended < request.asked:
            excuse = excuses.of(owner.worker, owner.asked, owner.ended, "claims")
            excuse = excuse or (excuses.may_have_left_a_claim(owner) and CUT_OFF)
            excuse = excuse or (excuses.may_have_forgotten(owner.asked, request.ended) and DATA_LOSS)
            verdict.report("claims", "a finished job still had its claim", [request, owner], excuse)
    verdict.judged["claims"] += len(jobs)
