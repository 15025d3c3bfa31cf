"""A pool whose lock or limiter is on a server."""

import asyncio

from redis.asyncio import Redis

from keyedlock import HoldLost, KeyedLock, KeyedPool, Retry, Semaphore, Skipped
from keyedlock._remote.client.keyspace import RemoteKeyspace
from keyedlock.redis import RedisBackend
from tests.pool.helpers import echo
from tests.support import children
from tests.support.backends import on_servers
from tests.support.waiting import eventually

KEYS = ["a", "b", ""]


async def replica(url, prefix):
    async def increment(key):
        await client.set(f"{prefix}/{key}", int(await client.get(f"{prefix}/{key}") or 0) + 1)

    async with Redis.from_url(url) as client, RedisBackend(url, prefix=prefix) as backend:
        children.send("ready")
        await children.receive()
        async with KeyedPool(concurrency=2, lock=KeyedLock(name="counts", backend=backend)) as pool:
            await pool.process(KEYS * 100, increment, key=str)


async def test_two_processes_lose_no_update(spawn, redis_server, prefix):
    await children.run_together(*(spawn(replica, redis_server.url, prefix) for _ in range(2)))
    assert [redis_server.call("GET", f"{prefix}/{key}") for key in KEYS] == ["200"] * 3


async def test_a_lost_hold_fails_its_item_with_no_retry(own_redis):
    calls = []

    async def loses_its_hold(item):
        calls.append(item)
        own_redis.call("FLUSHALL")
        await asyncio.Event().wait()

    async with RedisBackend(own_redis.url, lease=2) as backend:
        pool = KeyedPool(lock=KeyedLock(name="jobs", backend=backend), retry=Retry(3, delay=0))
        outcomes = await pool.process([1, 2], loses_its_hold, key=lambda _: "k", on_failure="skip")
        assert [type(each.error) for each in outcomes] == [HoldLost, Skipped]
        assert calls == [1]
        assert await pool.submit("k", echo, "next") == "next"


async def test_a_hold_that_the_server_forgets_between_attempts_is_taken_again(own_redis):
    tokens, events = [], []

    async def job():
        tokens.append(lock.current_hold().fencing_token)
        if not any(event.kind == "lost" for event in events):
            raise ConnectionError

    async with RedisBackend(own_redis.url, lease=2) as backend:
        lock = KeyedLock(name="jobs", backend=backend, on_event=events.append)
        future = KeyedPool(lock=lock, retry=Retry(100, delay=1)).submit("k", job)
        await eventually(lambda: tokens)
        own_redis.call("FLUSHALL")
        await future
    assert tokens[-1] > tokens[0]


async def test_an_outage_holds_up_only_the_items_that_need_the_lock(own_redis, caplog):
    calls = []

    async def handle(key):
        calls.append(key)

    async with RedisBackend(own_redis.url, unavailable_after=0.5) as backend:
        pool = KeyedPool(lock=KeyedLock(name="jobs", backend=backend), retry=Retry(3, delay=1000))
        own_redis.kill()
        batch = asyncio.create_task(pool.process(["k", "k", None], handle, key=lambda key: key))
        await eventually(lambda: "queued work waits" in caplog.text)
        assert calls == [None]
        own_redis.restart()
        await batch
        assert calls == [None, "k", "k"]


@on_servers
async def test_many_jobs_ask_a_distant_limiter_at_once_and_keep_to_its_slots(store, proxy, monkeypatch):
    asking = running = most_asking = most_running = 0

    def enter(keyspace, ticket, enter=RemoteKeyspace.enter):
        nonlocal asking, most_asking
        asking += 1
        most_asking = max(most_asking, asking)
        enter(keyspace, ticket)

    async def work(_):
        nonlocal asking, running, most_running
        asking -= 1
        running += 1
        most_running = max(most_running, running)
        await asyncio.sleep(0.01)
        running -= 1

    monkeypatch.setattr(RemoteKeyspace, "enter", enter)
    proxy.delay(0.01)
    async with store.backend(proxy.url) as backend:
        await KeyedPool(limiter=Semaphore(10, name="calls", backend=backend)).process(
            range(300), work, key=int
        )
    assert most_asking >= 8
    assert most_running <= 10
