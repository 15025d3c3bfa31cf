"""What the random programs find is only worth something if their backend keeps to the rules."""

import asyncio

import pytest

from keyedlock import AcquireTimeout, BackendUnavailable, HoldLost, KeyedLock
from keyedlock.testing import BackendContract
from tests.combinations.flaky import FlakyBackend
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


class TestFlakyBackend(BackendContract):
    @pytest.fixture(params=[False, True], ids=["full", "minimal"])
    def backend(self, request):
        # With no delay, as a test that polls on every turn keeps the virtual clock from moving.
        return FlakyBackend(is_minimal=request.param)


async def test_requests_give_up_in_an_outage_as_they_do_on_redis():
    backend = FlakyBackend(unavailable_after=2)
    lock = KeyedLock(name="lock", backend=backend)
    backend.disconnect()
    with pytest.raises(BackendUnavailable) as timed_out:
        await lock.acquire("k", timeout=1)
    assert isinstance(timed_out.value, AcquireTimeout)
    with pytest.raises(BackendUnavailable):
        await lock.acquire("k")
    assert now() == 3
    with pytest.raises(BackendUnavailable):
        await lock.try_acquire("k")
    assert now() == 3
    backend.reconnect()
    async with lock("k", timeout=0):
        assert lock.is_active("k")


async def test_a_hold_is_lost_when_an_outage_outlasts_its_lease():
    backend = FlakyBackend(lease=2)
    lock = KeyedLock(name="lock", backend=backend)

    async def work():
        backend.disconnect()
        await asyncio.sleep(10)

    with pytest.raises(HoldLost):
        await lock.run("k", work)
    assert now() == 2
