from pathlib import Path

from keyedlock._primitives.primitive import factory_of
from keyedlock._remote.inspect import stores
from keyedlock.postgres._store import PostgresStore
from tests.support.postgres_conditions import old_snapshot
from tests.support.waiting import eventually


def inspect(url, schema):
    return stores.inspect(PostgresStore(url, schema))


def restore_version_1(server, schema):
    """Make the schema as the first release with PostgreSQL left it, with its data and its functions."""
    server.sql(Path(__file__).with_name("format_v1.sql").read_text().replace("format_v1", schema))


async def until_listening(primitive):
    """Wait until the primitive's backend has heard its own echo."""
    listeners = factory_of(primitive).backend._links.get().connection_state.transport._listeners
    await eventually(lambda: any(each._is_live for each in listeners.values()))


async def until_kept(postgres, schema, hold):
    """Pile up dead versions of the one key that `await hold()` uses, and use it until its row is kept."""
    keys = f"{schema}.keyedlock_keys"
    await hold()
    with old_snapshot(postgres):
        postgres.sql(
            f"CREATE FUNCTION {schema}.pile_up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            f"FOR i IN 1 .. 300 LOOP INSERT INTO {keys} SELECT NEW.*; DELETE FROM {keys}; END LOOP; "
            "RETURN NEW; END $$; "
            f"CREATE TRIGGER pile_up BEFORE INSERT ON {keys} FOR EACH ROW WHEN (pg_trigger_depth() = 0) "
            f"EXECUTE FUNCTION {schema}.pile_up()"
        )
        await hold()
        postgres.sql(f"DROP FUNCTION {schema}.pile_up CASCADE")
        for _ in range(31):
            await hold()
    assert postgres.value(f"SELECT forget_at > {schema}.keyedlock_now() + 8e10 FROM {keys}")
