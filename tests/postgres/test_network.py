"""Traffic that is cut, swallowed or delivered late, and a server that restarts."""

import asyncio
import concurrent.futures
import socket
import threading

import pytest

from keyedlock import BackendUnavailable, Duplicate, HoldLost, Limiter, Reservoir, Semaphore, UniqueJobs
from keyedlock._remote.server import transport
from keyedlock.postgres._connection import Leftovers
from tests.postgres.helpers import until_listening
from tests.support.calls import echo
from tests.support.proxy import REPLIES, REQUESTS
from tests.support.remote import (
    LEASE,
    NO_RENEWAL,
    SLACK,
    hand_over,
    soon,
    until_free,
    until_waiting,
)
from tests.support.waiting import eventually


async def test_cut_connections_lose_no_hold_and_no_waiter(new_lock, proxy):
    holder, rival = (new_lock(proxy.url, lease=2 * LEASE) for _ in range(2))
    async with holder("k") as hold:
        heir = rival.submit("k", echo)
        for _ in range(6):
            await asyncio.sleep(LEASE / 2)
            proxy.cut()
        assert not hold.lost
        assert not heir.done()
    await soon(heir)


async def test_a_batch_whose_answer_is_lost_counts_once(connect, proxy):
    limiter = Limiter(Reservoir(5), name="n", backend=connect(proxy.url))
    await limiter.status("k")
    lost = proxy.drop_next_reply(b"COMMIT\0")
    await limiter.run("k", echo, cost=2)
    assert b"COMMIT" in lost.result()
    assert (await limiter.usage("k")).rates[0].remaining == 3


async def test_live_limits_that_were_held_up_do_not_replace_newer_ones(connect, proxy):
    before = Semaphore(lambda key: 4, name="n", backend=connect(proxy.url, lease=NO_RENEWAL))
    after = Semaphore(lambda key: 1, name="n", backend=connect(lease=NO_RENEWAL))
    await before.status("k")
    async with after("k"):
        proxy.hold(REQUESTS)
        attempt = asyncio.ensure_future(before.try_acquire("k"))
        await eventually(proxy.held)
        await asyncio.sleep(0.5)  # Two processes' answers are only told apart to within a round trip.
        await after.refresh("k")
        proxy.heal(cut_damaged=False)
        assert await soon(attempt) is None


async def test_a_write_that_arrives_after_its_claim_was_released_does_nothing(
    connect, proxy, postgres, monkeypatch
):
    # The server is to keep the first attempt's transaction open, and the later ones are to go ahead of it.
    monkeypatch.setattr(transport, "lock_timeout", lambda timing: 0.05)
    monkeypatch.setattr(Leftovers, "clear", lambda self, run: None)  # As behind a pooler.
    unique = UniqueJobs(name="n", backend=connect(proxy.url, unavailable_after=2, lease=NO_RENEWAL))
    await unique.claim("other", "job")
    proxy.hold(REQUESTS, matching=b"late-job", existing_only=True)
    await soon(unique.claim("k", "late-job"))
    assert b"keyedlock_write_claims" in proxy.held()
    await unique.release("k", "late-job")
    proxy.deliver()
    await eventually(
        lambda: not postgres.sql("SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'")
    )
    await unique.claim("k", "next")
    with pytest.raises(Duplicate):
        await unique.claim("k", "late-job")


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
async def test_a_silent_server_costs_the_hold_first_and_all_works_again_after(new_lock, proxy, direction):
    lock, rival = new_lock(proxy.url, lease=LEASE, unavailable_after=0.5), new_lock()
    is_holding = asyncio.Event()

    async def work():
        is_holding.set()
        await asyncio.Event().wait()

    job = lock.submit("k", work)
    await is_holding.wait()
    proxy.swallow(direction)
    async with rival("k", timeout=2 * LEASE + SLACK):
        assert isinstance(job.exception(), HoldLost)
    with pytest.raises(BackendUnavailable, match="does not answer"):
        await soon(lock.acquire("k"))
    proxy.heal()

    async def is_back():
        try:
            return await lock.run("k", echo, True, timeout=0)
        except BackendUnavailable:
            return False

    await eventually(is_back)
    await until_free(rival)


async def test_a_waiter_is_woken_without_asking(new_lock, postgres, schema):
    holder, rival = (new_lock(lease=NO_RENEWAL) for _ in range(2))
    hold = await holder.acquire("k")
    heir = rival.submit("k", echo)
    await until_listening(rival)

    def revisions():
        return postgres.value(f"SELECT sum(revision) FROM {schema}.keyedlock_shards")

    await rival.status("k")
    before = revisions()
    await asyncio.sleep(0.5)
    assert revisions() == before
    await hold.release()
    await soon(heir)


async def test_a_listener_that_has_gone_deaf_is_replaced(new_lock, proxy):
    holder, rival = new_lock(), new_lock(listen_url=proxy.url, lease=3 * LEASE, unavailable_after=1)
    async with holder("k"):
        heir = rival.submit("k", echo)
        await until_listening(rival)
        proxy.swallow(existing_only=True)
        await eventually(lambda: proxy.accepted == 2)
        await until_listening(rival)
    await soon(heir)


async def test_a_listen_url_that_hears_nothing_is_reported_and_everyone_gets_in(new_lock, postgres, caplog):
    elsewhere = postgres.url.removesuffix("postgres") + "template1"
    holder, rival = new_lock(), new_lock(listen_url=elsewhere, lease=NO_RENEWAL, unavailable_after=1)
    async with holder("k"):
        heir = rival.submit("k", echo)
        await eventually(lambda: "passes on no notifications" in caplog.text)
    await soon(heir)


async def test_a_crash_of_the_server_loses_no_hold_and_no_place(new_lock, own_postgres):
    holder, rival = (new_lock(own_postgres.url, lease=60, unavailable_after=60) for _ in range(2))
    async with holder("k") as hold:
        heir = rival.submit("k", echo)
        await until_waiting(holder, 1)
        own_postgres.crash()
        await asyncio.to_thread(own_postgres.start)
        status = await holder.status("k")
        assert ([each.fencing_token for each in status.holders], status.waiting) == ([hold.fencing_token], 1)
    await soon(heir)


async def test_a_full_executor_delays_nothing_and_names_are_resolved_off_the_loop(
    new_lock, postgres, monkeypatch
):
    executor, done, threads = concurrent.futures.ThreadPoolExecutor(1), threading.Event(), set()
    getaddrinfo = socket.getaddrinfo

    def look_up(host, *arguments, **options):
        threads.add(threading.current_thread())
        return getaddrinfo("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    asyncio.get_running_loop().set_default_executor(executor)
    executor.submit(done.wait)
    try:
        await hand_over(*(new_lock(postgres.url.replace("127.0.0.1", "localhost")) for _ in range(2)))
    finally:
        done.set()
    assert threads
    assert threading.current_thread() not in threads
