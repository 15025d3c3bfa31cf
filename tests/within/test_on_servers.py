"""`within=` and `fallback=` on real servers."""

import asyncio
import pickle

import pytest

from keyedlock import (
    GLOBAL,
    AcquireTimeout,
    BackendUnavailable,
    Limiter,
    NeverFits,
    Reservoir,
    Semaphore,
    Window,
)
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.remote import soon, until_free, until_waiting
from tests.support.waiting import eventually

pytestmark = on_servers


async def left(limiter, key=GLOBAL):
    await limiter.wait_all()
    return [rate.remaining for rate in (await limiter.usage(key)).rates]


async def is_fallback(primitive, *key, **options):
    async with primitive(*key, **options) as hold:
        return hold.is_fallback


@pytest.mark.parametrize("on_server", [{"provider"}, {"tenants"}, {"provider", "tenants"}])
async def test_only_what_starts_is_spent(connect, on_server):
    backends = dict.fromkeys(on_server, connect())
    provider = Limiter(
        Window(20, per=600, per_call=True), Reservoir(900), name="p", backend=backends.get("provider")
    )
    rates = Reservoir(900), Window(200, per=600, per_call=True)
    tenants = Limiter(*rates, within=provider, name="t", backend=backends.get("tenants"))
    asks = [tenants.acquire("a", cost=2, timeout=0) for _ in range(100)]
    results = await asyncio.gather(*asks, return_exceptions=True)
    assert [(type(error), error.name) for error in results[20:]] == [(AcquireTimeout, "p")] * 80
    asks = [tenants.acquire("a", timeout=0.3) for _ in range(30)]
    assert {error.name for error in await asyncio.gather(*asks, return_exceptions=True)} == {"p"}
    for hold in results[:20]:
        await hold.release()
        await hold.settle(3)
    assert [await left(tenants, "a"), await left(provider)] == [[840, 180], [0, 840]]


async def test_a_tenant_in_another_process_does_not_wait_for_a_backlog(connect):
    def gateway():
        backend = connect()
        provider = Semaphore(1, name="provider", backend=backend)
        return provider, Limiter(within=provider, name="tenants", backend=backend)

    (provider, first), (_, second), log = gateway(), gateway(), []

    async def note(tenant):
        log.append(tenant)

    hold = await provider.acquire()
    backlog = [first.submit("busy", note, "busy") for _ in range(300)]
    await eventually(lambda: is_down_to_one(first))
    new = second.submit("new", note, "new")
    await until_waiting(provider, 2, GLOBAL)
    await hold.release()
    await soon(asyncio.gather(new, *backlog))
    assert log.index("new") == 1
    await until_free(first, "busy")


async def is_down_to_one(tenants):
    status = await tenants.status("busy")
    return (len(status.holders), status.waiting) == (1, 299)


async def test_the_fallback_admits_through_an_outage_and_each_switch_is_logged_once(connect, proxy, caplog):
    local = Limiter(Reservoir(50))
    limiter = Limiter(
        Reservoir(100), fallback=local, name="n", backend=connect(proxy.url, unavailable_after=0.3)
    )
    assert not await is_fallback(limiter, "k")
    proxy.refuse()
    proxy.cut()
    assert await soon(asyncio.gather(*(is_fallback(limiter, "k") for _ in range(20)))) == [True] * 20
    async with asyncio.timeout(0):  # At once: it never yields.
        hold = await limiter.try_acquire("k", cost=10)
        await hold.settle(5)
        await hold.release()
    assert await limiter.run("k", echo, 1, job_id="j") == 1
    assert await left(local, "k") == [24]
    with pytest.raises(AcquireTimeout):
        await limiter.acquire("k", cost=30, timeout=0)
    proxy.heal()

    async def is_back():
        return not await is_fallback(limiter, "k", cost=0)

    await eventually(is_back)
    assert await left(limiter, "k") == [99]
    switches = [record.getMessage() for record in caplog.records if "admits" in record.getMessage()]
    assert ["fallback" in line for line in switches] == [True, False]


async def test_a_timeout_that_ends_in_an_outage_falls_back_at_every_level(connect, proxy):
    backend = connect(proxy.url, unavailable_after=600)
    provider = Semaphore(9, fallback=Semaphore(1), name="provider", backend=backend)
    tenants = Semaphore(9, within=provider, fallback=Semaphore(9), name="tenants", backend=backend)
    proxy.refuse()
    hold = await soon(tenants.acquire("a", timeout=0.5))
    assert hold.is_fallback
    with pytest.raises(AcquireTimeout) as caught:
        await soon(tenants.acquire("b", timeout=0.5))
    assert not isinstance(caught.value, BackendUnavailable)
    await hold.release()
    assert await soon(tenants.single_flight("a", echo, 1, timeout=0.5)) == 1


async def test_what_the_fallback_could_never_fit_is_refused_only_in_an_outage(connect, proxy):
    slots = Semaphore(5, fallback=Semaphore(1), name="n", backend=connect(proxy.url, unavailable_after=0.3))
    assert not await is_fallback(slots, weight=3)
    proxy.refuse()
    proxy.cut()
    with pytest.raises(NeverFits):
        await soon(slots.acquire(weight=3))


async def test_without_a_fallback_an_outage_fails_the_whole_backlog_together(connect, proxy):
    provider = Semaphore(1, name="provider", backend=connect(proxy.url, unavailable_after=0.5))
    tenants = Limiter(Reservoir(5000), within=provider)
    proxy.refuse()
    errors = await soon(asyncio.gather(*(tenants.acquire("a") for _ in range(2000)), return_exceptions=True))
    assert {(type(error), error.name) for error in errors} == {(BackendUnavailable, "provider")}
    assert await left(tenants, "a") == [5000]


async def test_a_pickled_copy_shares_the_outer_and_has_a_fallback_of_its_own(connect):
    backend = connect()
    provider = Semaphore(1, fallback=Semaphore(1), name="provider", backend=backend)
    tenants = Limiter(within=provider, name="tenants", backend=backend)
    copied_backend, copy = pickle.loads(pickle.dumps((backend, tenants)))
    async with tenants("a"):
        assert await copy.try_acquire("b") is None
    await copied_backend.aclose()
