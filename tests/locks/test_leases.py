"""A hold lasts while its lease is renewed, and no longer."""

import asyncio
import time

import pytest

from keyedlock import HoldLost
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.remote import LEASE, SLACK, soon

pytestmark = on_servers


async def test_a_blocked_loop_sees_its_loss_before_any_callback_runs(new_lock):
    lock = new_lock(lease=LEASE)

    async def stall():
        time.sleep(LEASE)
        assert lock.current_hold().lost
        await asyncio.Event().wait()

    with pytest.raises(HoldLost):
        await soon(lock.run("k", stall))
    await lock.run("k", echo, timeout=SLACK)
