"""Random interleavings of everything that a caller can do, judged by a naive model.

For a longer search with fresh seeds, set `KEYEDLOCK_EXAMPLES` to the number of examples for each primitive.
"""

import logging
import math
import os
import sys
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from keyedlock import Bucket, Quota, Reservoir, Window
from keyedlock._kernel import engine
from tests.locks.model.driver import Driver
from tests.locks.model.judge import Plan, Request, Setup
from tests.locks.model.rates import largest_cost, limit_of, short_period_around
from tests.support.sizes import quick_and_slow


def among(*values):
    """Repeat a value to make it likelier. The first is the one that failures shrink to."""
    return st.sampled_from(values)


# Every period is a whole number of seconds and every drip a power of two, so floats are exact.
per_call = among(False, False, False, True)
windows = st.builds(Window, among(1, 2, 3, 4), per=among(1, 2, 3), per_call=per_call)
buckets = st.builds(
    lambda n, gap, **options: Bucket(n, per=n * gap, **options),
    among(1, 2),
    among(1, 2, 4),
    burst=among(2, 1, 3),
    per_call=per_call,
)
reservoirs = st.builds(Reservoir, among(0, 2, 4), per_call=per_call) | st.builds(
    Reservoir, among(2, 3, 0), refill=among(2, 3), every=among(1, 2, 3), per_call=per_call
)
quotas = st.builds(Quota, among(1, 2, 3, 4), per_call=per_call)
any_rate = windows | buckets | reservoirs | quotas
options = {
    "max_waiters": among(None, None, None, 0, 1, 3),
    "max_hold": among(None, 1, 2, 3),
    "on_lost": among("cancel", "continue"),
    "has_hook": among(True, False),
}


def limiters(rates):
    return st.builds(Setup, st.just("limiter"), slots=among(None, None, 1, 3), rates=rates, **options)


def with_limit(rate, limit):
    """A bucket keeps its drip and a reservoir its amounts. The parity test changes those too."""
    if isinstance(rate, Reservoir):
        return rate
    return replace(rate, burst=limit) if isinstance(rate, Bucket) else replace(rate, n=limit)


@st.composite
def live(draw, setups, slots):
    setup = draw(setups)
    plans = [
        Plan(each, tuple(with_limit(rate, draw(among(1, 2, 3, 6))) for rate in setup.rates))
        for each in (setup.slots if setup.rates else draw(slots), draw(slots))
    ]
    return replace(setup, other_plans=tuple(plans))


semaphores = st.builds(Setup, st.just("semaphore"), slots=among(2, 3, 4), **options)
SETUPS = {
    "default options": among(Setup("lock"), Setup("semaphore", slots=3)),
    "lock": st.builds(Setup, st.just("lock"), **options),
    "semaphore": semaphores,
    "window": limiters(st.tuples(windows)),
    "bucket": limiters(st.tuples(buckets)),
    "reservoir": limiters(st.tuples(reservoirs)),
    "quota": limiters(st.tuples(quotas)),
    "several rates": limiters(st.lists(any_rate, min_size=2, max_size=3).map(tuple)),
    "live slots": live(semaphores, among(1, 2, 5)),
    "live rates": live(limiters(st.lists(any_rate, min_size=1, max_size=2).map(tuple)), among(None, 1, 3)),
}

keys = among("a", "a", "a", "a", "a", "b")
picks = among(0, 0, 1, 2, -1, -2)
# How far the loop runs after an action. With 0, the next action falls in the same turn.
turns = among(0, 0, 0, 1, 1, 2, "until idle")
# One draw for the whole request, as drawing takes longer than running.
requests = st.sampled_from(
    [
        (way, manner, priority, weight, cost, timeout)
        for timeout in (None, None, None, None, 0, 1, 2)
        for priority in (0, 0, 0, -1, 1)
        for weight in (1, 1, 2, 3)
        for cost in (1, 1, 2, 3, 0)
        for manner in ("waits", "returns at once", "fails", "cleans up slowly")
        for way in ("block", "acquire", "submit", "run", "try_acquire", "block", "acquire", "submit")
    ]
)


