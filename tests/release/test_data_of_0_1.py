"""What a real version 0.1 stored before it stopped still opens whole."""

import asyncio

import pytest

from keyedlock import KeyedLock
from keyedlock._remote.client.batches import shard_of
from keyedlock.commands import CommandQueue
from keyedlock.redis import RedisBackend
from keyedlock.redis._connection.scripts import redis_key
from tests.commands.support import command_keys, echoing, found
from tests.release import programs
from tests.release.conftest import only_on_redis
from tests.release.programs import Commands
from tests.release.test_together import SHORT_LEASE
from tests.support.calls import echo
from tests.support.remote import soon
from tests.support.waiting import PATIENCE

pytestmark = only_on_redis


@pytest.fixture
async def backend(url, prefix):
    async with RedisBackend(url, prefix=prefix) as backend:
        yield backend


async def test_rates_pauses_and_claims_go_on(versions, backend):
    old = versions["0.1"]
    await asyncio.gather(
        old.run(programs.spend_settle_and_pause), old.run(programs.claim, ["k", "a"], [7, 2])
    )
    listing = await versions["ours"].inspect("ls")
    assert (len(listing["keys"]), len(listing["claims"]), listing["damaged"]) == (
        2 * len(programs.RATES),
        2,
        [],
    )
    assert await programs.spend_what_is_left(backend) == dict.fromkeys(programs.RATES, 4)
    assert await programs.claim(backend, ["k", "b"], [7, "b"], ["7", "b"]) == ["a", 2, "b"]
    assert len(await programs.reap_all(backend)) == 3


async def test_its_dead_holder_and_waiter_are_swept_and_tokens_rise(versions, backend):
    holder, waiter = (
        versions["0.1"].start(each, lease=3) for each in (programs.hold, programs.queue_when_told)
    )
    token = await holder.receive()
    waiter.send(0)
    await waiter.receive()
    waiter.kill()
    holder.kill()
    lock = KeyedLock(name="n", backend=backend)
    async with lock("k", timeout=PATIENCE) as hold:
        assert hold.fencing_token > token
        status = await lock.status("k")
    assert (len(status.holders), status.waiting) == (1, 0)


@pytest.mark.parametrize("index_was_written", [False, True])
async def test_a_key_that_its_aborted_sweep_wedged_heals(
    versions, backend, redis_server, prefix, index_was_written
):
    shard, lock = shard_of("('n','k')"), KeyedLock(name="n", backend=backend)
    holder = versions["0.1"].start(programs.hold, lease=SHORT_LEASE)
    await holder.receive()
    leases, order = (redis_key(prefix, shard, part) for part in ("leases", "order"))
    [dead] = redis_server.call("ZRANGE", leases, 0, -1)
    # A neighbour keeps the shard from expiring as a whole.
    neighbour = await lock.acquire(next(key for key in range(1000) if shard_of(f"('n',{key})") == shard))
    holder.kill()
    assert redis_server.call("ZREM", leases, dead)
    if index_was_written:
        members = redis_server.call("ZRANGE", order, 0, -1)
        redis_server.call("ZREM", order, *(member for member in members if dead in member))
    await asyncio.sleep(SHORT_LEASE)
    assert await soon(lock.run("k", echo, "ran", timeout=0)) == "ran"
    await neighbour.release()


async def test_its_commands_are_found_read_and_finished(versions, backend):
    old = versions["0.1"]
    replica = old.start(programs.serve, lease=SHORT_LEASE)
    await old.run(programs.enqueue, ["good", "echo", "é"], ["bad", "divide", 0])
    await programs.outcomes(backend, "good", "bad")
    await old.run(programs.enqueue, ["slow", "hang-once", None], ["far", "external", None])
    await programs.until_heard(replica, "hanging", "checking")
    replica.kill()
    await old.run(programs.enqueue, ["new", "echo", 1], ["dropped", "echo", 2])

    queue = CommandQueue(name="work", backend=backend)
    states = {each.id: each.state for each in await found(queue)}
    assert states == {"slow": "running", "far": "running", "new": "queued", "dropped": "queued"}
    assert await queue.cancel("dropped")
    versions["ours"].start(programs.serve, lease=SHORT_LEASE)
    assert await programs.outcomes(backend, "good", "bad", "slow", "far", "new", "dropped") == [
        *("é", "ZeroDivisionError", 2, "finished by the other version", 1, "cancelled")
    ]
    # In no fixed order, as 0.1 dated a command only to the millisecond.
    assert sorted(each.id for each in await found(queue)) == sorted(states)


async def test_a_key_whose_head_it_cancelled_goes_on_and_all_will_expire(
    versions, backend, redis_server, prefix, start
):
    old, released = (versions[name].puppet(Commands) for name in ("0.1", "release"))
    queue = echoing(CommandQueue(name="work", backend=backend))
    # These put the head past the first page of places.
    ahead = await asyncio.gather(*(queue.enqueue("unknown") for _ in range(450)))
    await released.enqueue("unknown", id="head", key="k")
    await released.enqueue("echo", 1, id="last", key="k")
    assert await old.cancel("head")
    # A command with no place makes the numbers of places and of unfinished commands agree again.
    unplaced = await old.enqueue("unknown")
    old.child.kill()
    released.child.kill()

    start(queue.serve())
    assert await queue.result("last", PATIENCE) == 1
    await asyncio.gather(*map(queue.cancel, [*ahead, unplaced]))
    await queue.aclose()
    assert [key for key in command_keys(redis_server, prefix) if redis_server.call("TTL", key) == -1] == []
