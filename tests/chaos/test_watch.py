"""What the watch takes for a long line on PostgreSQL, which excuses every worker."""

import contextlib

import pytest

from tests.chaos.rules import LEASE
from tests.chaos.watch import WAIT_FOR_A_TURN
from tests.support.postgres_servers import PostgresServer
from tests.support.waiting import eventually_sync

TAKE_THE_TURN = b"BEGIN; SELECT pg_advisory_xact_lock(1)"


@pytest.mark.parametrize("is_holder_busy", [True, False])
def test_a_wait_counts_unless_the_holder_has_stalled(is_holder_busy):
    with PostgresServer() as server, contextlib.ExitStack() as stack:
        holder, waiter = (stack.enter_context(contextlib.closing(server.connect())).pgconn for _ in range(2))
        holder.exec_(TAKE_THE_TURN)
        if is_holder_busy:
            holder.send_query(b"SELECT pg_sleep(60)")
        waiter.send_query(TAKE_THE_TURN)
        is_old = f"SELECT 1 FROM pg_locks WHERE waitstart < now() - interval '{LEASE / 4} s'"
        eventually_sync(lambda: server.sql(is_old))
        assert [waited > LEASE / 4 for [waited] in server.sql(WAIT_FOR_A_TURN)] == [True] * is_holder_busy
