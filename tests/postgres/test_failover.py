"""With a synchronous standby, its promotion loses no hold and admits no second holder."""

import asyncio
import itertools

import pytest

from keyedlock import BackendUnavailable, Duplicate, Limiter, Reservoir, UniqueJobs
from tests.postgres.helpers import until_listening
from tests.support.calls import echo
from tests.support.postgres_servers import PostgresServer
from tests.support.proxy import Proxy
from tests.support.remote import NO_RENEWAL, soon, until_waiting
from tests.support.waiting import eventually, eventually_sync

PATIENT = {"lease": 60, "unavailable_after": 60}
CANCEL = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def pair():
    """A primary, its synchronous standby, and a URL that names both."""
    with PostgresServer(synchronous_standby_names="standby") as primary, PostgresServer(primary) as standby:
        eventually_sync(lambda: primary.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))
        yield (
            primary,
            standby,
            f"postgresql://postgres@127.0.0.1:{primary.port},127.0.0.1:{standby.port}/postgres",
        )


async def test_a_promotion_under_load_keeps_holds_places_rates_and_claims(pair, new_lock, connect, start):
    primary, standby, url = pair
    # The backend must not go along with this, or a grant could be lost with the primary.
    url += "?options=-c%20synchronous_commit%3Doff"
    holder, rival = (new_lock(url, **PATIENT) for _ in range(2))
    credit = Limiter(Reservoir(10**6), name="credit", backend=connect(url, **PATIENT))
    unique = UniqueJobs(name="n", backend=connect(url, **PATIENT))
    tokens, inside, is_over = [], [], False

    async def take_turns(lock):
        while not is_over:
            async with lock("busy") as hold:
                inside.append(hold)
                await credit.run("k", echo)
                assert inside == [hold]
                tokens.append(inside.pop().fencing_token)

    hold = await holder.acquire("k")
    heir = rival.submit("k", echo)
    await until_waiting(holder, 1)
    await unique.claim("k", "job")
    workers = [start(take_turns(lock)) for lock in (holder, rival, holder, rival)]
    await eventually(lambda: len(tokens) > 10)
    await asyncio.to_thread(primary.crash)
    await asyncio.to_thread(standby.promote)
    before = len(tokens)
    await eventually(lambda: len(tokens) > before + 10 or any(each.done() for each in workers))
    is_over = True
    await soon(asyncio.gather(*workers))

    assert all(earlier < later for earlier, later in itertools.pairwise(tokens))
    assert (await credit.usage("k")).rates[0].remaining == 10**6 - len(tokens)
    with pytest.raises(Duplicate):
        await unique.claim("k", "another")
    assert [each.fencing_token for each in (await rival.status("k")).holders] == [hold.fencing_token]
    assert not hold.lost
    assert not heir.done()
    await hold.release()
    await soon(heir)


async def test_a_hold_outlives_a_primary_that_falls_silent(pair, new_lock):
    primary, standby, _ = pair
    with Proxy(primary.port) as proxy:
        url = f"postgresql://postgres@127.0.0.1:{proxy.port},127.0.0.1:{standby.port}/postgres?connect_timeout=2"
        holder, rival = (new_lock(url, lease=60, unavailable_after=8) for _ in range(2))
        async with holder("k") as hold:
            await rival.status("k")
            proxy.swallow()
            await asyncio.to_thread(standby.promote)
            holders, tried = await asyncio.gather(holder.status("k"), rival.try_acquire("k"))
            assert [each.fencing_token for each in holders.holders] == [hold.fencing_token]
            assert tried is None


@pytest.mark.parametrize("setting", ["synchronous_commit%3Doff", "client_min_messages%3Derror"])
async def test_nothing_is_granted_that_the_standby_does_not_have(pair, new_lock, start, setting):
    primary, standby, url = pair
    lock = new_lock(f"{url}?options=-c%20{setting}", unavailable_after=1, lease=6)
    await lock.status("k")
    standby.crash()
    job = start(lock.run("k", echo))
    # A commit whose wait is cancelled is reported as a success, with only a warning.
    await eventually(lambda: primary.sql(CANCEL))
    with pytest.raises(BackendUnavailable):
        await soon(job)


async def test_a_request_in_an_outage_fails_in_time_though_its_own_attempt_hangs(pair, new_lock):
    primary, standby, url = pair
    lock = new_lock(url, unavailable_after=0.5, lease=6)
    await lock.status("k")
    standby.crash()
    with pytest.raises(BackendUnavailable):
        await soon(lock.run("k", echo))
    # With no earlier commit in the way, the next one is sent, and waits for seconds.
    await eventually(lambda: primary.sql(CANCEL))
    began = asyncio.get_running_loop().time()
    with pytest.raises(BackendUnavailable):
        await soon(lock.run("of another shard", echo))
    assert 0.5 <= asyncio.get_running_loop().time() - began < 1.5


async def test_a_waiter_is_told_only_of_a_grant_that_the_standby_has(pair, new_lock, start):
    primary, standby, url = pair
    holder, rival = (new_lock(url, lease=NO_RENEWAL, unavailable_after=60) for _ in range(2))
    hold, heir = await holder.acquire("k"), start(rival.acquire("k"))
    await until_waiting(holder, 1)
    await until_listening(rival)
    standby.crash()
    release = start(hold.release())
    await eventually(lambda: primary.sql(CANCEL))
    await eventually(lambda: primary.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
    await asyncio.wait([heir], timeout=0.2)
    is_told_early = heir.done()
    await asyncio.to_thread(standby.start)
    await soon(release)
    await rival.status("k")  # This fetches the notice, as its next renewal would.
    await soon(heir)
    assert not is_told_early


async def test_with_a_standby_a_waiter_is_still_woken(pair, new_lock):
    holder, rival = (new_lock(pair[2], lease=NO_RENEWAL) for _ in range(2))
    async with holder("k"):
        heir = rival.submit("k", echo)
        await until_listening(rival)
        await rival.status("k")
    await soon(heir)
