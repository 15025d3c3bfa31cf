"""Many idle replicas, and little to do."""

import asyncio
import contextlib
import itertools
from types import SimpleNamespace

import pytest

from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend
from keyedlock.redis._commands.notifications import WakeupElection
from tests.support.proxy import Proxy
from tests.support.waiting import PATIENCE, eventually


def script_calls(server):
    return server.call("INFO", "commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"]


async def until_quiet(server):
    """Longer than the first of many replicas stands by."""
    calls = None
    while calls != (calls := script_calls(server)):
        await asyncio.sleep(0.5)


@pytest.fixture
async def replicas(own_redis):
    """`await replicas(count)` starts that many, which look for work only when they hear of some."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(count, url=own_redis.url, concurrency=10):
            after_first_looks = script_calls(own_redis) + count
            for _ in range(count):
                backend = await stack.enter_async_context(RedisBackend(url, lease=600, unavailable_after=1))
                queue = CommandQueue(name="q", backend=backend)

                @queue.handler("nap")
                async def nap(command):
                    await asyncio.sleep(command.params)

                serving = asyncio.ensure_future(queue.serve(concurrency=concurrency))
                stack.push_async_callback(asyncio.wait, [serving])
                stack.push_async_callback(queue.aclose)
            await eventually(lambda: script_calls(own_redis) >= after_first_looks)
            await until_quiet(own_redis)
            return queue

        yield start


@pytest.mark.parametrize("concurrency", [1, 10])
async def test_one_command_costs_a_few_calls_however_many_replicas_hear_of_it(
    own_redis, replicas, concurrency, monkeypatch
):
    # Forty replicas on one loop hear of one another far later than forty processes would, so their
    # moments to step in are dealt a second apart. Random ones can fall together.
    moments = itertools.cycle(0.3 + second for second in range(40))
    dealer = SimpleNamespace(uniform=lambda least, most: next(moments))
    monkeypatch.setattr("keyedlock.redis._commands.notifications._random", dealer)
    elections, start_election = [], WakeupElection.__init__
    monkeypatch.setattr(
        WakeupElection, "__init__", lambda self, *rest: elections.append(self) or start_election(self, *rest)
    )

    async def until_one_is_on_call():
        """A command that comes before then is everybody's to answer."""
        await eventually(lambda: not any(election.lacks_leader(["nap"]) for election in elections))
        await until_quiet(own_redis)

    queue = await replicas(40, concurrency=concurrency)
    await until_one_is_on_call()
    before = script_calls(own_redis)
    for _ in range(3):
        await queue.result(await queue.enqueue("nap", 0), PATIENCE)
        await until_one_is_on_call()
    # Eight are the command's own: adding, taking, locking, beginning, finishing, unlocking and reading it.
    assert (script_calls(own_redis) - before) / 3 < 20


async def test_another_replica_steps_in_for_the_one_on_call(own_redis, replicas):
    with Proxy(own_redis.port) as proxy:
        near = await replicas(1)
        await replicas(1, proxy.url)
        proxy.hold()
        await near.result(await near.enqueue("nap", 0), PATIENCE)
        proxy.heal()


async def test_a_backlog_reaches_every_replica(own_redis, replicas):
    queue = await replicas(10, concurrency=1)
    ids = [await queue.enqueue("nap", 60) for _ in range(10)]

    async def all_run():
        return {await queue.state(each) for each in ids} == {"running"}

    await eventually(all_run)
    await asyncio.gather(*map(queue.cancel, ids))
