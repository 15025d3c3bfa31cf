"""PgBouncer forgets a server process whose client has gone, so its pool's size is no bound on them."""

import contextlib

import pytest

from keyedlock.postgres._address import read_address
from keyedlock.postgres._connection import BlockingConnection
from tests.postgres.test_abandoned import (  # noqa: F401
    no_earlier_processes,
    test_commits_that_wait_for_the_standby_neither_pile_up_nor_are_ended,
    test_statements_that_hang_do_not_pile_up,
)
from tests.support.postgres_servers import PgBouncer, PostgresServer


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def bouncer(postgres):
    with PgBouncer(postgres, pool_size=2) as bouncer:
        yield bouncer


@pytest.fixture
def url(bouncer):
    return bouncer.url


def test_a_poolers_process_is_not_ended(postgres, bouncer):
    connection = BlockingConnection(read_address("url", bouncer.url))
    with bouncer.connect() as other, other.transaction(), contextlib.closing(connection):
        connection.open()
        used = connection.run("SELECT pg_backend_pid()")
    with contextlib.closing(connection):
        connection.open()  # The pooler gives it the process that `other` has just handed back.
        assert connection.run("SELECT pg_backend_pid()") != used
    assert postgres.sql("SELECT 1 FROM pg_stat_activity WHERE pid = %s", used)
