"""Arguments, rights, the making of the tables, and the backend's life cycle."""

import asyncio
import gc
import pickle
import threading

import pytest

from keyedlock import BackendError, BackendUnavailable, Closed, Duplicate, KeyedLock, UniqueJobs, blocking
from keyedlock.commands import CommandQueue
from keyedlock.postgres import PostgresBackend
from keyedlock.postgres._database import Database
from keyedlock.postgres._schema import schema_sql
from tests.postgres.helpers import inspect
from tests.support.calls import echo
from tests.support.remote import all_text_of, hand_over, soon
from tests.support.waiting import eventually, eventually_sync

SECRET = "hunter2"
AWKWARD = "a'b\"c\\ %s $1 $$ {schema}; --é"


def our_threads():
    return {each for each in threading.enumerate() if each.name.startswith("keyedlock-store")}


async def test_twenty_backends_start_at_once_on_an_empty_database(new_lock):
    tokens = await soon(asyncio.gather(*(new_lock().run("k", echo, number) for number in range(20))), 60)
    assert tokens == list(range(20))


async def test_the_tests_run_on_tables_that_were_analyzed_while_empty(new_lock, postgres, schema):
    await new_lock().acquire("k")
    assert (
        postgres.value(f"SELECT reltuples FROM pg_class WHERE oid = '{schema}.keyedlock_keys'::regclass") == 0
    )


async def test_a_role_that_may_not_make_tables_is_pointed_to_the_sql_and_then_works(
    new_lock, connect, postgres, schema, role_url
):
    with pytest.raises(BackendError, match="`keyedlock schema`"):
        await new_lock(role_url).acquire("k")
    postgres.sql(schema_sql(schema))
    with pytest.raises(BackendError, match="permission denied"):
        await new_lock(role_url).acquire("k")
    postgres.sql(f"GRANT USAGE ON SCHEMA {schema} TO {schema}")
    postgres.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}")
    await hand_over(new_lock(role_url), new_lock(role_url))
    await UniqueJobs(name="n", backend=connect(role_url)).claim("k", "job")


async def test_a_role_that_owns_only_the_schema_makes_the_tables(new_lock, postgres, schema, role_url):
    postgres.sql(f"CREATE SCHEMA {schema} AUTHORIZATION {schema}")
    await new_lock(role_url).run("k", echo)


async def test_a_role_uses_the_tables_that_another_made_just_before_it_tried(
    new_lock, postgres, schema, role_url, monkeypatch
):
    postgres.sql(f"CREATE SCHEMA {schema} AUTHORIZATION {schema}")
    make_tables = Database._make_tables

    def overtaken(self, has_schema):
        postgres.sql(f"{schema_sql(schema)} GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {schema}")
        make_tables(self, has_schema)

    monkeypatch.setattr(Database, "_make_tables", overtaken)
    await new_lock(role_url).run("k", echo)


async def test_a_newer_schema_is_refused(new_lock, postgres, schema):
    postgres.sql(schema_sql(schema))
    postgres.sql(f"UPDATE {schema}.keyedlock_version SET version = 2")
    with pytest.raises(BackendError, match=r"has version 2.*Upgrade keyedlock"):
        await new_lock().acquire("k")


async def test_a_dropped_schema_costs_the_holds_and_is_made_again(new_lock, postgres, schema):
    lock = new_lock()
    hold = await lock.acquire("k")
    postgres.sql(f"DROP SCHEMA {schema} CASCADE")
    assert (await lock.status("k")).holders == ()
    assert hold.lost


@pytest.mark.parametrize("options", ["", "?options=-c%20standard_conforming_strings%3Doff"])
async def test_names_keys_and_the_schema_stay_data(connect, postgres, schema, options):
    backends = [connect(postgres.url + options, schema=schema + AWKWARD) for _ in range(2)]
    for key in AWKWARD, "\0\ud800", b"\0'\xff", "".join(f"{each:x}" for each in range(1440))[:4090]:
        await hand_over(*(KeyedLock(name=AWKWARD, backend=backend) for backend in backends), key)
    unique = UniqueJobs(name=AWKWARD, backend=backends[0])
    await unique.claim(AWKWARD, "\0")
    with pytest.raises(Duplicate):
        await unique.claim(AWKWARD, "\0\0")


async def test_the_servers_default_isolation_and_search_path_do_not_matter(new_lock, postgres):
    url = f"{postgres.url}?options=-c%20default_transaction_isolation%3Dserializable%20-c%20search_path%3D"
    locks = [new_lock(url) for _ in range(3)]
    await soon(asyncio.gather(*(lock.run("k", echo) for lock in locks * 5)))


