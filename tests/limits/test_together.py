"""What is written once above the backends, on each of them."""

import asyncio

from keyedlock import KeyedLock, Limiter, Quota, ReadWriteLock, Semaphore, Window
from tests.support.calls import echo
from tests.support.remote import soon, until_waiting


async def test_a_request_within_another_limiter_spends_at_both_levels_or_at_neither(connect):
    backend = connect()
    provider = Limiter(Window(10, per=600), concurrency=2, name="provider", backend=backend)
    spare = Limiter(concurrency=1)
    tenants = Limiter(lambda key: Quota(20), within=provider, fallback=spare, name="tenants", backend=backend)

    async def ask():
        async with tenants("acme", cost=8, label="first") as hold:
            assert [each.label for each in (await provider.status()).holders] == ["first"]
            await hold.settle(6)
        assert await tenants.try_acquire("acme", cost=5) is None
        await asyncio.gather(*(tenants.run("acme", echo) for _ in range(4)))
        return [(await usage).rates[0].remaining for usage in (tenants.usage("acme"), provider.usage())]

    assert await soon(ask(), 10) == [10, 0]


async def test_a_writer_waits_for_the_readers_of_another_process(connect):
    first, second = (ReadWriteLock(name="n", backend=connect()) for _ in range(2))
    order = []

    async def write():
        async with second.write("k"):
            order.append("written")

    async with first.read("k"), second.read("other"), first.read("k"):
        writing = asyncio.ensure_future(write())
        await until_waiting(first, 1)
        order.append("read")
    await soon(writing)
    assert order == ["read", "written"]


async def test_a_reentrant_lock_within_a_semaphore_is_freed_by_its_last_exit(connect):
    backend = connect()
    slots = Semaphore(1, name="slots", backend=backend)
    lock = KeyedLock(reentrant=True, within=slots, name="n", backend=backend)
    rival = KeyedLock(name="n", backend=connect())
    async with asyncio.timeout(10), lock("k") as outer:
        async with lock("k") as inner:
            assert inner.fencing_token == outer.fencing_token
        assert await rival.try_acquire("k") is None
    assert await rival.try_acquire("k") is not None
    assert not (await slots.status()).holders
