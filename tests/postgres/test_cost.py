"""The rows that the server reads for a request depend on neither its statistics nor what else is stored."""

import asyncio

import pytest

from keyedlock import KeyedLock, Limiter, UniqueJobs, Window
from keyedlock._admission.window import PAGE_LENGTH
from keyedlock.postgres._schema import schema_sql
from tests.postgres.helpers import inspect, until_kept
from tests.support import postgres_conditions
from tests.support.calls import echo
from tests.support.postgres_servers import PostgresServer
from tests.support.remote import NO_RENEWAL, soon, until_waiting
from tests.support.waiting import eventually

# Row number `i` of each table, which no request has a reason to read.
UNRELATED = {
    "shards": "100 + i",
    "sessions": "100 + i, 's', 'host:1', 'channel', 0, false, 0, ''",
    "keys": "md5(i::text), 100, 'k', 0, 0, 0, '', 1",
    "tickets": "'s', i, md5(i::text), false, 0, i, '', 0, 0",
    "window_pages": "md5(i::text), 'rate', 0, '[]'",
    "claims": "'name', md5(i::text), 100, 'n', 'k', 'job', 0, 0, 1, 0",
    "cursors": "md5(i::text), ''",
}


@pytest.fixture(scope="module")
def postgres():
    """A server whose statistics only the tests change."""
    with PostgresServer(autovacuum="off") as server:
        yield server


class Tables:
    def __init__(self, server, schema):
        self._server, self._schema = server, schema
        server.sql(schema_sql(schema))

    def add_unrelated_rows(self, count):
        for table, row in UNRELATED.items():
            self._sql(f"INSERT INTO keyedlock_{table} SELECT {row} FROM generate_series(1, {count}) i")

    def delete_unrelated_rows(self):
        self._sql("DELETE FROM keyedlock_shards WHERE shard >= 100")
        for table in "sessions", "keys", "claims":
            self._sql(f"DELETE FROM keyedlock_{table} WHERE shard >= 100")
        self._sql("DELETE FROM keyedlock_tickets WHERE session = 's'")
        self._sql("DELETE FROM keyedlock_cursors WHERE key_id = ''")

    def analyze(self):
        tables = ", ".join(f"{self._schema}.keyedlock_{table}" for table in UNRELATED)
        self._server.sql(f"VACUUM ANALYZE {tables}")

    def end_leases(self):
        self._sql("UPDATE keyedlock_sessions SET expires_at = 1 WHERE shard < 16")

    async def rows_read(self):
        """Return how many rows, live or dead, each table has given since it was made."""
        # A connection reports its counts when it ends, and on PostgreSQL 14 they take a while to show.
        others = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'keyedlock'"
        await eventually(lambda: not self._server.sql(others) and self.counts()["keys"])
        return self.counts()

    def counts(self):
        counts = (
            "SELECT substr(relname, 11), seq_tup_read + coalesce("
            "(SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid), 0)::bigint "
            "FROM pg_stat_user_tables t WHERE schemaname = %s"
        )
        return dict(self._server.sql(counts, self._schema))

    def _sql(self, statement):
        """Run a statement of the test's own, whose reads do not count."""
        self._server.sql(f"SET track_counts = off; SET search_path = {self._schema}; {statement}")


@pytest.fixture(params=["never analyzed", "empty", "one row", "emptied"])
def tables(request, postgres, schema):
    """Tables with no rows, and statistics that will mislead once they have some."""
    tables = Tables(postgres, schema)
    if request.param == "empty":
        tables.analyze()
    elif request.param == "one row":
        tables.add_unrelated_rows(1)
        tables.analyze()
        tables.delete_unrelated_rows()
    elif request.param == "emptied":
        tables.add_unrelated_rows(500)
        tables.delete_unrelated_rows()
        tables.analyze()
    return tables


@pytest.fixture
def old_snapshot(postgres, tables):
    with postgres_conditions.old_snapshot(postgres):
        yield


@pytest.fixture
def backend(connect):
    return connect(lease=NO_RENEWAL)


async def use_every_statement(backend, other, tables, name):
    lock, others_lock = (KeyedLock(name=name, backend=each) for each in (backend, other))
    async with lock("k"):
        waiter = others_lock.submit("k", echo)
        await until_waiting(lock, 1)
    await soon(waiter)

    abandoned = await others_lock.acquire("k")
    tables.end_leases()
    await soon(lock.run("k", echo))
    await others_lock.status("k")
    assert abandoned.lost

    limiter = Limiter(Window(2 * PAGE_LENGTH + 1, per=600), name=f"{name} window", backend=backend)
    for _ in range(2 * PAGE_LENGTH + 1):
        await limiter.run("k", echo)
    assert await limiter.try_acquire("k", cost=2 * PAGE_LENGTH) is None

    unique, store = UniqueJobs(name=name, backend=backend), backend.__keyedlock_claims__(name)
    await unique.claim("k", "job")
    await store.page("", 10)
    for cursor in "1", "":
        await store.save_cursor(cursor)
    await unique.release("k", "job")


