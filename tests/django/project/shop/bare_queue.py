"""For a benchmark: the least that a lock could cost if it commits its own queue on PostgreSQL.

It has one key, and no lease, token or thread. Joining and handing over are one message each.
"""

import functools
import os
import select

from django.db import connections, transaction

IN_TURN = "SELECT pg_advisory_xact_lock(0)"
HEAD = "SELECT pid FROM queue ORDER BY place LIMIT 1"


@functools.cache
def own_connection():
    database = connections.create_connection("default")
    connection = database.get_new_connection(database.get_connection_params())
    connection.execute(f"{IN_TURN}; CREATE TABLE IF NOT EXISTS queue (place serial PRIMARY KEY, pid integer)")
    connection.execute(f'LISTEN "{os.getpid()}"')
    connection.commit()
    return connection


def hold_until_commit():
    libpq, pid = own_connection().pgconn, os.getpid()
    join = f"{IN_TURN}; INSERT INTO queue (pid) VALUES ({pid}); {HEAD}"
    leave = f"{IN_TURN}; DELETE FROM queue WHERE pid = {pid}; SELECT pg_notify(pid::text, '') FROM ({HEAD}) h"
    if int(libpq.exec_(join.encode()).get_value(0, 0)) != pid:
        while not libpq.notifies():
            select.select([libpq.socket], [], [])
            libpq.consume_input()
    transaction.on_commit(lambda: libpq.exec_(leave.encode()))
