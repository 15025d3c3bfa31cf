"""What a database in use does to our tables, and a new test server would not."""

import contextlib
import os

from tests.support.waiting import eventually_sync

# Every release's SQL makes this function after its tables, in the same transaction.
_ANALYZE_NEW_TABLES = """
CREATE OR REPLACE FUNCTION public.analyze_new_tables() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    new_table regclass;
BEGIN
    FOR new_table IN
        SELECT c.oid FROM pg_event_trigger_ddl_commands() d
        JOIN pg_proc p ON p.oid = d.objid AND p.proname = 'keyedlock_now'
        JOIN pg_class c ON c.relnamespace = p.pronamespace AND c.relkind = 'r' AND c.reltuples < 0
    LOOP
        EXECUTE format('ANALYZE %s', new_table);
    END LOOP;
END $$;
DROP EVENT TRIGGER IF EXISTS analyze_new_tables;
CREATE EVENT TRIGGER analyze_new_tables ON ddl_command_end WHEN TAG IN ('CREATE FUNCTION')
EXECUTE FUNCTION public.analyze_new_tables()
"""


@contextlib.contextmanager
def old_snapshot(server):
    """Keep every dead row, as `pg_dump` or a long report does."""
    with contextlib.closing(server.connect()) as report:
        pid = report.pgconn.backend_pid
        report.pgconn.send_query(b"SELECT pg_sleep(86400)")
        is_asleep = "SELECT backend_xmin FROM pg_stat_activity WHERE pid = %s AND wait_event = 'PgSleep'"
        eventually_sync(lambda: server.sql(is_asleep, pid))
        try:
            yield
        finally:
            server.sql("SELECT pg_terminate_backend(%s)", pid)


@contextlib.contextmanager
def as_in_use(server):
    """Have new tables analyzed while empty. With KEYEDLOCK_TEST_OLD_SNAPSHOT=1, keep an old snapshot too."""
    server.sql(_ANALYZE_NEW_TABLES)
    with old_snapshot(server) if os.environ.get("KEYEDLOCK_TEST_OLD_SNAPSHOT") else contextlib.nullcontext():
        yield server