async def test_no_statement_reads_through_a_table(tables, backend, connect):
    other, unrelated = connect(lease=NO_RENEWAL), 3000
    await use_every_statement(backend, other, tables, "first")  # The server keeps the plans that this makes.
    tables.add_unrelated_rows(unrelated)
    await use_every_statement(backend, other, tables, "second")
    await asyncio.gather(backend.aclose(), other.aclose())
    assert {table: rows for table, rows in (await tables.rows_read()).items() if rows >= unrelated} == {}


async def test_a_burst_reads_a_few_rows_for_each_key(tables, backend):
    lock, unique = KeyedLock(name="n", backend=backend), UniqueJobs(name="u", backend=backend)
    keys = range(1000)
    holds = await asyncio.gather(*map(lock.acquire, keys))
    await asyncio.gather(*(hold.release() for hold in holds))
    await asyncio.gather(*(unique.claim(key, "job") for key in keys))
    await asyncio.gather(*(unique.release(key, "job") for key in keys))
    await backend.aclose()
    assert max((await tables.rows_read()).values()) < 5 * len(keys)


@pytest.mark.usefixtures("old_snapshot")
async def test_under_an_old_snapshot_a_key_does_not_read_the_dead_rows_of_others(tables, backend):
    lock, unique = KeyedLock(name="n", backend=backend), UniqueJobs(name="u", backend=backend)
    keys = range(100)
    for key in keys:
        await lock.run(key, echo)
        await unique.claim(key, "job")
        await unique.release(key, "job")
    await backend.aclose()
    read = await tables.rows_read()
    assert max(read["keys"], read["tickets"], read["claims"]) < 5 * len(keys)


async def test_a_listing_reads_the_keys_once_for_each_shard(tables, backend, postgres, schema):
    lock, keys = KeyedLock(name="n", backend=backend), range(300)
    async with inspect(postgres.url, schema) as inspector:
        await UniqueJobs(name="u", backend=backend).claim("k", "job")
        await lock.acquire("first")
        await inspector.listing(None, 100)
        await asyncio.gather(*map(lock.acquire, keys))
        assert len((await inspector.listing(None, 100)).keys) == 100
    await backend.aclose()
    assert max((await tables.rows_read()).values()) < (16 + 5) * len(keys)


@pytest.mark.parametrize("tables", ["empty"], indirect=True)
@pytest.mark.usefixtures("old_snapshot")
async def test_under_an_old_snapshot_a_row_in_use_is_found_without_its_old_versions(tables, backend):
    lock, unique = KeyedLock(name="n", backend=backend), UniqueJobs(name="u", backend=backend)
    holds = 150
    for _ in range(holds):
        await lock.run("k", echo)
        await unique.claim("k", "job")
        await unique.release("k", "job")
    await backend.aclose()
    read = await tables.rows_read()
    # Only the two lookups of a row that is absent pass over its old versions.
    assert max(read["shards"] / 2, read["sessions"]) < 5 * holds
    assert max(read["keys"], read["claims"]) < 2.1 * holds**2 / 2


@pytest.mark.parametrize("tables", ["empty"], indirect=True)
@pytest.mark.usefixtures("old_snapshot")
async def test_under_an_old_snapshot_a_busy_key_stops_passing_over_its_versions(
    tables, backend, connect, postgres, schema
):
    await until_kept(postgres, schema, lambda: KeyedLock(name="n", backend=backend).run("k", echo))
    await backend.aclose()
    before, holds = await tables.rows_read(), 50
    async with connect(lease=NO_RENEWAL) as other:
        for _ in range(holds):
            await KeyedLock(name="n", backend=other).run("k", echo)
    await eventually(lambda: tables.counts()["keys"] > before["keys"] + holds)
    assert (await tables.rows_read())["keys"] < before["keys"] + 20 * holds


@pytest.mark.parametrize("tables", ["empty"], indirect=True)
@pytest.mark.usefixtures("old_snapshot")
async def test_under_an_old_snapshot_a_short_queue_is_read_without_its_earlier_waiters(tables, backend):
    lock, holds = KeyedLock(name="n", backend=backend), 100

    async def take_turns():
        for _ in range(holds // 4):
            await lock.run("k", echo)

    await asyncio.gather(*(take_turns() for _ in range(4)))
    await backend.aclose()
    assert (await tables.rows_read())["tickets"] < 20 * holds
