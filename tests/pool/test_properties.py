"""Whatever is submitted, retried and cancelled, the pool keeps its order and its bounds."""

import asyncio
import contextlib
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from keyedlock import Closed, KeyedPool, Retry, Semaphore
from tests.support.clock import VirtualLoop, now

keys = st.sampled_from([None, "", "a", "a", "b", "c"])
ticks = st.integers(0, 3)
jobs = st.fixed_dictionaries(
    {
        "key": keys,
        "arrives_after": st.sampled_from([0, 0, 1]),
        "takes": ticks,
        "failures": st.sampled_from([0, 0, 1, 2]),
        "cancel_after": st.none() | ticks,
    }
)


def run(main):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


@settings(max_examples=150)
@given(st.lists(jobs, max_size=20), st.integers(1, 4), st.integers(1, 8))
def test_order_and_bounds_hold(plan, concurrency, max_pending):
    pool = KeyedPool(concurrency=concurrency, max_pending=max_pending, retry=Retry(2, delay=1))
    running, starts, violations = set(), [], []

    async def work(number):
        job = plan[number]
        rivals = [other for other in running if plan[other]["key"] == job["key"] is not None]
        if rivals or len(running) >= concurrency or pool.pending > max_pending:
            violations.append(number)
        running.add(number)
        starts.append(number)
        try:
            await asyncio.sleep(job["takes"])
        except asyncio.CancelledError:
            await asyncio.sleep(1)
            raise
        finally:
            running.remove(number)
        if starts.count(number) <= job["failures"]:
            raise OSError
        return number

    async def main():
        futures = []
        async with pool:
            for number, job in enumerate(plan):
                await asyncio.sleep(job["arrives_after"])
                futures.append(await pool.enqueue(job["key"], work, number))
                assert pool.pending <= max_pending
                if job["cancel_after"] is not None:
                    asyncio.get_running_loop().call_later(job["cancel_after"], futures[-1].cancel)
        assert pool.pending == 0
        return futures

    futures = run(main())
    assert not violations
    for key in {job["key"] for job in plan} - {None}:
        attempts = [number for number in starts if plan[number]["key"] == key]
        assert attempts == sorted(attempts)
    for number, (job, future) in enumerate(zip(plan, futures, strict=True)):
        if future.cancelled():
            assert job["cancel_after"] is not None
        else:
            assert starts.count(number) == min(job["failures"] + 1, 2)
            assert future.exception() if job["failures"] == 2 else future.result() == number


@given(st.lists(keys, max_size=40), st.integers(1, 5))
def test_no_worker_idles_while_a_key_could_run(batch, concurrency):
    starts = []

    async def work(key):
        starts.append((now(), key))
        await asyncio.sleep(1)

    run(KeyedPool(concurrency=concurrency).process(batch, work, key=lambda key: key))
    left, tick = Counter(batch), 0
    while left:
        started = [key for time, key in starts if time == tick]
        assert len(started) == min(concurrency, left[None] + len(left.keys() - {None}))
        left, tick = left - Counter(started), tick + 1


@given(st.lists(st.tuples(keys, st.booleans(), ticks), max_size=20), st.integers(1, 4))
def test_a_batch_runs_each_key_up_to_its_first_failure(batch, concurrency):
    async def work(item):
        await asyncio.sleep(item[2])
        if item[1]:
            raise OSError

    pool = KeyedPool(concurrency=concurrency, max_pending=3)
    outcomes = run(pool.process(batch, work, key=lambda item: item[0], on_failure="skip"))
    stopped = set()
    for item, outcome in zip(batch, outcomes, strict=True):
        key, fails, _ = item
        expected = "Skipped" if key in stopped else "OSError" if fails else "ok"
        assert (outcome.item, "ok" if outcome.ok else type(outcome.error).__name__) == (item, expected)
        if fails and key is not None:
            stopped.add(key)


@given(
    st.lists(st.tuples(keys, st.booleans(), ticks, ticks), max_size=20),
    st.integers(1, 4),
    st.integers(1, 6),
    st.none() | st.integers(1, 3),
    st.none() | st.integers(0, 20),
)
def test_a_stream_has_one_outcome_for_each_item_read_and_leaves_nothing_behind(
    plan, concurrency, max_pending, slots, abort_at
):
    limiter, events = slots and Semaphore(slots), Counter()
    pool = KeyedPool(
        concurrency=concurrency,
        max_pending=max_pending,
        limiter=limiter,
        on_event=lambda event: events.update([event.kind]),
    )
    read, running, succeeded, outcomes, violations = [], set(), [], [], []

    async def items():
        for number, (_, _, arrives_after, _) in enumerate(plan):
            await asyncio.sleep(arrives_after // 2)
            read.append(number)
            yield number

    async def work(number):
        _, fails, _, takes = plan[number]
        running.add(number)
        violations.extend([number] * (len(running) > min(concurrency, slots or concurrency)))
        try:
            await asyncio.sleep(takes)
        finally:
            running.remove(number)
        if fails:
            raise OSError
        succeeded.append(number)

    async def consume():
        with contextlib.suppress(Closed):
            async with pool.stream(items(), work, key=lambda number: plan[number][0]) as stream:
                async for outcome in stream:
                    outcomes.append(outcome)
                    assert len(read) - len(outcomes) <= max_pending

    async def main():
        consuming = asyncio.create_task(consume())
        await asyncio.wait([consuming], timeout=abort_at)
        with contextlib.suppress(TimeoutError):
            await pool.aclose(0)
        await consuming
        await asyncio.sleep(1)
        assert (violations, pool.pending, limiter.active_count if limiter else 0) == ([], 0, 0)

    run(main())
    assert sorted(outcome.item for outcome in outcomes) == read
    assert {outcome.item for outcome in outcomes if outcome.ok} <= set(succeeded)
    for key in {item[0] for item in plan} - {None}:
        numbers = [outcome.item for outcome in outcomes if plan[outcome.item][0] == key]
        assert numbers == sorted(numbers)
    assert events["queued"] - events["abandoned"] == events["acquired"] == events["released"]
