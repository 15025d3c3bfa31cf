"""A server process may outlive the connection that gave up on it. Such processes must not pile up."""

import contextlib
import os
import signal

import pytest

from keyedlock import BackendUnavailable
from keyedlock.postgres._address import read_address
from keyedlock.postgres._connection import BlockingConnection
from tests.support.calls import echo
from tests.support.postgres_servers import PostgresServer
from tests.support.proxy import REQUESTS
from tests.support.remote import soon
from tests.support.waiting import eventually, eventually_sync

HASTY = {"lease": 0.6, "unavailable_after": 0.2}
OURS = "FROM pg_stat_activity WHERE application_name = 'keyedlock'"
# Makes a write hang in a way that no timeout of the server's ends, as a disk that does not answer would.
HANG = """
CREATE FUNCTION {0}.hang() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END $$;
CREATE TRIGGER hang BEFORE UPDATE ON {0}.keyedlock_shards EXECUTE FUNCTION {0}.hang()
"""


@pytest.fixture(scope="module")
def postgres():
    """A server whose processes are all of one test."""
    with PostgresServer() as server:
        yield server


@pytest.fixture(autouse=True)
def no_earlier_processes(postgres):
    postgres.sql(f"SELECT pg_terminate_backend(pid, 5000) {OURS}")


@contextlib.contextmanager
def without_a_standby(server):
    def require(names):
        server.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        server.sql("SELECT pg_reload_conf()")
        eventually_sync(lambda: server.value("SHOW synchronous_standby_names") == names)
        server.sql("CHECKPOINT")  # It is the checkpointer that tells the others.

    require("away")
    try:
        yield
    finally:
        require("")


async def fail_repeatedly(lock, times=4):
    for key in range(times):
        with pytest.raises(BackendUnavailable) as caught:
            await soon(lock.status(key))
    return str(caught.value)


async def until_it_works(lock):
    async def works():
        with contextlib.suppress(BackendUnavailable):
            return await lock.run("other", echo, True)

    await eventually(works)


def test_the_server_ends_any_statement_that_waits_for_a_lock(postgres):
    with postgres.connect() as other, other.transaction():
        other.execute("SELECT pg_advisory_xact_lock(1)")
        address = read_address("url", f"{postgres.url}?options=-c%20statement_timeout%3D3000")
        with contextlib.closing(BlockingConnection(address)) as connection:
            connection.lock_timeout_ms = 10
            connection.open()
            for _ in range(2):
                with pytest.raises(Exception, match="lock timeout"):
                    connection.run("BEGIN; SELECT pg_advisory_xact_lock(1)")


async def test_echoes_do_not_pile_up_behind_a_notification_that_waits_for_the_standby(new_lock, postgres):
    # Only the application's commit waits, so that the leases last and the waiter goes on sending echoes.
    url = f"{postgres.url}?options=-c%20synchronous_commit%3Dlocal"
    holder, rival = (new_lock(url, lease=1.2) for _ in range(2))
    await holder.acquire("k")
    with contextlib.closing(postgres.connect()) as application, without_a_standby(postgres):
        # While it waits, it keeps the one lock that every notification on the server needs.
        application.pgconn.send_query(b"CREATE TABLE orders (); NOTIFY orders")
        await eventually(lambda: postgres.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
        rival.submit("k", echo).add_done_callback(lambda job: job.cancelled() or job.exception())
        echoes = set()

        def count_echoes():
            blocked = postgres.sql(f"SELECT pid, query_start {OURS} AND wait_event = 'object'")
            assert len(blocked) <= 1
            echoes.update(blocked)
            return len(echoes)

        await eventually(lambda: count_echoes() >= 3)


async def test_commits_that_wait_for_the_standby_neither_pile_up_nor_are_ended(new_lock, postgres, url):
    lock = new_lock(url, **HASTY)
    await until_it_works(lock)
    with without_a_standby(postgres):
        message = await fail_repeatedly(lock)
        assert postgres.value(f"SELECT count(*) {OURS} AND wait_event = 'SyncRep'") == 1
        assert "standby" in message
    assert "canceling the wait" not in postgres.log
    await until_it_works(lock)


async def test_statements_that_hang_do_not_pile_up(new_lock, postgres, schema, url):
    lock = new_lock(url, **HASTY)
    await until_it_works(lock)
    postgres.sql(HANG.format(schema))
    with postgres.connect() as disk:
        disk.execute("SELECT pg_advisory_lock(1)")
        await fail_repeatedly(lock, 6)
        assert postgres.value(f"SELECT count(*) {OURS} AND wait_event = 'advisory'") == 2
    await until_it_works(lock)


async def test_one_stopped_process_does_not_stop_its_backend(new_lock, postgres):
    lock = new_lock(**HASTY)
    await until_it_works(lock)
    pid = postgres.value(f"SELECT pid {OURS}")
    os.kill(pid, signal.SIGSTOP)
    try:
        await until_it_works(lock)
    finally:
        os.kill(pid, signal.SIGCONT)


async def test_processes_that_never_hear_of_the_disconnection_are_ended(new_lock, postgres, proxy):
    lock = new_lock(proxy.url, **HASTY)
    for _ in range(3):
        await until_it_works(lock)
        proxy.hold(REQUESTS, existing_only=True)
    await until_it_works(lock)
    await eventually(lambda: postgres.value(f"SELECT count(*) {OURS}") == 1, 3)
