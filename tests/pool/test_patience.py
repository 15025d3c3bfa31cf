"""Which lost holds a patient throttle, as Kafka's is, puts down to the call that they interrupt."""

import asyncio

import pytest

from keyedlock import HoldLost, KeyedPool, MemoryBackend, Retry, Semaphore
from keyedlock._pool.throttle import Throttle
from keyedlock.testing import override_backend
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


@pytest.fixture(autouse=True)
def patient_pools(monkeypatch):
    monkeypatch.setattr(
        "keyedlock._pool.pool.Throttle", lambda *args, **_: Throttle(*args, retries_limiter_errors=True)
    )


async def work(starts, seconds):
    starts.append(now())
    assert len(starts) < 5
    await asyncio.sleep(seconds)


@pytest.mark.parametrize("level", ["own", "outer"])
async def test_outlasting_max_hold_spends_an_attempt(level):
    limiter, starts = Semaphore(1, max_hold=10), []
    if level == "outer":
        limiter = Semaphore(1, max_hold=60, within=limiter)
    with pytest.raises(HoldLost, match="max_hold"):
        await KeyedPool(limiter=limiter, retry=Retry(2, delay=1)).submit("k", work, starts, 11)
    assert starts == [0, 11]


async def test_another_loss_just_before_max_hold_is_not_the_calls_fault():
    backend, starts = MemoryBackend(), []
    limiter = Semaphore(1, name="calls", backend=backend, max_hold=10)
    future = KeyedPool(limiter=limiter).submit("k", work, starts, 9.75)
    await asyncio.sleep(9.5)
    with override_backend(backend, MemoryBackend()):
        await future
    assert starts == [0, 9.5]
