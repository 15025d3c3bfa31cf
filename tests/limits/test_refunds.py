"""A process that lives gets back the cost of each grant that it lost and never used, exactly once."""

import asyncio
import time

import pytest

from keyedlock import BackendUnavailable, Bucket, HoldLost, Limiter, Quota, Reservoir, Semaphore, Window
from keyedlock._primitives.primitive import factory_of
from tests.support import children
from tests.support.backends import on_redis, on_servers
from tests.support.calls import echo
from tests.support.programs import backend_at
from tests.support.proxy import REPLIES
from tests.support.remote import LEASE, soon, unplug, until_free, until_waiting
from tests.support.waiting import eventually

HOUR = 3600
CREDIT = Reservoir(100)
RATES = {
    "credit": CREDIT,
    "periodic": Reservoir(100, every=HOUR),
    "quota": Quota(100, "month"),
    "window": Window(100, per=HOUR),
    "bucket": Bucket(1, per=HOUR, burst=100),
}


async def left(limiter):
    return (await limiter.usage("k")).rates[0].remaining


async def until_left(limiter, amount):
    async def is_reached():
        return await left(limiter) == amount

    await eventually(is_reached)


async def pass_a_lease():
    await asyncio.sleep(1.1 * LEASE)


@pytest.fixture
def processes(connect, proxy):
    """`processes(rate)` gives one limiter in two processes. The second has a short lease, and the outages."""

    def processes(rate=CREDIT, **options):
        backends = connect(), connect(proxy.url, lease=LEASE, unavailable_after=0.3)
        return [Limiter(rate, name="n", backend=backend, **options) for backend in backends]

    return processes


async def grant_unheard(near, far, proxy, ask, count=8):
    """Have `near` admit that many of `far`'s requests, each of cost 10, once `far` is out of reach."""
    gate = await near.acquire("k", cost=0, weight=8)
    calls = [asyncio.ensure_future(ask()) for _ in range(count)]
    await until_waiting(far, count)
    unplug(proxy)
    await gate.release()
    assert await left(near) == 100 - 10 * count
    return calls


async def reconnect(far, proxy):
    proxy.heal()

    async def is_answered():
        try:
            return await far.usage("k")
        except BackendUnavailable:
            return False

    await eventually(is_answered)


@on_servers
@pytest.mark.parametrize("is_swept", [True, False], ids=["swept", "unswept"])
@pytest.mark.parametrize("rate", RATES.values(), ids=RATES)
async def test_grants_that_never_arrived_are_refunded(processes, proxy, rate, is_swept):
    near, far = processes(rate, concurrency=8)
    calls = await grant_unheard(near, far, proxy, lambda: far.run("k", echo, cost=10))
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(error) for error in errors} == {BackendUnavailable}
    await (until_free(near) if is_swept else pass_a_lease())
    await reconnect(far, proxy)
    assert await left(far) == 100


@on_redis
async def test_credit_is_refunded_when_nobody_used_the_shard_for_several_leases(connect, proxy):
    far = Limiter(CREDIT, name="n", backend=connect(proxy.url, lease=LEASE, unavailable_after=0.3))
    await far.status("k")
    proxy.swallow(REPLIES)
    await asyncio.gather(*(far.run("k", echo, cost=10) for _ in range(8)), return_exceptions=True)
    unplug(proxy)
    await asyncio.sleep(3 * LEASE)
    assert await left(Limiter(CREDIT, name="n", backend=connect())) == 20
    await reconnect(far, proxy)
    assert await left(far) == 100


@on_servers
async def test_waiters_that_rejoin_pay_once(processes, proxy):
    near, far = processes(concurrency=8)
    jobs = await grant_unheard(near, far, proxy, lambda: far.submit("k", echo, cost=10))
    await until_free(near)
    proxy.heal()
    await soon(asyncio.gather(*jobs))
    assert await left(far) == 20


@on_servers
async def test_only_what_was_charged_and_never_started_is_refunded(processes, proxy):
    near, far = processes(concurrency=8)
    started = await far.acquire("k", cost=7)
    gate = await near.acquire("k", cost=0, weight=7)
    calls = [asyncio.ensure_future(far.run("k", echo, cost=10, weight=4)) for _ in range(5)]
    await until_waiting(far, 5)
    unplug(proxy)
    await gate.release()
    assert await left(near) < 93
    await asyncio.gather(*calls, return_exceptions=True)
    await until_free(near)
    await reconnect(far, proxy)
    assert started.lost
    assert await left(far) == 93


@on_servers
async def test_a_refund_whose_answer_is_lost_for_a_lease_is_made_once(processes, proxy, store_kind):
    near, far = processes(concurrency=8)
    calls = await grant_unheard(near, far, proxy, lambda: far.run("k", echo, cost=10))
    await asyncio.gather(*calls, return_exceptions=True)
    await until_free(near)
    proxy.heal()
    proxy.drop_next_reply(b"write_queues" if store_kind == "postgres" else b'"refund","', cut=False)
    await until_left(near, 100)
    unplug(proxy)
    await pass_a_lease()
    await reconnect(far, proxy)
    assert await left(far) == 100


