"""A shard whose row stays locked, as when a server process stops in a write, fails alone."""

import asyncio
import contextlib

import pytest

from keyedlock import AcquireTimeout, BackendUnavailable, UniqueJobs
from keyedlock._remote.client.batches import shard_of
from keyedlock._remote.server.claims import FIRST_CLAIM_SHARD
from keyedlock._remote.server.store import id_of
from tests.support.calls import echo
from tests.support.remote import LEASE, soon
from tests.support.waiting import eventually

SHARD = 7
KEYS = range(64)
LOCKED = [key for key in KEYS if shard_of(f"('n',{key})") == SHARD]
FREE = [key for key in KEYS if key not in LOCKED]


@contextlib.contextmanager
def stalled_in_a_write(postgres, schema, shard):
    table = f"{schema}.keyedlock_shards"
    with postgres.connect() as other, other.transaction():
        other.execute(f"SELECT pg_advisory_xact_lock('{table}'::regclass::oid::integer, {shard})")
        other.execute(f"UPDATE {table} SET revision = revision + 1 WHERE shard = {shard}")
        yield


async def test_only_its_holds_are_lost(new_lock, postgres, schema):
    lock = new_lock(lease=3 * LEASE)
    holds = await asyncio.gather(*(lock.acquire(key) for key in KEYS))
    with stalled_in_a_write(postgres, schema, SHARD):
        await eventually(lambda: all(holds[key].lost for key in LOCKED))
        await soon(asyncio.gather(*(lock.status(key) for key in FREE)))
        assert [key for key in KEYS if holds[key].lost] == LOCKED
    await soon(lock.run(LOCKED[0], echo))


async def test_the_others_neither_wait_for_it_nor_share_its_outage(new_lock, postgres, schema):
    lock = new_lock(lease=3 * LEASE, unavailable_after=0.2)
    await lock.acquire(FREE[0])
    with stalled_in_a_write(postgres, schema, SHARD):
        with pytest.raises(BackendUnavailable, match="keeps its rows locked"):
            await lock.acquire(LOCKED[0])
        patient, timeouts = lock.submit(LOCKED[0], echo, "ran"), postgres.log.count("canceling statement")
        for key in FREE[1:]:
            await soon(lock.run(key, echo))
        for _ in range(10):
            with pytest.raises(AcquireTimeout) as caught:
                await asyncio.create_task(lock.acquire(FREE[0], timeout=0.05))
            assert not isinstance(caught.value, BackendUnavailable)
        assert postgres.log.count("canceling statement") == timeouts
        assert not patient.done()
    assert await soon(patient) == "ran"


async def test_only_its_claims_fail(connect, postgres, schema):
    unique = UniqueJobs(name="n", backend=connect(lease=3 * LEASE, unavailable_after=0.2))
    await unique.claim("first", "job")
    with stalled_in_a_write(postgres, schema, FIRST_CLAIM_SHARD + SHARD):
        outcomes = await asyncio.gather(*(unique.claim(key, "job") for key in KEYS), return_exceptions=True)
    failed = [key for key in KEYS if isinstance(outcomes[key], BackendUnavailable)]
    assert failed == [key for key in KEYS if id_of(str(key))[0] == str(SHARD)] != []
