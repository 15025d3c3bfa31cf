"""What many waiters, and the death of a process with very many, cost the Redis server."""

import asyncio
import time

import pytest
from redis.asyncio import Redis

from keyedlock import KeyedLock, Semaphore
from keyedlock.redis import RedisBackend
from tests.support import children
from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually

WAITERS = 1_000
TICKETS = 100_000
# A third of the default, so that the run is short. It leaves renewal a third of the room to keep up.
SHORT_LEASE = 5


async def traffic(url, client_name, seconds):
    """Return the connections with that name, and their commands a second, leaving out what scripts run."""
    async with Redis.from_url(url, decode_responses=True) as client, client.monitor() as monitor:
        senders = []

        async def listen():
            async for command in monitor.listen():
                senders.append(f"{command['client_address']}:{command['client_port']}")

        listening = asyncio.create_task(listen())
        await asyncio.sleep(seconds)
        listening.cancel()
        await asyncio.wait([listening])
        theirs = {each["addr"] for each in await client.client_list() if each["name"] == client_name}
    return len(theirs), sum(sender in theirs for sender in senders) / seconds


async def our_idle_waiters(url, keys):
    name = f"waiters-{len(keys)}"
    async with RedisBackend(url, prefix=name) as holding:
        holder = KeyedLock(name="idle", backend=holding)
        await asyncio.gather(*map(holder.acquire, keys))
        async with RedisBackend(f"{url}?client_name={name}", prefix=name) as waiting:
            lock = KeyedLock(name="idle", backend=waiting)
            waits = [asyncio.create_task(lock.acquire(keys[n % len(keys)])) for n in range(WAITERS)]
            await asyncio.sleep(1)
            figures = await traffic(url, name, 15)  # A whole lease, so that every kind of upkeep is in it.
            assert sum([(await lock.status(key)).waiting for key in keys]) == WAITERS
            for wait in waits:
                wait.cancel()
            await asyncio.wait(waits)
    return figures


async def poll_in_vain(url):
    """In a child: wait with redis-py's default `sleep` of 100 ms, and a pool with room for everyone."""
    client = Redis.from_url(url, client_name="pollers", max_connections=WAITERS)
    await client.lock("idle").acquire()
    waits = [asyncio.create_task(client.lock("idle").acquire()) for _ in range(WAITERS)]
    await asyncio.sleep(1.5)
    children.send("polling")
    await asyncio.gather(*waits)


async def their_idle_waiters(url):
    with children.Child(poll_in_vain, url) as child:
        await child.receive()
        return await traffic(url, "pollers", 2)


def test_idle_waiters(compare, own_redis):
    url = own_redis.url

    async def ours():
        return await asyncio.gather(our_idle_waiters(url, ["one"]), our_idle_waiters(url, range(WAITERS)))

    figures = compare.run(
        rounds=1, ours=lambda: asyncio.run(ours()), theirs=lambda: asyncio.run(their_idle_waiters(url))
    )
    peer_connections, peer_commands = figures["theirs"][0]
    for where, (connections, commands) in zip(["one key", "1,000 keys"], figures["ours"][0], strict=True):
        work = f"Redis, 1,000 idle waiters on {where}"
        detail = f"redis-py's Lock: {peer_connections:,}"
        compare.figure(work, [connections], unit="connections", at_most=3, detail=detail)
        detail = f"redis-py's Lock with sleep=0.1: {peer_commands:,.0f}"
        compare.figure(work, [commands], unit="commands/s", at_most=5, detail=detail)


async def hoard(url, keys, slots):
    """In a child: fill the slots of `keys` keys, queue the other tickets, and keep them for over a lease."""
    events = {"acquired": 0, "queued": 0, "lost": 0}

    def count(event):
        events[event.kind] = events.get(event.kind, 0) + 1

    backend = RedisBackend(url, lease=SHORT_LEASE)
    semaphore = Semaphore(slots, name="hoard", backend=backend, on_event=count)
    requests = []
    for first in range(0, TICKETS, 2_000):
        requests.extend(asyncio.create_task(semaphore.acquire(n % keys)) for n in range(first, first + 2_000))
        await eventually(lambda: events["acquired"] + events["queued"] >= len(requests))
    await asyncio.sleep(1.2 * SHORT_LEASE)
    holds = [request.result() for request in requests if request.done()]
    children.send(keys * slots - sum(not hold.lost for hold in holds))
    await asyncio.Event().wait()


async def outlive(server, keys, slots):
    """Return the holds lost while the child lived, and the seconds from its death to our turn on a key."""
    async with RedisBackend(server.url, lease=SHORT_LEASE) as backend, Redis.from_url(server.url) as client:
        semaphore = Semaphore(slots, name="hoard", backend=backend)
        with children.Child(hoard, server.url, keys, slots) as child:
            lost = await child.receive(timeout=90)
            turn = asyncio.create_task(semaphore.acquire(0, weight=slots))
            child.kill()
        died_at = time.monotonic()
        await (await turn).release()
        delay = time.monotonic() - died_at

        async def visit(key):
            async with semaphore(key):
                pass

        # Ordinary traffic on every shard does the clearing up, so its scripts are timed too.
        while sum([await client.hlen(key) async for key in client.scan_iter("*:state")]) > 1_000:
            await asyncio.gather(*(visit(f"other-{number}") for number in range(64)))
    return lost, delay


@pytest.mark.parametrize(
    ("shape", "keys", "slots"),
    [
        ("a hold and a waiter on each of 50,000 keys", TICKETS // 2, 1),
        ("50,000 holds and 50,000 waiters on one key", 1, TICKETS // 2),
        ("one hold and 99,999 waiters on one key", 1, 1),
    ],
    ids=["spread", "piled_holds", "piled_waiters"],
)
def test_death_of_a_crowded_process(compare, shape, keys, slots):
    """SLOWLOG goes by the wall clock, so on a busy machine it also counts time when Redis was not running."""
    with RedisServer(slowlog_log_slower_than=1_000, slowlog_max_len=100_000) as server:
        figures = compare.run(rounds=1, ours=lambda: asyncio.run(outlive(server, keys, slots)))
        with server.client() as client:
            entries = client.slowlog_get(100_000)
    lost, delay = figures["ours"][0]
    calls = sorted(entry["duration"] / 1000 for entry in entries if entry["command"].startswith(b"EVAL"))
    work = f"Redis, a process with {shape}"
    compare.figure(f"{work}: lost while it lived", [lost], unit="holds", at_most=0)
    detail = f"{len(calls):,} calls took over 1 ms, and {sum(call > 50 for call in calls)} over 50 ms"
    compare.figure(f"{work}: longest script call", calls[-1:] or [1], unit="ms", at_most=50, detail=detail)
    compare.figure(f"{work}: wait after its death", [delay / SHORT_LEASE], unit="leases")
