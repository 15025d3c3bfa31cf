"""Transactions of processes that race, stall, or block their loops."""

import asyncio
import threading
import time

import pytest

from keyedlock import KeyedLock, Limiter, Reservoir, Semaphore, Window
from keyedlock.postgres import PostgresBackend
from keyedlock.postgres._database import Database
from tests.postgres import programs
from tests.support.calls import echo
from tests.support.remote import LEASE, NO_RENEWAL, SLACK, soon, until_waiting


@pytest.mark.parametrize(
    ("its_lease", "our_lease"),
    [(15, NO_RENEWAL), (NO_RENEWAL, 2 * LEASE)],
    ids=["the server ends its transaction", "the others go ahead of it"],
)
async def test_a_process_that_stops_in_a_transaction_blocks_nobody_and_its_write_is_void(
    spawn, new_lock, postgres, schema, its_lease, our_lease
):
    lock = new_lock(lease=our_lease)
    child = spawn(programs.stop_in_a_transaction, postgres.url, schema, its_lease)
    assert await child.receive() == "stopping"
    hold = await lock.acquire("k", timeout=LEASE + SLACK)
    await asyncio.sleep(2.5 * LEASE if our_lease < NO_RENEWAL else 0)
    child.resume()
    await until_waiting(lock, 1)
    assert not hold.lost
    await hold.release()
    assert await child.result() > hold.fencing_token


async def test_transactions_that_take_no_turns_still_admit_no_more_than_the_limits(
    connect, postgres, monkeypatch
):
    begin = Database.begin
    monkeypatch.setattr(Database, "begin", lambda self, shards: begin(self, []))
    limiters = [Limiter(Reservoir(1000), concurrency=2, name="n", backend=connect()) for _ in range(3)]
    inside, most_inside, conflicts_before = 0, 0, postgres.log.count("has changed the shard")

    async def job():
        nonlocal inside, most_inside
        inside += 1
        most_inside = max(most_inside, inside)
        await asyncio.sleep(0.002)
        inside -= 1

    await soon(asyncio.gather(*(each.submit("k", job) for each in limiters for _ in range(25))), 50)
    assert postgres.log.count("has changed the shard") > conflicts_before
    assert most_inside <= 2
    assert (await limiters[0].usage("k")).rates[0].remaining == 925


async def test_a_blocked_loop_holds_up_no_other_process(new_lock, postgres, schema):
    lock, is_through = new_lock(lease=NO_RENEWAL), threading.Event()
    await lock.status("k")

    async def other():
        async with PostgresBackend(postgres.url, schema=schema, lease=NO_RENEWAL) as backend:
            await KeyedLock(name="n", backend=backend).status("k")
        is_through.set()

    errors_before = postgres.log.count("ERROR")
    job = lock.submit("k", echo)
    await asyncio.sleep(0)
    thread = threading.Thread(target=asyncio.run, args=[other()])
    thread.start()
    assert is_through.wait(20)
    thread.join()
    await soon(job)
    assert postgres.log.count("ERROR") == errors_before  # Nobody's wait for a turn timed out.


async def test_more_waiters_than_one_transaction_admits_all_start_in_order(connect):
    waiting, releasing = (Semaphore(1500, name="n", backend=connect(lease=NO_RENEWAL)) for _ in range(2))
    hold = await releasing.acquire("k", weight=1500)
    holds = asyncio.gather(*(waiting.acquire("k") for _ in range(1500)))
    await until_waiting(releasing, 1500)
    await hold.release()
    tokens = [each.fencing_token for each in await soon(holds)]
    assert tokens == sorted(tokens)
    assert len((await releasing.status("k")).holders) == 1500


async def test_grants_that_a_blocked_loop_picks_up_late_keep_to_the_rate_and_their_order(
    connect, postgres, schema
):
    rate, done, starts = Window(2, per=0.1), threading.Event(), []

    async def keep_the_key_busy():
        async with PostgresBackend(postgres.url, schema=schema) as backend:
            while not done.is_set():
                await Limiter(rate, name="n", backend=backend).status("k")
                await asyncio.sleep(0.01)

    async def job(number):
        starts.append((number, time.monotonic()))

    limiter = Limiter(rate, name="n", backend=connect())
    await limiter.pause("k", 0.3)
    jobs = [limiter.submit("k", job, number) for number in range(12)]
    other = asyncio.ensure_future(asyncio.to_thread(asyncio.run, keep_the_key_busy()))
    try:
        await limiter.status("k")
        time.sleep(1.2)
        woke_at = time.monotonic()
        await soon(asyncio.gather(*jobs))
    finally:
        done.set()
        await other
    assert [number for number, _ in starts] == list(range(12))
    assert all(at - woke_at >= (number // 2 - 1) * rate.per for number, at in starts)
