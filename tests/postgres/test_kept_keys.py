"""A key whose dead versions pile up under an old snapshot keeps its row, and behaves as any other."""

import asyncio

import pytest

from keyedlock import Limiter, Reservoir, Window
from keyedlock._admission.window import PAGE_LENGTH
from tests.postgres.helpers import inspect, until_kept
from tests.support.calls import echo
from tests.support.remote import NO_RENEWAL

DAY = 86_400


@pytest.fixture
def backend(connect):
    return connect(lease=NO_RENEWAL)


@pytest.fixture
async def lock(backend, postgres, schema):
    """A lock whose key "k" is kept."""
    lock = Limiter(concurrency=1, name="n", backend=backend)
    await until_kept(postgres, schema, lambda: lock.run("k", echo))
    return lock


@pytest.fixture
def rows(postgres, schema):
    return lambda table: postgres.value(f"SELECT count(*) FROM {schema}.keyedlock_{table}")


async def test_it_is_listed_only_while_in_use(lock, postgres, schema):
    async with inspect(postgres.url, schema) as inspector:
        assert not (await inspector.listing(None, 10)).keys
        async with lock("k"):
            assert len((await inspector.listing(None, 10)).keys) == 1


async def test_once_its_days_are_over_it_is_deleted_unless_it_is_held(lock, postgres, schema, rows):
    async def sweep_three_days_later():
        postgres.sql(f"UPDATE {schema}.keyedlock_keys SET forget_at = forget_at - {3 * DAY * 10**6}")
        await asyncio.gather(*map(lock.status, range(100)))

    async with lock("k"):
        await sweep_three_days_later()
        assert len((await lock.status("k")).holders) == 1
    assert rows("keys") == 0
    await until_kept(postgres, schema, lambda: lock.run("k", echo))
    await sweep_three_days_later()
    assert rows("keys") == 0


async def test_a_rate_leaves_its_index_entries_as_they_are(lock, backend, postgres, schema):
    limiter = Limiter(Window(5, per=600), name="n", backend=backend)
    due = f"SELECT forget_at FROM {schema}.keyedlock_keys"
    before = postgres.value(due)
    async with limiter("k"):
        assert postgres.value(due) == before
    assert postgres.value(due) == before


async def test_it_is_not_forgotten_before_its_rates_are_at_rest(lock, backend, postgres, schema):
    days_left = f"SELECT (forget_at - {schema}.keyedlock_now()) / {DAY * 1e6} FROM {schema}.keyedlock_keys"
    await Limiter(Window(5, per=30 * DAY), name="n", backend=backend).run("k", echo)
    assert postgres.value(days_left) > 29
    await Limiter(Reservoir(5), name="n", backend=backend).run("k", echo)
    assert postgres.value(days_left) is None


async def test_its_window_goes_once_that_has_passed(lock, backend, postgres, schema, rows):
    limiter = Limiter(Window(1000, per=600), name="n", backend=backend)
    for _ in range(2 * PAGE_LENGTH + 1):
        await limiter.run("k", echo)
    assert rows("window_pages")
    years_earlier = r"regexp_replace(state, '[0-9]([0-9]{9}[.])', '\1', 'g')"
    postgres.sql(f"UPDATE {schema}.keyedlock_keys SET state = {years_earlier}")
    await lock.status("k")
    assert (rows("keys"), rows("window_pages")) == (1, 0)
    assert (await limiter.usage("k")).rates[0].remaining == 1000
