"""Whatever periods a function gives, nobody is admitted sooner than by a separate count for each period.

A reservoir's period is not changed, as it keeps the start of its old period and so resets at other moments.
"""

from random import Random
from types import SimpleNamespace

import pytest

from keyedlock import Bucket, Quota, Reservoir, Window
from keyedlock._admission.key_state import KeyState
from keyedlock._api.rates import by_state_id
from keyedlock._api.terms import Limits, Terms
from tests.support.sizes import quick_and_slow

with_seeds = quick_and_slow("seeds", 30, 150, "KEYEDLOCK_PARITY_SEEDS")
PERIODS = [0.5, 1, 2, 3, 7, 8, 30, 31, 32, 100, 3600]

KINDS = {
    "window": lambda random, per: Window(random.randint(3, 12), per=per),
    "bucket": lambda random, per: Bucket(random.randint(1, 4), per=per, burst=random.randint(3, 12)),
    "quota": lambda random, per: Quota(random.randint(3, 40), random.choice(["hour", "day"])),
}
TWINS = KINDS | {
    "quota": lambda random, per: Quota(random.randint(3, 40), "hour"),
    "reservoir": lambda random, per: Reservoir(random.randint(3, 12), every=per),
    "credit": lambda random, per: Reservoir(random.randint(3, 40)),
}


def check(seed, kinds):
    """The model is a key with fixed limits, which is told of each admission that the live key makes."""
    random, live, model, now = Random(seed), KeyState(), KeyState(), 0.0
    periods, holds = random.sample(PERIODS, random.randint(2, len(PERIODS))), []
    for _ in range(150):
        now += random.choice([0, 0, 0.25, 0.25, 0.5, 1, 4, 30])
        rates = by_state_id(KINDS[kind](random, random.choice(periods)) for kind in kinds)
        cost = random.choice([1, 1, 1, 3])
        ours = SimpleNamespace(terms=Terms(Limits(None, rates, None, now), cost=cost))
        theirs = SimpleNamespace(terms=Terms(Limits(None, rates, None), cost=cost))
        ready, bound = live.ready_at(ours.terms, now), model.ready_at(theirs.terms, now)
        assert ready > now or bound <= now + 1e-9, f"Seed {seed} admits at {now}, before {bound}."
        if ready <= now:
            live.draw(ours, now, now)
            model.draw(theirs, now, now)
            holds.append((ours, theirs))
        if holds and random.random() < 0.2:
            (ours, theirs), cost = holds.pop(random.randrange(len(holds))), random.randint(0, 8)
            live.settle(ours, cost, now)
            model.settle(theirs, cost, now)


@pytest.mark.parametrize("kinds", [*KINDS, "window window", "bucket bucket", "window bucket quota"])
@with_seeds
def test_a_live_key_admits_no_sooner_than_fixed_limits_would(kinds, seeds):
    for seed in range(seeds):
        check(seed, kinds.split())


def check_twins(seed, kind, answered_at):
    """The model has one rate. The key has that rate too, somewhere among twins that come and go."""
    random, key, model, now = Random(seed), KeyState(), KeyState(), 0.0
    per = random.choice(PERIODS)
    draw = TWINS[kind]
    kept = draw(random, per)
    theirs = SimpleNamespace(terms=Terms(Limits(None, by_state_id([kept]), None)))
    for _ in range(150):
        now += random.choice([0, 0, 0.25, 0.25, 0.5, 1, 4, 30])
        rates = [kept, *(draw(random, per) for _ in range(random.choice([0, 1, 1, 2])))]
        random.shuffle(rates)
        ours = SimpleNamespace(terms=Terms(Limits(None, by_state_id(rates), None, answered_at)))
        ready, bound = key.ready_at(ours.terms, now), model.ready_at(theirs.terms, now)
        assert ready > now or bound <= now + 1e-9, f"Seed {seed} admits at {now}, before {bound}."
        if ready <= now:
            key.draw(ours, now, now)
            model.draw(theirs, now, now)


@pytest.mark.parametrize("answered_at", [None, 1], ids=["fixed", "live"])
@pytest.mark.parametrize("kind", TWINS)
@with_seeds
def test_adding_removing_and_reordering_twins_admits_no_sooner(kind, answered_at, seeds):
    for seed in range(seeds):
        check_twins(seed, kind, answered_at)
