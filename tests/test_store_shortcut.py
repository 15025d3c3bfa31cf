"""Random batches get the same replies and leave the same rows, with the stores' fast path and without it."""

import itertools
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from keyedlock import Bucket, Reservoir
from keyedlock._admission.stored import dump_terms
from keyedlock._api.rates import by_state_id
from keyedlock._api.terms import Limits, Terms
from keyedlock._remote.server import operations, transaction
from keyedlock._remote.server.codec import BatchRequest, BatchStep, StepTerms
from keyedlock._remote.server.shortcut import Shortcut
from keyedlock._remote.server.store import TABLES, id_of
from tests.support.parity import EPOCH, SECOND
from tests.test_store import FileConnection

LEASE = 5 * SECOND


class Scripted(FileConnection):
    """The docs' store, in memory and on a clock that the test moves."""

    def __init__(self):
        super().__init__(":memory:", SimpleNamespace(lock_timeout=1))
        self.now, self.messages = EPOCH, []
        self.open()

    def transact(self, transaction):
        if changes := transaction.decide(self.now, self.read(transaction.reads)):
            self.write(changes, self.now)
            self.messages += changes.messages

    def rows(self):
        return [sorted(self.db.execute(f"SELECT * FROM {table.name}")) for table in TABLES]


def draw_terms(random):
    rates = random.choices([[], [Bucket(2, per=1)], [Reservoir(3)]], [40, 3, 1])[0]
    slots, max_hold = random.choice([1, 1, 1, 3, None]), random.choice([None, None, 1.5])
    limits = Limits(slots, by_state_id(rates), max_hold, random.choices([None, 0.0], [9, 1])[0])
    terms = Terms(
        limits,
        weight=random.choice([1, 1, 1, 2]),
        priority=random.choice([0, 0.5]),
        wait=random.random() < 0.8,
        label=random.choice([None, 'é"\ud800']),
    )
    return StepTerms(dump_terms(terms), limits.answered_at)


class Process:
    """It leaves what it has entered, whatever became of that."""

    def __init__(self, random, sessions):
        self.random, self.session = random, f"session{next(sessions)}"
        self.batches, self.numbers, self.tickets = itertools.count(1), itertools.count(1), []

    def draw_batch(self, now):
        steps = [self._draw_step() for _ in range(self.random.choice([1, 1, 2, 5]))]
        sender, commit_delay = (0, self.session, "owner", "channel"), self.random.choice([0, 20_000])
        waiting = sum(step.name == "enter" for step in steps)
        return BatchRequest(*sender, next(self.batches), now, LEASE, waiting, steps, commit_delay)

    def _draw_step(self):
        random, number = self.random, str(next(self.numbers))
        name = random.choices(["enter", "leave", "pause", "reset", "status"], [10, 12, 1, 1, 1])[0]
        key = random.choice("abcdefgh")
        if name == "leave" and self.tickets:
            key, number = self.tickets.pop(random.randrange(len(self.tickets)))
        elif name == "enter":
            self.tickets.append((key, number))
        argument = {"enter": draw_terms(random), "leave": random.random() < 0.8, "pause": SECOND}.get(name)
        return BatchStep(name, number, key, id_of(key), (argument,))


def history(seed):
    random, sessions, store = Random(seed), itertools.count(), Scripted()
    processes = [Process(random, sessions) for _ in range(2)]
    for _ in range(100):
        store.now += random.choices([0, 1000, SECOND, LEASE], [3, 10, 3, 0.3])[0]
        which = random.randrange(len(processes))
        [(*reply, _)] = transaction.apply_batches(store, [processes[which].draw_batch(store.now)])
        if reply[0] == "gone":
            processes[which] = Process(random, sessions)
        yield reply, store.rows(), store.messages.copy()
        if seed % 2:  # As version 0.2 does when it writes a key. Then only the count shows other holders.
            store.db.execute("UPDATE keys SET state = json_remove(state, '$.tally') WHERE json_valid(state)")
    store.close()


@pytest.mark.parametrize("budget", [2, operations._STEPS])
def test_the_shortcut_changes_nothing(monkeypatch, budget):
    serve, served = Shortcut.serve, Counter()

    def counted(self, step):
        is_served = serve(self, step)
        served[step.name] += is_served
        return is_served

    monkeypatch.setattr(operations, "_STEPS", budget)
    monkeypatch.setattr(transaction, "real_monotonic", lambda: 0.0)
    for seed in range(40):
        monkeypatch.setattr(Shortcut, "serve", counted)
        quick = list(history(seed))
        monkeypatch.setattr(Shortcut, "serve", lambda self, step: False)
        for number, pair in enumerate(zip(quick, history(seed), strict=True)):
            assert pair[0] == pair[1], f"seed {seed}, batch {number}"
    assert min(served["enter"], served["leave"]) > 100