@on_servers
@pytest.mark.parametrize("is_confirmed", [True, False], ids=["release arrives", "release is lost"])
async def test_a_key_that_was_held_for_an_outer_limit_is_refunded_once(
    connect, proxy, store_kind, is_confirmed
):
    outer, near = Semaphore(1), Limiter(CREDIT, name="n", backend=connect())
    far = Limiter(CREDIT, name="n", backend=connect(proxy.url, lease=LEASE), within=outer)
    async with outer():
        call = asyncio.ensure_future(far.run("k", echo, cost=10))
        await until_left(far, 90)
        if is_confirmed:
            proxy.drop_next_reply(b"dropped_tickets" if store_kind == "postgres" else b'"leave"', cut=False)
            call.cancel()
            await until_left(near, 100)
        unplug(proxy)
        call.cancel()
        await pass_a_lease()
        await until_free(near)
    await reconnect(far, proxy)
    assert await left(far) == 100


@on_redis
async def test_a_booked_grant_is_refunded(connect, proxy):
    rates = CREDIT, Window(1, per=1.5, per_call=True)
    proxy.delay(0.15)
    near = Limiter(*rates, name="n", backend=connect())
    far = Limiter(*rates, name="n", backend=connect(proxy.url, lease=3 * LEASE, unavailable_after=3))
    await far.status("k")
    # Booking begins once a waiter's process has rechecked the key.
    *_, job = [far.submit("k", echo, cost=cost) for cost in (0, 0, 10)]
    shard, _ = factory_of(far).states.get().keyspace._locate("k")
    await eventually(lambda: shard.tickets.bookings.by_key)
    time.sleep(3.1 * LEASE)
    await until_free(near)
    await soon(job)
    assert await left(far) == 90


@on_servers
async def test_a_grant_that_an_operator_took_away_before_it_arrived_is_refunded(connect, proxy):
    backend = connect()
    near, far = (Limiter(CREDIT, concurrency=8, name="n", backend=b) for b in (backend, connect(proxy.url)))
    [job] = await grant_unheard(near, far, proxy, lambda: far.submit("k", echo, cost=10), count=1)
    [holder] = (await near.status("k")).holders
    assert await backend.keyspace("n", lambda key, holder: None).evict(
        "k", holder.fencing_token, at_once=True
    )
    proxy.heal()
    # It asks again if the grant was late, and fails unstarted if not.
    [outcome] = await soon(asyncio.gather(job, return_exceptions=True))
    assert await left(far) == (100 if isinstance(outcome, HoldLost) else 90)


@on_servers
async def test_a_grant_whose_max_hold_passed_before_it_arrived_is_paid_once(connect, proxy):
    near, far = (
        Limiter(CREDIT, concurrency=8, name="n", backend=backend, max_hold=max_hold)
        for backend, max_hold in [(connect(), None), (connect(proxy.url), 0.5)]
    )
    [job] = await grant_unheard(near, far, proxy, lambda: far.submit("k", echo, cost=10), count=1)
    await until_free(near)
    proxy.heal()
    await soon(job)
    assert await left(far) == 90


@on_servers
async def test_closing_after_a_stall_waits_for_the_refund(connect):
    backend = connect(lease=LEASE)
    near = Limiter(CREDIT, name="n", backend=connect())
    far = Limiter(CREDIT, name="n", backend=backend, within=(outer := Semaphore(1)))
    async with outer():
        call = asyncio.ensure_future(far.run("k", echo, cost=10))
        await until_left(far, 90)
        call.cancel()
        await asyncio.sleep(0)
        time.sleep(1.1 * LEASE)
        await backend.aclose()
    assert await left(near) == 100


async def hold_until_killed(url, prefix):
    backend = backend_at(url, prefix, lease=LEASE)
    rates = {"n": CREDIT, "brief": Window(5, per=0.5), "longer": Window(5, per=4 * LEASE)}
    holds = [await Limiter(rate, name=name, backend=backend).acquire("k") for name, rate in rates.items()]
    children.send(len(holds))
    await children.receive()


@on_servers
async def test_a_killed_process_pays_and_its_charges_go_when_no_refund_could_matter(
    spawn, connect, store, store_kind, url, prefix, schema
):
    def charges():
        if store_kind == "postgres":
            return store.server.value(f"SELECT count(*) FROM {schema}.keyedlock_keys WHERE shard >= 32")
        if store_kind == "sqlite":
            return len(store.sql("SELECT 1 FROM keys WHERE shard >= 32"))
        with store.server.client(decode_responses=True) as client:
            fields = [field for key in client.keys(f"{prefix}:*:state") for field in client.hkeys(key)]
        return sum(field.startswith("c") for field in fields)

    async def is_one_left():
        await asyncio.gather(*(each.status("k") for each in limiters))
        return charges() == 1

    backend = connect()
    limiters = [Limiter(CREDIT, name=name, backend=backend) for name in ("n", "brief", "longer")]
    child = spawn(hold_until_killed, url, prefix)
    await child.receive()
    child.kill()
    await asyncio.sleep(0.5)  # The brief window, as a death may be noticed sooner than that.
    for limiter in limiters:
        await until_free(limiter)
    assert charges() == 2
    await eventually(is_one_left)
    assert await left(limiters[0]) == 99
