"""Holds that take no slot. Once the rates are spent, they have nothing to protect or to give back."""

import asyncio
import gc

import pytest

from keyedlock import Bucket, HoldLost, Limiter, Semaphore, Window, blocking
from tests.support.backends import on_servers
from tests.support.calls import forever
from tests.support.loops import on_virtual_clock
from tests.support.remote import LEASE, soon

RATE = Bucket(1000, per=1, burst=1000)


@on_servers
@pytest.mark.parametrize(
    ("options", "is_interrupted"),
    [
        (lambda where: {}, False),
        (lambda where: {"concurrency": lambda key: None}, False),
        (lambda where: {"within": Limiter(RATE, name="outer", **where)}, False),
        (lambda where: {"on_lost": "cancel"}, True),
        (lambda where: {"concurrency": 5}, True),
        (lambda where: {"max_hold": 600}, True),
        (lambda where: {"within": Semaphore(5, name="outer", **where)}, True),
    ],
    ids=["rates", "no slots for the key", "within rates", "asked for", "slots", "max_hold", "within slots"],
)
async def test_a_lost_lease_interrupts_only_work_with_something_to_protect(
    connect, proxy, options, is_interrupted
):
    where = {"backend": connect(proxy.url, lease=LEASE)}
    lost = asyncio.Event()
    limiter = Limiter(
        RATE, name="n", on_event=lambda e: e.kind == "lost" and lost.set(), **where, **options(where)
    )

    async def call():
        proxy.refuse()
        proxy.cut()
        await lost.wait()
        return "finished"

    (outcome,) = await soon(asyncio.gather(limiter.submit("k", call), return_exceptions=True))
    proxy.heal()
    assert isinstance(outcome, HoldLost) if is_interrupted else outcome == "finished"


@on_virtual_clock
async def test_an_outer_max_hold_interrupts_the_work():
    with pytest.raises(HoldLost):
        await Limiter(RATE, within=Limiter(RATE, max_hold=5)).run("k", forever)


@pytest.mark.parametrize("method", ["acquire", "try_acquire"])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_dropped_hold_keeps_nothing_but_its_cost(backend, method, is_nested):
    outer = Limiter(RATE, name="outer", backend=backend)
    limiter = Limiter(Window(3, per=600), name="n", backend=backend, within=outer if is_nested else None)
    for _ in range(3):
        await getattr(limiter, method)("k")
    await soon(limiter.wait_all())
    assert limiter.active_count == outer.active_count == 0
    assert await limiter.try_acquire("k") is None
    await soon(limiter.aclose())


async def test_a_hold_that_is_kept_counts_until_it_is_released():
    limiter = Limiter(Window(3, per=600))
    hold = await limiter.acquire("k", cost=3)
    gc.collect()
    await asyncio.sleep(0)
    assert [holder.fencing_token for holder in (await limiter.status("k")).holders] == [hold.fencing_token]
    assert (hold.key, hold.lost, hold.is_fallback) == ("k", False, False)
    await hold.settle(1)
    await hold.release()
    assert not limiter.is_active("k")
    assert await limiter.try_acquire("k", cost=2) is not None


async def test_a_dropped_hold_of_a_slot_stays():
    limiter = Limiter(RATE, within=Semaphore(1))
    await limiter.acquire("k")
    await asyncio.sleep(0)
    assert await limiter.try_acquire("other") is None


def test_a_thread_may_drop_its_hold():
    limiter = blocking.Limiter(RATE)
    limiter.acquire("k")
    limiter.wait_all(timeout=10)
    assert not limiter.is_active("k")
