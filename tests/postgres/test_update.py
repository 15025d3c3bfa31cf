"""A schema that an earlier release made gets today's functions, and stays in use meanwhile."""

import asyncio
import hashlib

import psycopg
import pytest

from keyedlock import KeyedLock, UniqueJobs
from keyedlock.postgres._schema import EDITION, schema_sql
from tests.postgres.helpers import inspect, restore_version_1
from tests.support.calls import echo
from tests.support.remote import NO_RENEWAL, hand_over, soon, until_waiting


def functions_of(postgres, schema):
    listing = "SELECT proname, prosrc FROM pg_proc WHERE pronamespace = %s::regnamespace"
    return dict(postgres.sql(listing, schema))


@pytest.fixture
def todays_functions(postgres, schema):
    postgres.sql(schema_sql(f"{schema}_new"))
    return functions_of(postgres, f"{schema}_new")


@pytest.fixture
def old_functions(postgres, schema):
    restore_version_1(postgres, schema)
    return functions_of(postgres, schema)


@pytest.fixture
def user_url(old_functions, postgres, schema, role_url):
    """The URL of a role that may use the old schema, and owns none of it."""
    postgres.sql(f"GRANT USAGE ON SCHEMA {schema} TO {schema}")
    postgres.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}")
    return role_url


def test_changed_functions_have_a_new_edition(todays_functions):
    digest = hashlib.sha256(repr(sorted(todays_functions.items())).encode()).hexdigest()
    assert (EDITION, digest[:12]) == (4, "0213f1fcd190")


async def test_owners_that_start_at_once_update_the_functions(
    old_functions, todays_functions, new_lock, postgres, schema, caplog
):
    await soon(asyncio.gather(*(new_lock().run(key, echo) for key in range(10))), 60)
    assert functions_of(postgres, schema) == todays_functions != old_functions
    assert postgres.sql(f"SELECT version FROM {schema}.keyedlock_version") == [(1,)]
    assert not caplog.records


async def test_another_role_works_on_and_is_told_once_to_run_the_sql(
    user_url, todays_functions, new_lock, connect, postgres, schema, caplog
):
    backend = connect(user_url)
    lock = KeyedLock(name="n", backend=backend)
    await UniqueJobs(name="n", backend=backend).claim("k", "job")
    hold, waiter = await lock.acquire("k"), lock.submit("k", echo)
    await until_waiting(lock, 1)
    [warning] = caplog.messages
    assert "out of date" in warning
    assert "`keyedlock schema`" in warning

    for _ in range(2):
        postgres.sql(schema_sql(schema))
    assert functions_of(postgres, schema) == todays_functions
    assert [each.fencing_token for each in (await lock.status("k")).holders] == [hold.fencing_token]
    await hold.release()
    await soon(waiter)


async def test_a_role_that_cannot_update_is_told_nothing_once_the_sql_has_run(
    user_url, new_lock, postgres, schema, caplog
):
    postgres.sql(schema_sql(schema))
    await hand_over(new_lock(user_url), new_lock(user_url))
    assert not caplog.records


def test_the_sql_does_not_wait_for_transactions_on_the_tables(old_functions, postgres, schema):
    tables = postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", schema)
    with postgres.connect() as writer, writer.transaction():
        for [table] in tables:
            writer.execute(f"LOCK {schema}.{table} IN ROW EXCLUSIVE MODE")
        postgres.sql(f"SET lock_timeout = 1000; {schema_sql(schema)}")


async def test_an_update_that_is_never_committed_stops_no_work(
    old_functions, new_lock, postgres, schema, caplog, monkeypatch
):
    monkeypatch.setattr("keyedlock._remote.server.transport.lock_timeout", lambda timing: 0.05)
    with postgres.connect() as owner:
        owner.execute(schema_sql(schema).removesuffix("COMMIT;\n"))
        await soon(new_lock(lease=NO_RENEWAL).run("k", echo))
    assert "lock timeout" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE {}.keyedlock_version SET version = 2",
        f"COMMENT ON FUNCTION {{}}.keyedlock_begin IS 'edition {EDITION + 1}'",
    ],
    ids=["version", "edition"],
)
def test_the_sql_refuses_to_undo_a_later_release(old_functions, postgres, schema, change):
    postgres.sql(change.format(schema))
    with pytest.raises(psycopg.Error, match="a later keyedlock"):
        postgres.sql(schema_sql(schema))
    assert functions_of(postgres, schema) == old_functions


async def test_a_later_edition_is_used_as_it_is(old_functions, new_lock, postgres, schema, caplog):
    postgres.sql(f"COMMENT ON FUNCTION {schema}.keyedlock_begin IS 'edition {EDITION + 1}'")
    await new_lock().run("k", echo)
    assert functions_of(postgres, schema) == old_functions
    assert not caplog.records


async def test_looking_updates_nothing(old_functions, postgres, schema, caplog):
    async with inspect(postgres.url, schema) as inspector:
        assert (await inspector.listing(None, 10)).keys
    assert functions_of(postgres, schema) == old_functions
    assert not caplog.records
