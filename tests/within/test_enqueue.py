"""`enqueue` on a key with one slot, whose waiters then all wait at the backend."""

import asyncio

import pytest

from keyedlock import GLOBAL, AcquireTimeout, KeyedLock, MemoryBackend, Semaphore
from tests.support.calls import append, assert_idle, echo
from tests.support.distant import DistantWithLimits
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


@pytest.fixture(params=[None, 0.01], ids=["in memory", "distant"])
def on(request):
    return lambda name: {"name": name, "backend": request.param and DistantWithLimits(request.param)}


class CountedPriority(int):
    """Counts its comparisons, which any walk or sort of the waiters makes, however quick it is."""

    comparisons = 0

    def __eq__(self, other):
        CountedPriority.comparisons += 1
        return int(self) == other

    def __gt__(self, other):
        CountedPriority.comparisons += 1
        return int(self) > other

    __hash__ = int.__hash__


@pytest.mark.parametrize("ending", ["admitted", "timed out"])
async def test_each_job_costs_the_same_however_many_wait(on, ending):
    async def comparisons_for(count):
        outer = Semaphore(1, **on("outer"))
        lock, jobs = KeyedLock(within=outer, **on("lock")), []
        CountedPriority.comparisons = 0
        hold = await outer.acquire(GLOBAL)
        for _ in range(count):
            jobs.append(await lock.enqueue("k", echo, priority=CountedPriority(1), timeout=1000))
            jobs.append(lock.submit("k", echo, priority=CountedPriority(1), timeout=1000))
        outcomes = asyncio.gather(*jobs, return_exceptions=True)
        await asyncio.sleep(2000 if ending == "timed out" else 1)
        await hold.release()
        assert {isinstance(each, AcquireTimeout) for each in await outcomes} == {ending == "timed out"}
        return CountedPriority.comparisons

    assert await comparisons_for(400) < 6 * await comparisons_for(100)


async def test_keys_still_take_turns(on):
    outer, ran = Semaphore(1, **on("outer")), []
    lock = KeyedLock(within=outer, **on("lock"))
    async with outer(GLOBAL):
        jobs = [await lock.enqueue(key, append, ran, key) for key in ["busy"] * 50 + ["quiet"]]
        await asyncio.sleep(1)
    await asyncio.gather(*jobs)
    assert ran.index("quiet") == 1


async def test_an_urgent_request_that_only_waits_for_the_key_costs_no_job_its_place():
    backend, ran = MemoryBackend(), []
    one, other = (KeyedLock(name="lock", backend=backend, within=Semaphore(1)) for _ in range(2))
    async with other("k"):
        jobs = [await one.enqueue("k", append, ran, number) for number in range(30)]
        jobs.append(await other.enqueue("k", append, ran, 30))
        jobs.append(one.submit("k", append, ran, "urgent", priority=-1))
    await asyncio.gather(*jobs)
    assert ran == ["urgent", *range(31)]


@pytest.mark.parametrize("one_in", [1, 10])
async def test_a_flooded_key_still_gets_most_of_its_turns_in_order(on, start, one_in):
    lock, served = KeyedLock(within=Semaphore(1, **on("outer")), **on("lock")), []

    async def keep_busy(key):
        while True:
            await lock.run(key, asyncio.sleep, 0.1)

    async def work(number):
        served.append(number)
        await asyncio.sleep(0.1)

    async def call(number):
        await asyncio.sleep(number / 100)
        if number % one_in:
            await lock.run("flooded", work, number, timeout=2)
        else:
            await (await lock.enqueue("flooded", work, number, timeout=2))

    rivals = [start(keep_busy(key)) for key in range(3) for _ in range(2)]
    outcomes = await asyncio.gather(*map(call, range(2000)), return_exceptions=True)
    # In these 20 seconds the outer has 200 turns, of which a quarter are this key's.
    assert len([number for number in served if number > 100]) >= 35
    assert served == sorted(served)
    assert sum(isinstance(each, AcquireTimeout) for each in outcomes) == 2000 - len(served)
    for rival in rivals:
        rival.cancel()
    await asyncio.sleep(1)
    await assert_idle(lock)