@pytest.mark.parametrize(
    "url",
    [
        "",
        f"redis://u:{SECRET}@127.0.0.1",
        f"postgresql://u:a@{SECRET}@127.0.0.1/db",
        f"postgresql://u:1/{SECRET}@127.0.0.1/db",
        f"postgresql://u:{SECRET}%zz@127.0.0.1/db",
        f"postgresql://u:{SECRET}",
        f"postgresql://u:{SECRET}@127.0.0.1/db?nonsense=1",
        f"host=127.0.0.1 password=a {SECRET}",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url, postgres):
    for arguments, options in ([url], {}), ([postgres.url], {"listen_url": url}):
        with pytest.raises(ValueError, match="cannot use that") as caught:
            PostgresBackend(*arguments, **options)
        assert SECRET not in all_text_of(caught.value)


@pytest.mark.parametrize("schema", ["", "x" * 64, "é" * 32, "a\0", "\ud800", "pg_x", "$user", None])
def test_a_bad_schema_is_refused(schema, postgres):
    with pytest.raises(TypeError if schema is None else ValueError, match="schema"):
        PostgresBackend(postgres.url, schema=schema)


async def test_a_wrong_password_or_database_is_refused_at_once_and_no_password_shows(connect, postgres):
    postgres.sql("CREATE ROLE guarded LOGIN PASSWORD 'right'")
    urls = {
        "authentication failed": postgres.url.replace("//postgres@", f"//guarded:{SECRET}@"),
        "does not exist": postgres.url.replace("@", f":{SECRET}@") + "_missing",
    }
    for reason, url in urls.items():
        backend = connect(url, unavailable_after=600)
        with pytest.raises(BackendError, match=reason) as caught:
            await soon(KeyedLock(name="n", backend=backend).acquire("k"))
        assert SECRET not in all_text_of(caught.value) + repr(backend)


async def test_a_closed_port_is_an_outage(new_lock, proxy):
    proxy.refuse()
    with pytest.raises(BackendUnavailable, match=f"PostgreSQL at 127.0.0.1:{proxy.port}") as caught:
        await new_lock(proxy.url.replace("@", f":{SECRET}@"), unavailable_after=0.1).acquire("k")
    assert SECRET not in all_text_of(caught.value)


def test_a_command_queue_refuses_it_with_the_reason(postgres):
    with pytest.raises(TypeError, match="PostgresBackend cannot store commands"):
        CommandQueue(name="n", backend=PostgresBackend(postgres.url))


async def test_a_pickled_backend_reaches_the_same_keys(connect):
    backend = connect()
    async with pickle.loads(pickle.dumps(backend)) as twin:
        await hand_over(KeyedLock(name="n", backend=backend), KeyedLock(name="n", backend=twin))


async def test_threads_share_keys_with_async_code(connect):
    backend = connect()
    lock, for_threads = KeyedLock(name="n", backend=backend), blocking.KeyedLock(name="n", backend=backend)
    async with lock("k"):
        assert await asyncio.to_thread(for_threads.try_acquire, "k") is None
    assert await asyncio.to_thread(for_threads.run, "k", int, "7") == 7


async def test_closing_releases_and_leaves_no_thread_or_connection(connect, new_lock, postgres, schema):
    before, backend = our_threads(), connect(f"{postgres.url}?application_name={schema}")
    lock = KeyedLock(name="n", backend=backend)
    await lock.acquire("k")
    waiter = lock.submit("k", echo)
    await UniqueJobs(name="n", backend=backend).claim("k", "job")

    def connections():
        return postgres.value("SELECT count(*) FROM pg_stat_activity WHERE application_name = %s", schema)

    await eventually(lambda: connections() == 3)
    await backend.aclose()
    assert isinstance(waiter.exception(), Closed)
    await eventually(lambda: not connections() and our_threads() <= before)
    await new_lock().run("k", echo, timeout=0)


async def test_a_backend_that_is_dropped_ends_its_threads(postgres, schema):
    before = our_threads()
    await KeyedLock(name="n", backend=PostgresBackend(postgres.url, schema=schema)).run("k", echo)
    await eventually(lambda: gc.collect() >= 0 and our_threads() <= before, interval=0.1)


def test_loops_that_are_closed_by_hand_leave_no_connections_behind(postgres, schema):
    backend = PostgresBackend(f"{postgres.url}?application_name={schema}", schema=schema)
    lock = KeyedLock(name="n", backend=backend)
    gc.disable()
    try:
        for _ in range(5):
            loop = asyncio.new_event_loop()
            loop.run_until_complete(lock.run("k", echo))
            loop.close()
        asyncio.run(lock.run("k", echo))
        eventually_sync(
            lambda: not postgres.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = %s", schema), 5
        )
    finally:
        gc.enable()


@pytest.mark.parametrize("emptied", [["version", "shards"], ["shards"]], ids="+".join)
async def test_tables_without_their_first_rows_work_for_any_role(
    new_lock, postgres, schema, role_url, emptied
):
    postgres.sql(f"{schema_sql(schema)} GRANT USAGE ON SCHEMA {schema} TO {schema}")
    postgres.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}")
    for table in emptied:
        postgres.sql(f"TRUNCATE {schema}.keyedlock_{table}")
    await soon(asyncio.gather(*(new_lock(role_url).run("k", echo) for _ in range(5))))
    assert postgres.sql(f"SELECT version FROM {schema}.keyedlock_version") == [(1,)]


@pytest.mark.parametrize("first", ["the backend", "the SQL"])
async def test_a_database_that_was_restored_without_its_data_works(new_lock, postgres, schema, first):
    postgres.sql(schema_sql(schema))
    postgres._run("pg_dump", "--schema-only", "-Fc", "-n", schema, "-f", schema, postgres.url)
    postgres._run("pg_restore", "--clean", "-d", postgres.url, schema)
    async with inspect(postgres.url, schema) as inspector:
        assert not (await inspector.listing(None, 10)).keys
    if first == "the SQL":  # Earlier releases need this.
        postgres.sql(schema_sql(schema))
        assert (
            postgres.value(f"SELECT count(*) FROM {schema}.keyedlock_version, {schema}.keyedlock_shards")
            == 32
        )
    await hand_over(new_lock(), new_lock())


async def test_tables_that_are_emptied_while_in_use_cost_the_holds_and_work_on(backend, postgres, schema):
    lock, unique = KeyedLock(name="n", backend=backend), UniqueJobs(name="n", backend=backend)
    hold = await lock.acquire("k")
    await unique.claim("k", "job")
    for use in lambda: lock.status("k"), lambda: unique.claim("k", "next"):
        tables = postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", schema)
        postgres.sql(f"TRUNCATE {', '.join(f'{schema}.{table}' for [table] in tables)}")
        await use()
        assert postgres.value(f"SELECT count(*) FROM {schema}.keyedlock_shards") == 32
    assert hold.lost
