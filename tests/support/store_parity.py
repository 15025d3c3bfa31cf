"""Checking that memory and a `Store` make the same decisions, at the same microsecond.

The rules are the same code, so this checks that all of a key's state survives being stored between them.
Pages are made tiny, so that the scripts reach past what is read at first. Both count seconds since 1970.
"""

import asyncio
import math
import os
from pprint import pformat
from random import Random

import pytest

from keyedlock import MemoryBackend
from keyedlock._admission import window
from keyedlock._admission.meters import epoch_calendar
from keyedlock._kernel import engine
from keyedlock._remote.server import rows, transaction
from keyedlock._remote.server.rows import moment
from tests.support.parity import EPOCH, SECOND, Player, ScriptedLoop, draw_plans, draw_script, shrink

SEEDS = int(os.environ.get("KEYEDLOCK_PARITY_SEEDS", 40))
LEASE = 86_400

for_all_seeds = pytest.mark.parametrize("first_seed", range(0, SEEDS, 10))


class LoopInEpochSeconds(ScriptedLoop):
    def __init__(self):
        super().__init__(SECOND, 0, lambda now: None)

    def next_timer(self):
        when = min((timer.when() for timer in self._scheduled if not timer.cancelled()), default=None)
        return math.inf if when is None else moment(when)


class RoundingPlayer(Player):
    def _micro(self, span):
        # Seconds since 1970 are exact only to half a microsecond, and the server gives ages in whole ones.
        return None if span is None else round(round(span * SECOND) + 0.1, -1)


def in_memory(plans, script):
    async def play():
        return await RoundingPlayer(MemoryBackend(), plans).play(script)

    with asyncio.Runner(loop_factory=LoopInEpochSeconds) as runner:
        return runner.run(play())


def play_on(backend, set_clock, plans, script):
    """Play a script on an empty store, whose clock `set_clock` sets, and close its backend."""

    async def play():
        async with backend:
            shards = backend._links.get().shards
            player = RoundingPlayer(backend, plans, lambda: any(each._has_work() for each in shards))
            return await player.play(script)

    with asyncio.Runner(loop_factory=lambda: ScriptedLoop(SECOND, EPOCH, set_clock)) as runner:
        return runner.run(play())


def check_parity(on_store, first_seed, monkeypatch):
    """`on_store(plans, script)` calls `play_on`."""
    monkeypatch.setattr(engine.LoopTime, "calendar", staticmethod(epoch_calendar))
    monkeypatch.setattr(window, "PAGE_LENGTH", 1)
    monkeypatch.setattr(rows, "_SMALLEST_PAGE", 1)
    monkeypatch.setattr(transaction, "_SPARE_WAITERS", 0)

    def differs(case):
        return on_store(*case) != in_memory(*case)

    for seed in range(first_seed, first_seed + 10):
        random = Random(seed)
        if differs(case := (draw_plans(random), draw_script(random))):
            case = shrink(case, differs)
            report = f"Seed {seed} comes down to these plans and this script:\n{pformat(case, width=110)}"
            assert on_store(*case) == in_memory(*case), report
            pytest.fail(f"{report}\nThe two differed once, and then did not.")
