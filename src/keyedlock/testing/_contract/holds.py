"""What a hold carries, how it ends, and what others see of it."""

import asyncio
import contextlib
from typing import Any

import pytest

from keyedlock._api.errors import HoldLost
from keyedlock._api.hold import Hold
from keyedlock._api.status import Status, this_process
from keyedlock._primitives.primitive import Primitive
from keyedlock.testing._contract.rig import (
    KEY,
    LONG,
    SHORT,
    SLACK,
    ContractTests,
    Rig,
    admits,
    counts,
    echo,
    now,
    until,
    until_status,
)


async def _take_briefly(rig: Rig, primitive: Primitive[Any], **options: Any) -> Hold[Any]:
    """Acquire under a short `max_hold`. Retry if a stall uses that up before the grant arrives."""
    while True:
        with contextlib.suppress(HoldLost):
            return await rig.take(primitive, **options)


class HoldTests(ContractTests):
    async def test_fencing_tokens_rise_across_handovers_and_idle_spells(self, rig: Rig) -> None:
        twins = rig.semaphore(2), rig.semaphore(2)
        tokens: list[int] = []

        async def note(twin: int) -> None:
            tokens.append(twins[twin].current_hold().fencing_token)

        for twin in (0, 1, 0):
            await asyncio.gather(*[twins[twin].submit(KEY, note, twin) for _ in range(4)])
            await until_status(twins[twin], holders=0, waiting=0)
        assert tokens == sorted(set(tokens))
        assert all(type(token) is int and 0 < token < 2**63 for token in tokens)

    async def test_a_second_release_frees_nobody_else(self, rig: Rig) -> None:
        lock = rig.lock()
        hold = await rig.take(lock)
        successor, _ = await rig.queue(lock), await rig.queue(lock)
        await hold.release()
        await successor
        await hold.release()
        assert await counts(lock) == (1, 1)
        assert not hold.lost

    async def test_wait_all_returns_once_releases_have_taken_effect(self, rig: Rig) -> None:
        lock = rig.lock()
        future = lock.submit(KEY, echo, 1)
        await lock.wait_all()
        assert future.result() == 1
        assert await admits(rig.lock())

    async def test_status_of_an_unused_key_is_empty(self, rig: Rig) -> None:
        assert await rig.lock().status(KEY) == Status(holders=(), waiting=0)

    async def test_status_lists_holders_oldest_first(self, rig: Rig) -> None:
        semaphore = rig.semaphore(6)
        began = now()
        holds = [await rig.take(semaphore, weight=weight) for weight in (2, 3, 1)]
        await rig.queue(semaphore, weight=4)
        await asyncio.sleep(SHORT)
        status = await rig.semaphore(6).status(KEY)
        assert [holder.fencing_token for holder in status.holders] == [hold.fencing_token for hold in holds]
        assert [holder.weight for holder in status.holders] == [2, 3, 1]
        assert status.waiting == 1
        for holder in status.holders:
            assert holder.owner == this_process()
            assert SHORT - SLACK <= holder.age <= now() - began + SLACK

    async def test_events_follow_each_request(self, rig: Rig) -> None:
        lock = rig.lock()
        first = await rig.take(lock)
        successor, cancelled = await rig.queue(lock), await rig.queue(lock)
        cancelled.cancel()
        await until_status(lock, holders=1, waiting=1)
        await first.release()
        second = await successor
        await second.release()
        assert [(event.kind, event.fencing_token, event.was_queued) for event in rig.events] == [
            ("acquired", first.fencing_token, False),
            ("queued", None, False),
            ("queued", None, False),
            ("abandoned", None, True),
            ("released", first.fencing_token, False),
            ("acquired", second.fencing_token, True),
            ("released", second.fencing_token, False),
        ]
        assert {(event.name, event.key) for event in rig.events} == {(rig.name, KEY)}

    async def test_a_hold_within_max_hold_is_not_lost(self, rig: Rig) -> None:
        lock = rig.lock(max_hold=LONG)
        async with lock(KEY) as hold:
            assert not await admits(lock)
            assert not hold.lost
        assert not hold.lost
        assert "lost" not in rig.kinds()

    async def test_max_hold_interrupts_the_block_and_frees_the_key(self, rig: Rig) -> None:
        lock = rig.lock(max_hold=SHORT)
        with pytest.raises(HoldLost):
            async with lock(KEY):
                await asyncio.Event().wait()
        await until_status(lock, holders=0, waiting=0)

    async def test_a_lost_hold_is_reported_once_with_nobody_waiting(self, rig: Rig) -> None:
        hold = await _take_briefly(rig, rig.lock(max_hold=SHORT))
        await until(lambda: "lost" in rig.kinds())
        assert hold.lost
        await hold.release()
        ends = [(e.kind, e.fencing_token) for e in rig.events if e.kind in ("lost", "released")]
        assert ends == [("lost", hold.fencing_token)]

    @pytest.mark.parametrize("slots", [1, 3])
    async def test_a_late_release_does_not_free_the_successor(self, rig: Rig, slots: int) -> None:
        unlimited = rig.semaphore(slots)
        for _ in range(slots - 1):
            await rig.take(unlimited)
        began = now()
        expired = await _take_briefly(rig, rig.semaphore(slots, max_hold=SHORT))
        successor = await rig.take(unlimited)
        assert expired.lost, "The holder must know of its loss before another is admitted."
        assert now() - began >= SHORT - SLACK
        assert successor.fencing_token > expired.fencing_token
        third, fourth = await rig.queue(unlimited), await rig.queue(unlimited)
        await expired.release()
        assert await counts(unlimited) == (slots, 2)
        await successor.release()
        hold = await third
        assert await counts(unlimited) == (slots, 1)
        await hold.release()
        await fourth

    async def test_time_in_the_queue_does_not_count_toward_max_hold(self, rig: Rig) -> None:
        hold = await rig.take(rig.lock())
        lock = rig.lock(max_hold=SHORT)
        waiter = await rig.queue(lock)
        await asyncio.sleep(SHORT)
        released_at = now()
        await hold.release()
        with contextlib.suppress(HoldLost):
            await waiter
        await until_status(lock, holders=0, waiting=0)
        assert now() - released_at >= SHORT - SLACK
