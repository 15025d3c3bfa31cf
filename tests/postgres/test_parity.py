from keyedlock.postgres import PostgresBackend
from keyedlock.postgres._schema import schema_sql
from tests.support.store_parity import LEASE, check_parity, for_all_seeds, play_on


@for_all_seeds
def test_memory_and_postgres_decide_alike(postgres, schema, first_seed, monkeypatch):
    postgres.sql(schema_sql(schema))
    postgres.sql(
        f"CREATE TABLE {schema}.clock AS SELECT 0::bigint AS now; CREATE OR REPLACE FUNCTION "
        f"{schema}.keyedlock_now() RETURNS bigint LANGUAGE sql AS 'SELECT now FROM {schema}.clock'"
    )

    def on_postgres(*case):
        with postgres.connect() as client:
            for table in "sessions", "tickets", "keys":
                client.execute(f"DELETE FROM {schema}.keyedlock_{table}")
            backend = PostgresBackend(postgres.url, schema=schema, lease=LEASE)
            return play_on(
                backend, lambda now: client.execute(f"UPDATE {schema}.clock SET now = {now}"), *case
            )

    check_parity(on_postgres, first_seed, monkeypatch)
