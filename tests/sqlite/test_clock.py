"""A wall clock that is set, a suspend, a reboot, and a container with a monotonic clock of its own."""

import asyncio

import pytest

from keyedlock import KeyedLock, Limiter, Quota, Window
from keyedlock.sqlite import _clock
from keyedlock.sqlite._clock import Reading, advance
from tests.support.calls import echo
from tests.support.programs import occupy
from tests.support.remote import LEASE, NO_RENEWAL, SLACK, soon

SECOND = 1_000_000
DAY = 86_400


@pytest.fixture
def shift(monkeypatch):
    """`shift(wall=, monotonic=)` sets this process's clocks off by those seconds, as the file sees them."""
    real = _clock.system_clocks

    def shift(monotonic=0, wall=0):
        def shifted():
            clocks = real()
            return clocks[0] + monotonic * SECOND, clocks[1] + wall * SECOND

        monkeypatch.setattr(_clock, "system_clocks", shifted)

    return shift


@pytest.mark.parametrize("max_hold", [None, 60])
async def test_a_suspend_ends_no_hold(connect, shift, max_hold):
    lock, rival = (KeyedLock(name="n", backend=connect(), max_hold=max_hold) for _ in range(2))
    hold = await lock.acquire("k")
    shift(wall=DAY)
    assert await rival.try_acquire("k") is None
    assert len((await lock.status("k")).holders) == 1
    assert not hold.lost


async def test_rates_count_the_time_of_a_suspend(backend, shift):
    limiter = Limiter(Window(1, per=3600), Quota(1, "day"), name="n", backend=backend)
    await limiter.run("k", echo)
    assert await limiter.try_acquire("k") is None
    shift(wall=DAY)
    await limiter.run("k", echo, timeout=0)


async def test_a_clock_that_is_set_back_wedges_no_key_and_no_rate(spawn, connect, url, prefix, shift):
    child = spawn(occupy, url, prefix, LEASE)
    await child.receive()
    child.suspend()
    backend = connect(lease=NO_RENEWAL)
    limiter = Limiter(Window(1, per=0.3), name="rate", backend=backend)
    first = await limiter.acquire("k")
    await first.release()
    shift(wall=-DAY)
    second = await soon(limiter.acquire("k"), 0.3 + SLACK)
    assert second.fencing_token - first.fencing_token >= 0.3 * SECOND
    await soon(KeyedLock(name="n", backend=backend).run("k", echo), LEASE + SLACK)


@pytest.mark.parametrize("monotonic", [-DAY, DAY])
async def test_another_monotonic_clock_neither_ends_a_lease_nor_keeps_it(
    spawn, new_lock, url, prefix, shift, monotonic
):
    child = spawn(occupy, url, prefix, LEASE)
    await child.receive()
    shift(monotonic)
    job = new_lock(lease=NO_RENEWAL).submit("k", echo)
    await asyncio.sleep(LEASE / 2)
    assert not job.done()
    child.suspend()
    await soon(job, LEASE + SLACK)


async def test_a_rate_outlives_a_reboot(store, shift):
    async def is_admitted():
        async with store.backend() as backend:
            return await Limiter(Window(1, per=3600), name="n", backend=backend).try_acquire("k") is not None

    async with store.backend() as backend:
        await Limiter(Window(1, per=3600), name="n", backend=backend).run("k", echo)
    shift(-DAY, wall=60)
    assert not await is_admitted()
    shift(-2 * DAY, wall=3601)
    assert await is_admitted()


def test_a_clock_that_is_ahead_returns_to_the_wall_clock(monkeypatch):
    reading = Reading(now=1010 * SECOND, monotonic=0, wall=1000 * SECOND)
    for second in range(1, 1100):
        monkeypatch.setattr(_clock, "system_clocks", lambda s=second: (s * SECOND, (1000 + s) * SECOND))
        last, (reading, leap) = reading, advance(reading)
        assert 0.99 * SECOND <= reading.now - last.now <= SECOND
        assert not leap
    assert abs(reading.now - reading.wall) <= 0.02 * SECOND
