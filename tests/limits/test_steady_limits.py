"""Limits that stay the same stop reading other meters, and that changes no decision."""

from random import Random
from types import SimpleNamespace

import pytest

from keyedlock import Bucket, Quota, Reservoir, Window
from keyedlock._admission import key_state
from keyedlock._admission.key_state import KeyState
from keyedlock._api.rates import by_state_id
from keyedlock._api.terms import Limits, Terms
from tests.support.sizes import quick_and_slow

with_seeds = quick_and_slow("seeds", 30, 150, "KEYEDLOCK_PARITY_SEEDS")

KINDS = {
    "window": lambda random, per: Window(random.randint(3, 12), per=per),
    "bucket": lambda random, per: Bucket(random.randint(1, 4), per=per, burst=random.randint(3, 12)),
    "quota": lambda random, per: Quota(random.randint(3, 40), "hour" if per == 2 else "day"),
    "reservoir": lambda random, per: Reservoir(random.randint(3, 12), every=per),
    "first fill": lambda random, per: Reservoir(random.randint(4, 6), refill=random.randint(3, 4), every=per),
    "credit": lambda random, per: Reservoir(random.randint(20, 90)),
}


class NeverSteady(KeyState):
    def _is_steady(self, limits, now):
        return False


def history(key, seed, kind):
    random, now, holds = Random(seed), 0.0, []
    plans = [
        by_state_id(KINDS[kind](random, random.choice([2, 2, 2, 7])) for _ in range(random.randint(1, 3)))
        for _ in range(3)
    ]
    limits = Limits(None, plans[0], None)
    for _ in range(100):
        now += random.choices([0, 0.25, 1, 4, 2000], [10, 10, 5, 3, 1])[0]
        if random.random() < 0.1:
            limits = Limits(None, random.choice(plans), None, random.choice([None, now]))
        ticket = SimpleNamespace(terms=Terms(limits, cost=random.choice([0, 1, 1, 3])))
        ready = key.ready_at(ticket.terms, now)
        if ready <= now:
            key.draw(ticket, now, now)
            holds.append(ticket)
        if holds and random.random() < 0.1:
            key.settle(holds.pop(random.randrange(len(holds))), random.randint(0, 8), now)
        yield max(ready, now), key.allowances(limits, now) if random.random() < 0.2 else None


@pytest.mark.parametrize("kind", KINDS)
@with_seeds
def test_a_key_decides_as_if_it_always_read_its_other_meters(kind, seeds):
    for seed in range(seeds):
        assert list(history(KeyState(), seed, kind)) == list(history(NeverSteady(), seed, kind)), seed


@pytest.mark.parametrize("answered_at", [None, 1], ids=["fixed", "live"])
@pytest.mark.parametrize(
    "rate",
    [
        lambda n: Window(n, per=60),
        lambda n: Bucket(n, per=60, burst=n),
        lambda n: Quota(n, "hour"),
        lambda n: Reservoir(n, every=60),
    ],
    ids=["window", "bucket", "quota", "reservoir"],
)
def test_a_new_twin_stops_reading_the_other_within_a_period(rate, answered_at, monkeypatch):
    key = KeyState()

    def admit(now, *amounts):
        ticket = SimpleNamespace(
            terms=Terms(Limits(None, by_state_id(map(rate, amounts)), None, answered_at))
        )
        assert key.ready_at(ticket.terms, now) <= now
        key.draw(ticket, now, now)

    admit(3590, 1000)
    for now in range(3591, 3651):
        admit(now, 1000, 2000)
    monkeypatch.delattr(key_state, "judge_of")
    for now in range(3651, 3800):
        admit(now, 1000, 2000)
