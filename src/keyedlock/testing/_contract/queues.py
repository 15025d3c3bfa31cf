"""Who is admitted, in what order, and who is turned away."""

import asyncio

import pytest

from keyedlock._api.errors import AcquireTimeout, QueueFull
from keyedlock.testing._contract.rig import (
    KEY,
    SHORT,
    SLACK,
    ContractTests,
    Rig,
    admits,
    append,
    counts,
    echo,
    now,
    until_status,
)


class QueueTests(ContractTests):
    @pytest.mark.parametrize("slots", [1, 3])
    async def test_holders_never_outnumber_the_slots(self, rig: Rig, slots: int) -> None:
        twins = rig.semaphore(slots), rig.semaphore(slots)
        inside = most = 0

        async def work() -> None:
            nonlocal inside, most
            inside += 1
            most = max(most, inside)
            await asyncio.sleep(0.001)
            inside -= 1

        await asyncio.gather(*(twins[n % 2].run(KEY, work) for n in range(20)))
        assert 1 <= most <= slots
        assert await counts(twins[0]) == (0, 0)

    async def test_a_held_key_does_not_block_another(self, rig: Rig) -> None:
        lock = rig.lock()
        await rig.take(lock)
        await rig.queue(lock)
        assert await admits(lock, "other")

    async def test_requests_of_one_instant_run_in_arrival_order(self, rig: Rig) -> None:
        lock = rig.lock()
        order: list[int] = []
        await asyncio.gather(*[lock.submit(KEY, append, order, n) for n in range(30)])
        assert order == list(range(30))

    async def test_primitives_of_one_name_share_one_queue(self, rig: Rig) -> None:
        twins = rig.lock(), rig.lock()
        hold = await rig.take(twins[0])
        waiters = [await rig.queue(twins[n % 2]) for n in range(1, 5)]
        for behind, waiter in zip((3, 2, 1, 0), waiters, strict=True):
            await hold.release()
            hold = await waiter
            assert await counts(twins[0]) == (1, behind)

    async def test_a_holder_that_asks_again_goes_to_the_back(self, rig: Rig) -> None:
        lock = rig.lock()
        hold = await rig.take(lock)
        waiter = await rig.queue(lock)
        await hold.release()
        assert not await admits(lock)
        await waiter

    async def test_lower_priority_goes_first_and_equals_keep_their_order(self, rig: Rig) -> None:
        lock = rig.lock()
        hold = await rig.take(lock)
        priorities = [0, 10, -1, 2, 0, 0.5, -(2**53), 2**53, 2**53 - 1, 10, -1, 0.0, -2.5]
        order: list[int] = []
        futures = [lock.submit(KEY, append, order, n, priority=p) for n, p in enumerate(priorities)]
        await until_status(lock, holders=1, waiting=len(priorities))
        await hold.release()
        await asyncio.gather(*futures)
        assert order == sorted(range(len(priorities)), key=priorities.__getitem__)

    async def test_an_urgent_request_that_fits_passes_a_blocked_head(self, rig: Rig) -> None:
        semaphore = rig.semaphore(2)
        await rig.take(semaphore)
        await rig.queue(semaphore, weight=2)
        await rig.take(semaphore, priority=-1)
        assert await counts(semaphore) == (2, 1)

    async def test_weights_add_up(self, rig: Rig) -> None:
        semaphore = rig.semaphore(5)
        await rig.take(semaphore, weight=3)
        assert not await admits(semaphore, weight=3)
        assert await admits(semaphore, weight=2)

    async def test_a_heavy_head_is_not_overtaken(self, rig: Rig) -> None:
        semaphore = rig.semaphore(3)
        hold = await rig.take(semaphore)
        heavy = await rig.queue(semaphore, weight=3)
        light = [await rig.queue(semaphore) for _ in range(3)]
        await hold.release()
        hold = await heavy
        assert await counts(semaphore) == (1, 3)
        await hold.release()
        await asyncio.gather(*light)

    async def test_cancelling_a_heavy_head_admits_the_next_without_a_release(self, rig: Rig) -> None:
        semaphore = rig.semaphore(3)
        await rig.take(semaphore, weight=2)
        heavy, light = await rig.queue(semaphore, weight=3), await rig.queue(semaphore)
        heavy.cancel()
        await light
        assert await counts(semaphore) == (2, 0)

    async def test_a_cancelled_waiter_leaves_the_rest_in_order(self, rig: Rig) -> None:
        lock = rig.lock()
        hold = await rig.take(lock)
        first, cancelled, last = [await rig.queue(lock) for _ in range(3)]
        cancelled.cancel()
        await until_status(lock, holders=1, waiting=2)
        await hold.release()
        await (await first).release()
        await last

    @pytest.mark.parametrize("turns", range(4))
    async def test_a_request_cancelled_on_its_way_in_leaves_nothing(self, rig: Rig, turns: int) -> None:
        lock = rig.lock()
        future = lock.submit(KEY, asyncio.Event().wait)
        for _ in range(turns):
            await asyncio.sleep(0)
        future.cancel()
        await lock.wait_all()
        assert await counts(lock) == (0, 0)
        assert await admits(lock)

    async def test_try_acquire_never_queues_or_overtakes(self, rig: Rig) -> None:
        semaphore = rig.semaphore(2)
        await rig.take(semaphore)
        await rig.queue(semaphore, weight=2, priority=5)
        assert not await admits(semaphore)
        assert not await admits(rig.semaphore(2), priority=-1)
        assert await counts(semaphore) == (1, 1)

    async def test_timeout_zero_means_now_or_never(self, rig: Rig) -> None:
        lock = rig.lock()
        await rig.take(lock, timeout=0)
        with pytest.raises(AcquireTimeout) as caught:
            await lock.acquire(KEY, timeout=0)
        assert caught.value.retry_after is None
        assert await counts(lock) == (1, 0)
        assert rig.kinds() == ["acquired", "rejected"]

    async def test_a_waiter_that_times_out_leaves_the_queue(self, rig: Rig) -> None:
        lock = rig.lock()
        hold = await rig.take(lock)
        began = now()
        with pytest.raises(AcquireTimeout) as caught:
            await lock.acquire(KEY, timeout=SHORT)
        assert now() - began >= SHORT - SLACK
        assert caught.value.retry_after is None
        await until_status(lock, holders=1, waiting=0)
        await hold.release()
        assert await admits(lock)

    @pytest.mark.parametrize("most", [0, 2])
    async def test_one_waiter_too_many_is_refused(self, rig: Rig, most: int) -> None:
        lock = rig.lock(max_waiters=most)
        await rig.take(rig.lock())
        for _ in range(most):
            await rig.queue(lock)
        with pytest.raises(QueueFull):
            await lock.acquire(KEY)
        await until_status(lock, holders=1, waiting=most)
        assert await admits(lock, "other")

    async def test_requests_that_need_not_wait_do_not_count_as_waiters(self, rig: Rig) -> None:
        semaphore = rig.semaphore(5, max_waiters=0)
        assert await asyncio.gather(*[semaphore.submit(KEY, echo, n) for n in range(5)]) == list(range(5))

    async def test_each_tenant_has_its_own_slots(self, rig: Rig) -> None:
        semaphore = rig.semaphore({"free": 1, "paid": 2}.get)
        await rig.take(semaphore, "free")
        await rig.take(semaphore, "paid")
        assert not await admits(semaphore, "free")
        assert await admits(semaphore, "paid")

    async def test_a_request_is_judged_by_the_slots_that_it_came_with(self, rig: Rig) -> None:
        old, new = rig.semaphore(1), rig.semaphore(2)
        first, second = await rig.take(old), await rig.take(new)
        waiter = await rig.queue(old)
        await first.release()
        assert await counts(old) == (1, 1)
        await second.release()
        await waiter

    async def test_many_cannot_deadlock_whatever_the_order(self, rig: Rig) -> None:
        twins = rig.lock(), rig.lock()
        keys = ["a", 1, b"b", ("c", 2)]

        async def take_all(n: int) -> None:
            rotated = keys[n % 4 :] + keys[: n % 4]
            async with twins[n % 2].many(*(rotated if n < 4 else reversed(rotated))) as holds:
                assert holds.keys() == set(keys)
                await asyncio.sleep(0)

        async with twins[0].many(*keys):
            callers = [rig.spawn(take_all(n)) for n in range(8)]
            await asyncio.sleep(0)
        await asyncio.gather(*callers)

    @pytest.mark.parametrize("taken", ["a", "b"])
    async def test_many_that_times_out_keeps_no_key(self, rig: Rig, taken: str) -> None:
        lock = rig.lock()
        await rig.take(lock, taken)
        with pytest.raises(AcquireTimeout):
            async with lock.many("a", "b", timeout=SHORT):
                pytest.fail("One of the keys was held by another.")
        for key in "ab":
            await until_status(lock, key=key, holders=int(key == taken), waiting=0)
