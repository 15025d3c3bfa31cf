"""Threads beside async code, on each kind of backend."""

import asyncio
import gc
import threading
import time

import pytest
from redis.asyncio import Redis

import keyedlock
from keyedlock import BackendUnavailable, Closed, Duplicate, MemoryBackend, blocking
from keyedlock.redis import RedisBackend
from keyedlock.testing import override_backend
from tests.support.backends import on_servers
from tests.support.threads import until_waiting
from tests.support.waiting import PATIENCE, eventually_sync


@on_servers
async def test_one_backend_from_a_url_serves_async_code_and_threads(store):
    async with store.backend() as backend:
        where = {"name": "users", "backend": backend}
        lock, sync_lock = keyedlock.KeyedLock(**where), blocking.KeyedLock(**where)
        async with lock("k") as hold:
            waiter = asyncio.create_task(asyncio.to_thread(sync_lock.acquire, "k"))
            await asyncio.to_thread(until_waiting, sync_lock, "k")
        assert (await waiter).fencing_token > hold.fencing_token
        assert await lock.try_acquire("k") is None
        await asyncio.to_thread(blocking.UniqueJobs(**where).claim, "k", "a")
        with pytest.raises(Duplicate):
            await keyedlock.UniqueJobs(**where).claim("k", "b")
    assert len((await asyncio.to_thread(sync_lock.status, "k")).holders) == 1
    waiter.result().release()


async def test_a_memory_backend_serves_one_side_and_says_so():
    where = {"name": "users", "backend": MemoryBackend()}
    async with keyedlock.KeyedLock(**where)("k"):
        with pytest.raises(RuntimeError, match="Make one for each"):
            await asyncio.to_thread(blocking.KeyedLock(**where).acquire, "other")


async def test_the_remedy_for_a_second_loop_in_memory_works():
    lock, sync_lock = keyedlock.KeyedLock(), blocking.KeyedLock()
    async with lock("k"):
        with pytest.raises(RuntimeError, match=r"Redis.*keyedlock\.blocking.*asyncio\.to_thread"):
            await asyncio.to_thread(asyncio.run, lock.acquire("k"))
    await asyncio.to_thread(sync_lock.acquire, "k")
    assert await asyncio.to_thread(asyncio.run, asyncio.to_thread(sync_lock.try_acquire, "k")) is None


def test_closing_a_memory_backend_frees_its_keys(threads):
    backend = MemoryBackend()
    lock = blocking.KeyedLock(name="users", backend=backend)
    hold, waiter = lock.acquire("k"), threads.submit(lock.acquire, "k")
    until_waiting(lock, "k")
    blocking.close(backend)
    assert hold.lost
    assert isinstance(waiter.exception(), Closed)
    lock.run("k", int, timeout=0)


async def test_close_refuses_what_is_not_a_backend_and_a_running_loop():
    for mistake in None, "redis://":
        with pytest.raises(TypeError, match="backend"):
            blocking.close(mistake)
    with pytest.raises(RuntimeError, match=r"asyncio\.to_thread"):
        blocking.close(MemoryBackend())


async def test_a_backend_on_the_users_client_serves_both_sides(redis_url, prefix):
    async with Redis.from_url(redis_url) as client, RedisBackend(client, prefix=prefix) as backend:
        lock = keyedlock.KeyedLock(name="users", backend=backend)
        async with lock("k"):
            assert not await asyncio.to_thread(
                blocking.KeyedLock(name="users", backend=backend).try_acquire, "k"
            )


async def test_on_a_running_loop_it_says_what_to_use():
    with pytest.raises(RuntimeError, match=r"keyedlock\.Semaphore, or .* asyncio\.to_thread"):
        blocking.Semaphore(2, name="pool").acquire()
    with pytest.raises(RuntimeError, match=r"keyedlock\.UniqueJobs"), blocking.UniqueJobs().running("k", "a"):
        pytest.fail("It ran.")


@on_servers
def test_a_hold_renews_while_its_thread_blocks(store):
    lock, rival = (blocking.KeyedLock(name="users", backend=store.backend(lease=1.5)) for _ in "ab")
    with lock("k") as hold:
        time.sleep(2)
        assert rival.try_acquire("k") is None
        assert not hold.lost


@on_servers
def test_an_outage_sets_lost_and_the_block_keeps_its_result(blocking_backend, proxy):
    backend = blocking_backend(proxy.url, lease=1, unavailable_after=0.05)
    lock = blocking.KeyedLock(name="users", backend=backend)
    with lock("k") as hold:
        proxy.refuse()
        proxy.cut()
        eventually_sync(lambda: hold.lost)
    with pytest.raises(BackendUnavailable):
        lock.acquire("k")


@on_servers
def test_a_dropped_backend_disconnects(store, proxy):
    blocking.KeyedLock(name="users", backend=store.backend(proxy.url)).run("k", str)
    eventually_sync(lambda: gc.collect() is not None and not proxy.connections())


def test_an_override_applies_to_threads_and_turns_their_waiters_away(proxy, threads):
    backend = RedisBackend(proxy.url)
    lock = blocking.KeyedLock(name="users", backend=backend)
    unique = blocking.UniqueJobs(name="users", backend=backend)
    for job_id in "ab":
        with override_backend(backend, MemoryBackend()):
            unique.claim("k", job_id)
            hold = lock.acquire("k")
            waiter = threads.submit(lock.acquire, "k")
            until_waiting(lock, "k")
        assert isinstance(waiter.exception(), Closed)
        eventually_sync(lambda hold=hold: hold.lost)
    assert not proxy.connections()


@on_servers
def test_an_unconfirmed_release_waits_for_nothing_and_stays_in_order(store):
    may_go_on, waited = threading.Event(), []

    def hold_up_the_loop(event):
        if event.kind == "released":
            waited.append(may_go_on.wait(PATIENCE))

    backend = store.backend(confirm_release=False)
    lock = blocking.KeyedLock(name="users", backend=backend, on_event=hold_up_the_loop)
    lock.run("k", int)
    may_go_on.set()
    for _ in range(20):
        lock.run("k", int, timeout=0)
        lock.acquire("k", timeout=0).release()
        assert not lock.is_active("k")
    assert not lock.status("k").holders
    assert all(waited)
