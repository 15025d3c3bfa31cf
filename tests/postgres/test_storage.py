"""What stays in the tables. `format_v1.sql` is a dump of a real server, and must never be edited.

The process that made it died holding one key and waiting for it, and the token counters and the end of the
quota's period were then set far ahead of the clock.
"""

import asyncio
from types import SimpleNamespace

import pytest

from keyedlock import (
    BackendError,
    Bucket,
    Duplicate,
    KeyedLock,
    Limiter,
    Quota,
    Reservoir,
    UniqueJobs,
    Window,
)
from keyedlock.postgres._schema import schema_sql
from tests.postgres.helpers import restore_version_1
from tests.support.calls import echo
from tests.support.remote import LEASE, kinds
from tests.support.stored_learning import check_that_it_is_read, check_that_it_is_written

YEARS = 90 * 365 * 86_400
FAR_TOKEN = 8 * 10**15


def primitives(backend, on_event=None):
    return SimpleNamespace(
        credit=Limiter(Reservoir(10), name="credit", backend=backend),
        refilled=Limiter(Reservoir(5, refill=9, every=YEARS), name="refilled", backend=backend),
        window=Limiter(Window(100, per=YEARS), name="window", backend=backend),
        bucket=Limiter(Bucket(1, per=YEARS, burst=6), name="bucket", backend=backend),
        quota=Limiter(Quota(7, "month", "Europe/Paris"), name="quota", backend=backend),
        lock=KeyedLock(name="lock", backend=backend, on_event=on_event),
        unique=UniqueJobs(name="unique", backend=backend),
    )


async def test_what_version_1_stored_still_opens(connect, postgres, schema):
    restore_version_1(postgres, schema)
    events = []
    stored = primitives(connect(), events.append)
    left = {"credit": 7, "refilled": 2, "window": 20, "bucket": 3, "quota": 4}
    assert {name: (await getattr(stored, name).usage("k")).rates[0].remaining for name in left} == left
    with pytest.raises(TimeoutError):
        await stored.window.acquire("k", cost=70, timeout=0)
    with pytest.raises(Duplicate):
        await stored.unique.claim(("k", 1), "another")
    assert (await stored.lock.acquire("k", timeout=0)).fencing_token > FAR_TOKEN
    assert "reaped" in kinds(events)


@pytest.mark.parametrize("check", [check_that_it_is_read, check_that_it_is_written])
async def test_what_a_key_has_learnt_keeps_its_format(connect, postgres, schema, check):
    await check(connect(), postgres.sql, f"{schema}.keyedlock_")


def test_the_schema_is_still_that_of_version_1(postgres, schema):
    stored = f"{schema}_stored"
    restore_version_1(postgres, stored)
    postgres.sql(schema_sql(schema))
    for described in (
        "SELECT proname, pg_get_function_arguments(oid), pg_get_function_result(oid) FROM pg_proc "
        "WHERE pronamespace = %s::regnamespace ORDER BY 1",
        "SELECT table_name, column_name, data_type FROM information_schema.columns "
        "WHERE table_schema = %s ORDER BY 1, ordinal_position",
    ):
        assert postgres.sql(described, schema) == postgres.sql(described, stored)


async def test_idle_keys_leave_no_rows(connect, postgres, schema):
    def rows(table):
        return postgres.value(f"SELECT count(*) FROM {schema}.keyedlock_{table}")

    backend = connect(lease=LEASE)
    lock, limiter = (
        KeyedLock(name="n", backend=backend),
        Limiter(Window(999, per=2), name="w", backend=backend),
    )
    unique = UniqueJobs(name="n", backend=backend)
    await asyncio.gather(*(lock.run(key, echo) for key in range(200)))
    await lock.status("unused")
    await limiter.usage("unused")
    assert (rows("keys"), rows("tickets")) == (0, 0)
    await asyncio.gather(*(unique.claim(key, "job", ttl=0.5) for key in range(50)))
    for _ in range(70):
        await limiter.run("long", echo)
    await asyncio.gather(*(limiter.run(key, echo) for key in range(200)))
    await backend.aclose()
    assert rows("keys") > 0
    await asyncio.sleep(2)

    other = connect()
    await asyncio.gather(*(KeyedLock(name="n", backend=other).status(key) for key in range(200)))
    await asyncio.gather(*(UniqueJobs(name="n", backend=other).release(key, "job") for key in range(50)))
    await asyncio.gather(*(UniqueJobs(name="m", backend=other).claim(key, "job") for key in range(200)))
    assert [rows(table) for table in ("keys", "tickets", "window_pages", "sessions")] == [0, 0, 0, 16]
    assert rows("claims") == 200


async def test_the_tables_stop_growing_once_they_are_vacuumed(connect, own_postgres, schema):
    lock, sizes = KeyedLock(name="n", backend=connect(own_postgres.url)), []
    for stretch in range(5):
        for turn in range(4):
            await asyncio.gather(*(lock.run((stretch, turn, key), echo) for key in range(200)))
        own_postgres.sql(f"VACUUM {schema}.keyedlock_keys, {schema}.keyedlock_tickets")
        size = "SELECT sum(pg_relation_size(oid)) FROM pg_class WHERE relnamespace = %s::regnamespace"
        sizes.append(own_postgres.value(size, schema))
    assert sizes[4] < 1.25 * float(sizes[1])


async def test_a_damaged_key_is_refused_and_its_shard_goes_on(connect, postgres, schema):
    limiter = Limiter(Reservoir(10), name="n", backend=connect())
    await limiter.run("k", echo)
    postgres.sql(f"UPDATE {schema}.keyedlock_keys SET state = replace(state, 'reservoir', 'unheard_of')")
    damaged, *others = await asyncio.gather(
        *(limiter.run(key, echo) for key in ["k", *range(100)]), return_exceptions=True
    )
    assert isinstance(damaged, BackendError)
    assert "damaged, or is of a later version" in str(damaged)
    assert others == [None] * 100
