"""Memory and PostgreSQL make the same decisions, at the same microsecond.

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
from keyedlock._admission import paged_window
from keyedlock._admission.meters import epoch_calendar
from keyedlock._kernel import engine
from keyedlock._remote.server import rows, transaction
from keyedlock._remote.server.rows import moment
from keyedlock.postgres import PostgresBackend
from keyedlock.postgres._schema import schema_sql
from tests.support.parity import EPOCH, SECOND, Player, ScriptedLoop, draw_plans, draw_script, shrink

SEEDS = int(os.environ.get("KEYEDLOCK_PARITY_SEEDS", 40))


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


@pytest.fixture
def on_postgres(postgres, schema, monkeypatch):
    monkeypatch.setattr(engine, "calendar_of", lambda deadlines: epoch_calendar)
    monkeypatch.setattr(paged_window, "PAGE_LENGTH", 1)
    monkeypatch.setattr(rows, "_SMALLEST_PAGE", 1)
    monkeypatch.setattr(transaction, "_SPARE_WAITERS", 0)
    postgres.sql(schema_sql(schema))
    postgres.sql(
        f"CREATE TABLE {schema}.clock AS SELECT 0::bigint AS now; CREATE OR REPLACE FUNCTION "
        f"{schema}.keyedlock_now() RETURNS bigint LANGUAGE sql AS 'SELECT now FROM {schema}.clock'"
    )

    async def play(plans, script):
        async with PostgresBackend(postgres.url, schema=schema, lease=86_400) as backend:
            shards = backend._links.get().shards
            player = RoundingPlayer(backend, plans, lambda: any(each._has_work() for each in shards))
            return await player.play(script)

    def run(*case):
        with postgres.connect() as client:
            for table in "sessions", "tickets", "keys":
                client.execute(f"DELETE FROM {schema}.keyedlock_{table}")
            loop = ScriptedLoop(
                SECOND, EPOCH, lambda now: client.execute(f"UPDATE {schema}.clock SET now = {now}")
            )
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                return runner.run(play(*case))

    return run


def in_memory(plans, script):
    async def play():
        return await RoundingPlayer(MemoryBackend(), plans).play(script)

    with asyncio.Runner(loop_factory=LoopInEpochSeconds) as runner:
        return runner.run(play())


@pytest.mark.parametrize("first_seed", range(0, SEEDS, 10))
def test_memory_and_postgres_decide_alike(on_postgres, first_seed):
    def differs(case):
        return on_postgres(*case) != in_memory(*case)

    for seed in range(first_seed, first_seed + 10):
        random = Random(seed)
        if differs(case := (draw_plans(random), draw_script(random))):
            case = shrink(case, differs)
            report = f"Seed {seed} comes down to these plans and this script:\n{pformat(case, width=110)}"
            assert on_postgres(*case) == in_memory(*case), report
            pytest.fail(f"{report}\nThe two differed once, and then did not.")
