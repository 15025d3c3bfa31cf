"""The memory engine and the Lua make the same decisions, at the same microsecond.

Each plays the same script through the `Keyspace` protocol, on a loop whose clock only the script moves. The
Lua runs on a real Redis, and reads that clock in place of TIME. The memory engine is given Redis's units and
epoch, so that both round alike and no tolerance is needed.

For a long run, set KEYEDLOCK_PARITY_SEEDS.
"""

import asyncio
import os
from pprint import pformat
from random import Random

import pytest

from keyedlock import MemoryBackend
from keyedlock._admission import learning
from keyedlock._admission.meters import epoch_calendar
from keyedlock._kernel import engine
from keyedlock.redis import RedisBackend
from keyedlock.redis._connection.scripts import Script
from keyedlock.redis._queues import codec
from tests.support.parity import EPOCH, SECOND, Player, ScriptedLoop, draw_plans, draw_script, shrink
from tests.support.redis_servers import RedisServer

SEEDS = int(os.environ.get("KEYEDLOCK_PARITY_SEEDS", 150))


@pytest.fixture(scope="module")
def server():
    """A client of a server whose scripts read the time from the key "clock"."""
    script = Script(codec.__package__, "batch")
    assert script.body.count('redis.call("TIME")') == 1
    script.body = script.body.replace('redis.call("TIME")', '{ 0, redis.call("GET", "clock") }')
    with RedisServer() as server, server.client() as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec, "BATCH_SCRIPT", script)
        patch.setattr(engine, "MAX_BACKDATE", engine.MAX_BACKDATE * SECOND)
        for name in (
            "SHORTEST_RECOVERY",
            "LONGEST_RECOVERY",
            "LEAST_MEASURED",
            "EASING",
            "LONGEST_PACE",
            "SHORTEST_CALL",
        ):
            patch.setattr(learning, name, getattr(learning, name) * SECOND)
        patch.setattr(engine.LoopTime, "calendar", staticmethod(calendar_in_microseconds))
        yield server.url, client


def calendar_in_microseconds(quota, now):
    return [bound * SECOND for bound in epoch_calendar(quota, now // SECOND)]


def in_memory(plans, script):
    async def play():
        return await Player(MemoryBackend(), plans).play(script)

    with asyncio.Runner(loop_factory=lambda: ScriptedLoop(1, 0, lambda now: None)) as runner:
        return runner.run(play())


def on_redis(server, plans, script):
    url, client = server

    async def play():
        async with RedisBackend(url, lease=86_400) as backend:
            shards = backend._links.get().shards
            return await Player(backend, plans, lambda: any(each._has_work() for each in shards)).play(script)

    client.flushall()
    loop = ScriptedLoop(SECOND, EPOCH, lambda now: client.set("clock", now))
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(play())


@pytest.mark.parametrize("first_seed", range(0, SEEDS, 25))
def test_memory_and_lua_decide_alike(server, first_seed):
    def differs(case):
        return on_redis(server, *case) != in_memory(*case)

    for seed in range(first_seed, first_seed + 25):
        random = Random(seed)
        if differs(case := (draw_plans(random), draw_script(random))):
            case = shrink(case, differs)
            report = f"Seed {seed} comes down to these plans and this script:\n{pformat(case, width=110)}"
            assert on_redis(server, *case) == in_memory(*case), report
            pytest.fail(f"{report}\nThe two differed once, and then did not.")