def largest_lasting_cost(rate):
    """Leaves out a cost that only a reservoir's first fill allows."""
    return math.inf if largest_cost(rate) == math.inf else limit_of(rate)


class Callers(RuleBasedStateMachine):
    """Needs an `initialize` rule that sets `driver`."""

    driver = None

    def act(self, turns, action, *args):
        self.driver.begin(action, *args)
        self.run(turns)

    def run(self, turns):
        if turns == "until idle":
            self.driver.run_until_idle()
        else:
            for _ in range(turns):
                self.driver.turn()

    @rule(key=keys, batch=st.lists(requests, min_size=1, max_size=4), turns=turns)
    def ask(self, key, batch, turns):
        plan = self.driver.model.plan_of[key]
        for way, manner, priority, weight, cost, timeout in batch:
            weight = min(weight, plan.slots or weight)
            cost = min([cost, *map(largest_lasting_cost, plan.rates)])
            self.driver.begin(self.driver.ask, Request(way, key, priority, weight, cost, timeout), manner)
        self.run(turns)

    @precondition(lambda self: self.driver.setup.kind != "lock")
    @rule(key=keys, request=requests, pick=picks, turns=turns)
    def ask_too_much(self, key, request, pick, turns):
        plan, (way, manner, priority, _, _, timeout) = self.driver.model.plan_of[key], request
        sizes = [(1, largest_cost(rate) + 1) for rate in plan.rates if largest_cost(rate) < math.inf]
        sizes += [(plan.slots + 1, 0)] if plan.slots else []
        if sizes:
            self.act(
                turns,
                self.driver.ask,
                Request(way, key, priority, *sizes[pick % len(sizes)], timeout),
                manner,
            )

    @precondition(lambda self: self.driver.setup.other_plans)
    @rule(key=keys, pick=among(1, 2, 0), refreshes=st.booleans(), turns=turns)
    def change_plan(self, key, pick, refreshes, turns):
        self.act(turns, self.driver.change_plan, key, pick, refreshes)

    @precondition(lambda self: self.driver.setup.other_plans)
    @rule(size=among(1, 2, 3), pick=among(1, 2, 0), newcomer=st.none() | requests, turns=turns)
    def change_plan_under_a_backlog(self, size, pick, newcomer, turns):
        """Then look at the usage, which must not count as an answer, and bring one in either way."""
        self.ask("a", [("block", "waits", 0, size, size, None)] * 3, turns)
        self.change_plan("a", pick, False, 0)
        if self.driver.setup.rates and pick:
            self.check_usage("a")
            self.run("until idle")
        if newcomer:
            self.ask("a", [newcomer], "until idle")
        else:
            self.change_plan("a", pick, True, turns)

    @rule(pick=picks, turns=turns)
    def release(self, pick, turns):
        self.act(turns, self.driver.release, pick)

    @rule(pick=picks, turns=turns)
    def release_again(self, pick, turns):
        self.act(turns, self.driver.release_again, pick)

    @rule(pick=picks, turns=turns)
    def cancel(self, pick, turns):
        self.act(turns, self.driver.cancel, pick)

    @rule(gap=among(0, 1, 2), key=keys, request=requests, pick=picks, turns=turns)
    def race_a_handover(self, gap, key, request, pick, turns):
        """Separate rules can do the same, but seldom happen to."""
        self.release(0, gap)
        self.cancel(pick, 0)
        self.ask(key, [request], turns)

    @rule(seconds=among(1, 1, 2, 3), turns=turns)
    def let_time_pass(self, seconds, turns):
        """Timeouts, expiries and refills that fall due at the end race with the next action."""
        for _ in range(seconds):
            self.driver.run_until_idle()
            self.driver.stall()
        self.run(turns)

    # With rates, the model needs each start to fall in the same second as its admission.
    @precondition(lambda self: not self.driver.setup.rates)
    @rule(seconds=among(1, 2), turns=turns)
    def block_the_loop(self, seconds, turns):
        for _ in range(seconds):
            self.driver.stall()
        self.run(turns)

    @precondition(lambda self: self.driver.setup.rates)
    @rule(pick=picks, cost=among(0, 0, 1, 2, 5), turns=turns)
    def settle(self, pick, cost, turns):
        self.act(turns, self.driver.settle, pick, cost)

    @precondition(lambda self: self.driver.setup.rates)
    @rule(cost=among(2, 3), seconds=among(1, 1, 2, 4), between=among(1, 1, 0, 2), real=among(0, 0, 1, 5))
    def settle_late_then_crowd(self, cost, seconds, between, real):
        """A refund that is too generous shows only if it is all asked for at once."""
        self.ask("b", [("block", "returns at once", 0, 1, cost, 0)], "until idle")
        self.let_time_pass(seconds, "until idle")
        brief = ("block", "returns at once", 0, 1, 1, 0)
        self.ask("b", [brief] * between, "until idle")
        self.act("until idle", self.driver.settle, -1 - between, real)
        self.ask("b", [brief] * 4, "until idle")

    @precondition(lambda self: self.driver.setup.rates)
    @rule(cost=among(1, 1, 2), seconds=among(1, 1, 2))
    def watch_the_usage_recover(self, cost, seconds):
        """Each look comes after time has passed, with no request in between to bring the rates up to date."""
        for _ in range(2):
            self.ask("b", [("block", "returns at once", 0, 1, cost, 0)], 0)
            self.let_time_pass(seconds, 0)
            self.check_usage("b")

    @precondition(lambda self: self.driver.setup.rates)
    @rule(cost=among(5, 9))
    def look_at_a_debt(self, cost):
        self.ask("b", [("block", "returns at once", 0, 1, 1, 0)], "until idle")
        self.act(0, self.driver.settle, -1, cost)
        self.check_usage("b")

    @precondition(lambda self: any(isinstance(rate, Reservoir) for rate in self.driver.setup.rates))
    @rule(key=keys, amount=among(1, 2, 5), turns=turns)
    def add(self, key, amount, turns):
        self.act(turns, self.driver.add, key, amount)

    @precondition(lambda self: self.driver.setup.rates)
    @rule(key=keys, seconds=among(0, 1, 3), turns=turns)
    def pause(self, key, seconds, turns):
        self.act(turns, self.driver.pause, key, seconds)

    @rule(closes=among(False, False, True), timeout=among(None, 0, 1, 2), turns=turns)
    def drain(self, closes, timeout, turns):
        # Little can happen after a close, so it waits until there has been some work.
        self.act(turns, self.driver.drain, closes and len(self.driver.model.requests) > 12, timeout)

    @rule(key=keys)
    def check_status(self, key):
        self.driver.run_until_idle()
        self.act(1, self.driver.check_status, key)

    @precondition(lambda self: self.driver.setup.rates)
    @rule(key=keys)
    def check_usage(self, key):
        self.driver.run_until_idle()
        self.act(1, self.driver.check_usage, key)

    def teardown(self):
        if self.driver is None:
            return
        try:
            if sys.exception() is None:
                self.driver.finish()
        finally:
            self.driver.close()


@pytest.mark.parametrize("family", SETUPS)
@quick_and_slow("examples", 30, 120, "KEYEDLOCK_EXAMPLES")
def test_every_interleaving_keeps_the_promises(family, examples, caplog, monkeypatch):
    monkeypatch.setattr(engine.LoopTime, "calendar", lambda self, quota, now: short_period_around(now))
    # A captured record of a lost hold would keep its key alive.
    caplog.set_level(logging.CRITICAL, "keyedlock")

    class Machine(Callers):
        @initialize(setup=SETUPS[family], eager=st.booleans())
        def build(self, setup, eager):
            self.driver = Driver(setup, eager=eager and sys.version_info >= (3, 12))

    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=examples,
            derandomize="KEYEDLOCK_EXAMPLES" not in os.environ,
            stateful_step_count=40,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
