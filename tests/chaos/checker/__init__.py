"""Judges a history. It imports nothing from keyedlock.

A worker cannot see when the server decided, only a time before and a time after. So a check reports a breach
only if no timing within those bounds would explain the history, and its docstring says what it can miss.
"""

from collections import defaultdict

from tests.chaos import rules
from tests.chaos.checker import fallbacks, jobs, keys, liveness, pools, requests
from tests.chaos.checker.excuses import Excuses
from tests.chaos.checker.verdict import Verdict

_OF_THE_WHOLE = [
    requests.check_losses,
    requests.check_answers,
    requests.check_fence,
    requests.check_charges,
    requests.check_quotas,
    jobs.check_commands,
    jobs.check_lines,
    jobs.check_claims,
    pools.check_pools,
    fallbacks.check_fallbacks,
    liveness.check_wedges,
]


def judge(history):
    verdict, excuses = Verdict(list(history.complaints)), Excuses(history)
    by_key, by_outer = defaultdict(list), defaultdict(list)
    for request in history.requests:
        by_key[request.name, request.key].append(request)
        if request.name in rules.WITHIN:
            by_outer[rules.WITHIN[request.name]].append(request)
    for (name, key), asked in by_key.items():
        refreshes = by_key.get(("refresh", key), [])
        _judge_key(verdict, excuses, name, [each for each in asked if not each.is_fallback], refreshes)
        if name in liveness.NAMES:
            liveness.check_waits(verdict, excuses, history, asked)
    for name, asked in by_outer.items():
        keys.check_exclusion(verdict, excuses, asked, rules.SLOTS[name])
        keys.check_window_without_tokens(verdict, excuses, asked, rules.WINDOWS[name])
        liveness.check_waits(verdict, excuses, history, asked)
    for check in _OF_THE_WHOLE:
        check(verdict, excuses, history)
    verdict.judged["lessons"] += history.lessons
    verdict.judged["loops"] += sum(request.loop is not None for request in history.requests)
    return verdict


def _judge_key(verdict, excuses, name, asked, refreshes):
    if name in rules.SLOTS:
        keys.check_exclusion(verdict, excuses, asked, rules.SLOTS[name])
    admitted = sorted((each for each in asked if each.token is not None), key=lambda each: each.token)
    if not admitted:
        return
    keys.check_tokens(verdict, admitted)
    keys.check_order(verdict, excuses, admitted)
    if name in rules.WINDOWS:
        keys.check_window(verdict, excuses, admitted, rules.WINDOWS[name])
    elif name == "bucket":
        keys.check_bucket(verdict, excuses, admitted)
    elif name == "live":
        keys.check_lowered_slots(verdict, excuses, admitted, asked, refreshes)
