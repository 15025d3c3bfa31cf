"""Processes take turns on a shard, so a turn must be short, and waiting for one is no outage."""

import asyncio
import contextlib
import time

import pytest

from keyedlock import AcquireTimeout, BackendUnavailable, Semaphore
from keyedlock._remote.server import backend, transaction, transport
from keyedlock._remote.server.operations import KeyOperations
from keyedlock.postgres._connection import BlockingConnection
from tests.support.calls import echo
from tests.support.remote import LEASE, NO_RENEWAL, soon
from tests.support.waiting import eventually, eventually_sync

KEYS = range(200)
SPARE = 1000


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


@contextlib.contextmanager
def stalled(postgres, schema, *first_locks):
    """Keep the turn on every shard, as a stalled process does until the server ends its transaction."""
    with postgres.connect() as other, other.transaction():
        for first in first_locks:
            other.execute(
                f"SELECT pg_advisory_xact_lock('{schema}.keyedlock_shards'::regclass::oid::integer, lock)"
                f" FROM generate_series({first}, {first + 15}) lock"
            )
        yield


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


async def test_those_who_go_ahead_of_a_stalled_process_still_take_turns(
    new_lock, postgres, schema, monkeypatch
):
    locks, decisions = [new_lock(lease=NO_RENEWAL) for _ in range(2)], []
    apply = transaction._ShardUpdate.apply
    await asyncio.gather(*(lock.status("k") for lock in locks))
    waits_for_a_spare = f"SELECT 1 FROM pg_locks WHERE NOT granted AND objid >= {SPARE}"

    def wait_for_the_other(self, *arguments):
        decisions.append(self)
        eventually_sync(lambda: len(decisions) > 1 or postgres.sql(waits_for_a_spare))
        return apply(self, *arguments)

    monkeypatch.setattr(transaction._ShardUpdate, "apply", wait_for_the_other)
    with stalled(postgres, schema, 0):
        holds = await soon(asyncio.gather(*(lock.try_acquire("k") for lock in locks)))
    assert holds.count(None) == 1
    assert len(decisions) == 2  # The loser of a race would decide again.


async def test_a_second_stalled_process_blocks_nobody_either(new_lock, proxy, postgres, schema):
    lock = new_lock(proxy.url, lease=3 * LEASE)
    await lock.status("k")
    with stalled(postgres, schema, 0, SPARE):
        await soon(lock.acquire("k"))
    assert proxy.accepted == 1


@pytest.mark.parametrize("timeout", [0.8, 3.5], ids=["the first wait", "the second wait"])
async def test_a_timeout_while_another_has_the_turn_is_not_blamed_on_an_outage(
    new_lock, postgres, schema, timeout
):
    lock = new_lock()
    await lock.status("k")
    with stalled(postgres, schema, 0, SPARE), pytest.raises(AcquireTimeout) as caught:
        await lock.acquire("k", timeout=timeout)
    assert not isinstance(caught.value, BackendUnavailable)


async def test_losing_races_to_other_transactions_is_no_outage(
    new_lock, proxy, postgres, schema, monkeypatch
):
    lock, next_token = new_lock(proxy.url, unavailable_after=0.5), KeyOperations.next_token
    monkeypatch.setattr(transport, "lock_timeout", lambda timing: 0.05)
    await lock.status("k")
    until = time.monotonic() + 1

    def overtaken(self):
        if time.monotonic() < until:
            postgres.sql(f"UPDATE {schema}.keyedlock_shards SET revision = revision + 1")
        return next_token(self)

    monkeypatch.setattr(KeyOperations, "next_token", overtaken)
    await soon(lock.run("k", echo))
    assert time.monotonic() > until
    assert proxy.accepted == 1


async def test_the_wait_for_a_turn_is_bounded_over_all_its_shards(
    new_lock, proxy, postgres, schema, monkeypatch
):
    monkeypatch.setattr(transport, "lock_timeout", lambda timing: 0.4)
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


async def sizes_of_a_burst(connect, url, monkeypatch, count):
    """Return the sizes of the batches in which `count` requests for one key are sent."""
    sizes, apply_batches = [], backend.apply_batches

    def counting(connection, batches):
        sizes.extend(len(batch.steps) for batch in batches)
        return apply_batches(connection, batches)

    monkeypatch.setattr(backend, "apply_batches", counting)
    slots = Semaphore(count, name="n", backend=connect(url, lease=NO_RENEWAL))
    await slots.status("k")
    sizes.clear()
    await soon(asyncio.gather(*(slots.acquire("k") for _ in range(count))))
    return list(sizes)


async def test_the_turns_of_a_burst_start_short_and_double(connect, postgres, monkeypatch):
    monkeypatch.setattr(transport, "lock_timeout", lambda timing: 600)
    assert await sizes_of_a_burst(connect, postgres.url, monkeypatch, 500) == [32, 64, 128, 200, 76]


async def test_turns_stay_short_while_the_wait_for_one_is_long(connect, proxy, monkeypatch):
    monkeypatch.setattr(transport, "lock_timeout", lambda timing: 0.02)
    proxy.delay(0.02)
    assert await sizes_of_a_burst(connect, proxy.url, monkeypatch, 24) == [8, 8, 8]
    proxy.delay(0)
