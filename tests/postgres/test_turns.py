"""Processes take turns on a shard, so a turn must be short, and waiting for one is no outage."""

import asyncio
import time

import pytest

from keyedlock import AcquireTimeout, BackendUnavailable
from keyedlock.postgres._connection import database
from keyedlock.postgres._connection.connection import BlockingConnection
from keyedlock.postgres._queues.operations import KeyOperations
from tests.support.calls import echo
from tests.support.remote import LEASE, NO_RENEWAL, soon
from tests.support.waiting import eventually

KEYS = range(200)


@pytest.fixture
def turns(monkeypatch):
    """How many messages each transaction took."""
    counts, run = {}, BlockingConnection.run

    def counting(self, statements):
        if "BEGIN ISOLATION" in statements:
            counts.setdefault(self, []).append(0)
        if self in counts:
            counts[self][-1] += 1
        return run(self, statements)

    monkeypatch.setattr(BlockingConnection, "run", counting)
    return lambda: [count for each in counts.values() for count in each]


async def test_sweeping_every_shard_takes_two_more_messages(new_lock, proxy, postgres, schema, turns):
    dying, heir = new_lock(proxy.url, lease=2 * LEASE, unavailable_after=0.1), new_lock(lease=NO_RENEWAL)
    await asyncio.gather(*(dying.acquire(key) for key in KEYS))
    proxy.refuse()
    proxy.cut()
    alive = f"SELECT 1 FROM {schema}.keyedlock_sessions WHERE expires_at > {schema}.keyedlock_now()"
    await eventually(lambda: not postgres.sql(alive))
    await soon(asyncio.gather(*(heir.run(key + 1000, echo) for key in KEYS)))
    assert not postgres.sql(f"SELECT 1 FROM {schema}.keyedlock_tickets")
    assert max(turns()) == 4


async def test_the_status_of_many_held_keys_takes_one_more_message(new_lock, turns):
    lock = new_lock(lease=NO_RENEWAL)
    holds = await asyncio.gather(*(lock.acquire(key) for key in KEYS))
    statuses = await asyncio.gather(*(lock.status(key) for key in KEYS))
    assert [each.holders[0].fencing_token for each in statuses] == [each.fencing_token for each in holds]
    assert max(turns()) == 3


async def test_a_timeout_while_another_has_the_turn_is_not_blamed_on_an_outage(new_lock, postgres, schema):
    lock = new_lock()
    await lock.status("k")
    with postgres.connect() as other, other.transaction():
        other.execute(
            f"SELECT pg_advisory_xact_lock('{schema}.keyedlock_shards'::regclass::oid::integer, shard)"
            " FROM generate_series(0, 15) shard"
        )
        with pytest.raises(AcquireTimeout) as caught:
            await lock.acquire("k", timeout=0.8)
    assert not isinstance(caught.value, BackendUnavailable)


async def test_losing_races_to_other_transactions_is_no_outage(
    new_lock, proxy, postgres, schema, monkeypatch
):
    lock, admitted = new_lock(proxy.url, unavailable_after=0.5), KeyOperations.admitted
    monkeypatch.setattr(database, "lock_timeout", lambda timing: 0.05)
    await lock.status("k")
    until = time.monotonic() + 1

    def overtaken(self, ticket):
        if time.monotonic() < until:
            postgres.sql(f"UPDATE {schema}.keyedlock_shards SET revision = revision + 1")
        admitted(self, ticket)

    monkeypatch.setattr(KeyOperations, "admitted", overtaken)
    await soon(lock.run("k", echo))
    assert proxy.accepted == 1


async def test_the_wait_for_a_turn_is_bounded_over_all_its_shards(
    new_lock, proxy, postgres, schema, monkeypatch
):
    monkeypatch.setattr(database, "lock_timeout", lambda timing: 0.4)
    lock = new_lock(proxy.url, unavailable_after=2)
    await asyncio.gather(*(lock.status(key) for key in KEYS))
    table = f"'{schema}.keyedlock_shards'::regclass::oid::integer"
    with postgres.connect() as others:
        others.execute(f"SELECT pg_advisory_lock({table}, shard) FROM generate_series(0, 15) shard")
        asking = asyncio.gather(*(lock.acquire(key) for key in KEYS))
        for shard in range(16):  # Each comes free before a wait for it alone would end.
            await asyncio.wait([asking], timeout=0.25)
            others.execute(f"SELECT pg_advisory_unlock({table}, {shard})")
    await soon(asking)
    assert proxy.accepted == 1
