"""`KeyedLock` on PostgreSQL beside `pg_advisory_lock` on a pool of 20, with default durability.

Our tables are analyzed while they are empty, as autovacuum would do.
"""

import asyncio
import contextlib
import itertools
import statistics
import time

import pytest
from psycopg_pool import AsyncConnectionPool

from keyedlock import KeyedLock, Limiter, Window
from keyedlock.postgres import PostgresBackend
from tests.postgres import programs
from tests.support.postgres_conditions import as_in_use, old_snapshot
from tests.support.postgres_servers import PostgresServer

SECONDS = 1.0

_schemas = (f"bench_{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def server():
    with PostgresServer(fsync="on", shared_buffers="128MB") as server, as_in_use(server):
        yield server


def new_backend(server, **options):
    return PostgresBackend(server.url, schema=next(_schemas), **options)


async def rate_of(hold, tasks, seconds=SECONDS):
    """Return how many times a second `tasks` tasks together get through `hold(their number)`."""
    await asyncio.gather(*map(hold, range(tasks)))
    began, done = time.perf_counter(), 0

    async def repeat(number):
        nonlocal done
        while time.perf_counter() < began + seconds:
            await hold(number)
            done += 1

    await asyncio.gather(*map(repeat, range(tasks)))
    return done / (time.perf_counter() - began)


def passing_through(primitive):
    async def hold(key):
        async with primitive(key):
            pass

    return hold


@pytest.mark.parametrize(("tasks", "goal"), [(256, 2), (1, 0.15)])
def test_tasks_on_their_own_keys(compare, server, tasks, goal):
    async def ours():
        async with new_backend(server) as backend:
            return await rate_of(passing_through(KeyedLock(name="n", backend=backend)), tasks)

    async def advisory():
        async with AsyncConnectionPool(
            server.url, min_size=20, open=False, kwargs={"autocommit": True}
        ) as pool:
            await pool.wait()

            async def hold(key):
                async with pool.connection() as connection:
                    await connection.execute("SELECT pg_advisory_lock(%s)", [key])
                    await connection.execute("SELECT pg_advisory_unlock(%s)", [key])

            return await rate_of(hold, tasks)

    rates = compare.run(3, ours=lambda: asyncio.run(ours()), advisory=lambda: asyncio.run(advisory()))
    work = "one task" if tasks == 1 else f"{tasks} tasks on their own keys, after ANALYZE"
    compare.ratio(f"PostgreSQL, {work}", rates["ours"], rates["advisory"], unit="holds/s", at_least=goal)


def test_idle_holds_and_waiters(compare):
    seconds = 15

    async def idle(server):
        async with new_backend(server) as backend:
            lock = KeyedLock(name="n", backend=backend)
            await asyncio.gather(*map(lock.acquire, range(1000)))
            waiters = [lock.submit(key, asyncio.sleep, 0) for key in range(1000)]
            await asyncio.sleep(1)
            before = len(server.log)
            await asyncio.sleep(seconds)
            # One message may have several statements, and none of these has a semicolon in its data.
            messages = [line for line in server.log[before:].splitlines() if "LOG:  statement:" in line]
            connections = server.value(
                "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'keyedlock'"
            )
            for waiter in waiters:
                waiter.cancel()
            return connections, sum(1 + message.count(";") for message in messages) / seconds

    with PostgresServer(log_statement="all") as server:
        [(connections, statements)] = compare.run(1, ours=lambda: asyncio.run(idle(server)))["ours"]
    work = "PostgreSQL, 1,000 holds and 1,000 idle waiters"
    compare.figure(work, [connections], unit="connections", at_most=3)
    compare.figure(work, [statements], unit="statements/s", at_most=5)


def test_twenty_processes_on_one_key(compare, server, spawn):
    async def contend():
        schema = next(_schemas)
        children = [spawn(programs.contend, server.url, schema) for _ in range(20)]
        for child in children:
            await child.receive(timeout=120)
        conflicts_before, start = server.log.count("ERROR:"), time.time() + 0.5
        for child in children:
            child.send([start + 1, start + 6])
        turns = [await child.result() for child in children]
        return turns, server.log.count("ERROR:") - conflicts_before

    [(turns, retries)] = compare.run(1, ours=lambda: asyncio.run(contend()))["ours"]
    share, work = statistics.mean(turns), "PostgreSQL, one key and 20 processes"
    furthest = 100 * max(abs(each - share) for each in turns) / share
    detail = f"{sum(turns) / 5:,.0f} holds/s"
    compare.figure(work, [furthest], unit="% from an equal share", at_most=20, detail=detail)
    compare.figure(work, [retries / sum(turns)], unit="retries a hold", at_most=0.05)


async def beside_held_keys(backend, size):
    lock = KeyedLock(name="n", backend=backend)
    await asyncio.gather(*(lock.acquire(("held", key)) for key in range(size)))
    return await rate_of(passing_through(lock), 1)


async def in_one_burst(backend, size):
    lock = KeyedLock(name="n", backend=backend)
    await lock.status("k")
    began = time.perf_counter()
    holds = await asyncio.gather(*map(lock.acquire, range(size)))
    await asyncio.gather(*(hold.release() for hold in holds))
    return size / (time.perf_counter() - began)


async def down_a_queue(backend, size):
    lock, handovers = KeyedLock(name="n", backend=backend), 200
    first = await lock.acquire("k")
    jobs = [lock.submit("k", asyncio.sleep, 0) for _ in range(size + handovers)]
    await lock.status("k")
    began = time.perf_counter()
    await first.release()
    await jobs[handovers - 1]
    rate = handovers / (time.perf_counter() - began)
    for job in reversed(jobs):
        job.cancel()
    return rate


async def with_a_long_window(backend, size):
    hold = passing_through(Limiter(Window(10**9, per=3600), name="n", backend=backend))
    for _ in range(size):  # One at a time, as the admissions of one transaction share an entry.
        await hold(0)
    return await rate_of(hold, 1, 0.3)


@pytest.mark.parametrize(
    ("what", "measure", "size"),
    [
        ("keys", beside_held_keys, 1000),
        ("keys at once", in_one_burst, 500),
        ("waiters", down_a_queue, 1000),
        ("window size", with_a_long_window, 200),
    ],
)
@pytest.mark.parametrize("has_old_snapshot", [False, True], ids=["no snapshot", "old snapshot"])
def test_ten_times_as_much(compare, server, what, measure, size, has_old_snapshot):
    async def cost(size):
        async with new_backend(server) as backend:
            return 1000 / await measure(backend, size)

    with old_snapshot(server) if has_old_snapshot else contextlib.nullcontext():
        costs = compare.run(
            3, small=lambda: asyncio.run(cost(size)), large=lambda: asyncio.run(cost(10 * size))
        )
    work = f"PostgreSQL, cost with ten times the {what}{', under an old snapshot' * has_old_snapshot}"
    compare.ratio(work, costs["large"], costs["small"], unit="ms a hold", at_most=2)
