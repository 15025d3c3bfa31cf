"""Real processes that share keys, die and stall."""

import asyncio
import threading
import time

import pytest

from keyedlock import KeyedLock, Limiter, Reservoir, Semaphore, Window
from keyedlock.postgres import PostgresBackend
from keyedlock.postgres._connection.database import Database
from tests.postgres import programs
from tests.support.calls import echo
from tests.support.remote import LEASE, NO_RENEWAL, SLACK, kinds, soon, until_waiting
from tests.support.waiting import eventually


async def test_work_starts_in_the_order_of_asking_across_backends(new_lock):
    locks, started, jobs = [new_lock(lease=NO_RENEWAL) for _ in range(3)], [], []

    async def job(lock, label):
        started.append((lock.current_hold().fencing_token, label))

    async with locks[0]("k"):
        for label, turn in enumerate([0, 1, 1, 2, 0, 0, 2, 1, 0, 2, 2, 1]):
            jobs.append(locks[turn].submit("k", job, locks[turn], label))
            await locks[turn].status("k")
    await soon(asyncio.gather(*jobs))
    assert started == sorted(started)
    assert [label for _, label in started] == list(range(12))


async def test_a_dead_holder_is_reaped_within_its_lease(spawn, connect, postgres, schema):
    events = []
    semaphore = Semaphore(3, name="n", backend=connect(lease=NO_RENEWAL), on_event=events.append)
    child = spawn(programs.occupy, postgres.url, schema, LEASE, slots=3, requests=3)
    await child.receive()
    tokens = {holder.fencing_token for holder in (await semaphore.status("k")).holders}
    child.kill()
    await semaphore.run("k", echo, weight=3, timeout=LEASE + SLACK)
    assert {event.fencing_token for event in events if event.kind == "reaped"} == tokens


async def test_a_thousand_dead_waiters_cost_one_lease_and_none_is_admitted(spawn, new_lock, postgres, schema):
    events = []
    lock = new_lock(lease=NO_RENEWAL, on_event=events.append)
    hold = await lock.acquire("k")
    child = spawn(programs.occupy, postgres.url, schema, 2 * LEASE, requests=1000)
    await child.receive()
    heir = lock.submit("k", echo)
    await until_waiting(lock, 1001)
    child.kill()
    await hold.release()
    await soon(heir, 2 * LEASE + SLACK)
    assert (await lock.status("k")).waiting == 0
    assert kinds(events).count("reaped") == 1  # The one that was granted while its lease still ran.


async def test_a_live_hold_outlasts_its_leases(new_lock):
    events = []
    holder, rival = (new_lock(lease=LEASE, on_event=events.append) for _ in range(2))
    async with holder("k") as hold:
        heir = rival.submit("k", echo)
        await asyncio.sleep(3 * LEASE)
        assert not hold.lost
        assert not heir.done()
    await soon(heir)
    assert not {"lost", "reaped", "error"} & {*kinds(events)}


async def test_a_stopped_holder_learns_of_its_loss_and_frees_nobody(spawn, new_lock, postgres, schema):
    lock = new_lock(lease=NO_RENEWAL)
    child = spawn(programs.hold_until_lost, postgres.url, schema, LEASE)
    token = await child.receive()
    child.suspend()
    successor = await lock.acquire("k", timeout=LEASE + SLACK)
    child.resume()
    assert await child.result() is True
    assert successor.fencing_token > token
    assert [holder.fencing_token for holder in (await lock.status("k")).holders] == [successor.fencing_token]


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
    inside, most_inside, conflicts_before = 0, 0, postgres.log.count("not-null")

    async def job():
        nonlocal inside, most_inside
        inside += 1
        most_inside = max(most_inside, inside)
        await asyncio.sleep(0.002)
        inside -= 1

    await soon(asyncio.gather(*(each.submit("k", job) for each in limiters for _ in range(25))), 50)
    assert postgres.log.count("not-null") > conflicts_before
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


async def test_a_waiter_with_a_long_lease_notices_a_later_process_with_a_short_one(
    spawn, connect, postgres, schema
):
    semaphore, blocker = (Semaphore(2, name="n", backend=connect(lease=NO_RENEWAL)) for _ in range(2))
    hold = await blocker.acquire("k")
    waiter = semaphore.submit("k", echo, weight=2, priority=1)
    await until_waiting(blocker, 1)
    child = spawn(programs.occupy, postgres.url, schema, LEASE, slots=2)
    await child.receive()
    child.kill()
    await hold.release()
    await soon(waiter, LEASE + SLACK)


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


async def test_a_forked_child_has_connections_of_its_own(spawn, postgres, schema):
    assert await spawn(programs.fork_while_holding, postgres.url, schema).result() == [0, True, "served"]


async def test_a_process_that_ends_without_closing_frees_its_keys(spawn, new_lock, postgres, schema):
    child = spawn(programs.exit_without_closing, postgres.url, schema)
    await child.result()
    (line,) = child.stderr.splitlines()
    assert "1 queued jobs never ran" in line
    await eventually(lambda: new_lock().try_acquire("k"), SLACK)
