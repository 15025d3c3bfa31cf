"""Tasks that wait for one another's keys in a circle."""

import asyncio
import linecache
import re

import pytest

from keyedlock import Deadlock, KeyedLock, ReadWriteLock, Semaphore
from tests.support.calls import assert_idle, hold_for
from tests.support.clock import now
from tests.support.loops import on_virtual_clock

pytestmark = [pytest.mark.anyio, on_virtual_clock]


async def nest(first, second, after=1):
    async with first:
        await asyncio.sleep(after)
        async with second:
            return now()


async def test_a_circle_is_logged_once_after_a_second_with_each_task_key_and_line(options, caplog, start):
    lock = KeyedLock(on_deadlock="log", **options)
    for delay, (first, second) in enumerate(["ab", "bc", "ca"], 1):
        start(nest(lock(first), lock(second), delay)).set_name(f"has-{first}")
    start(nest(lock("d"), lock("a"), 3.5)).set_name("bystander")
    await asyncio.sleep(3.9)
    assert not caplog.records
    await asyncio.sleep(25)
    (record,) = caplog.records
    lines = re.findall(
        r"task 'has-(.)' waits at (.+):(\d+) for .*key '(.)'.* task 'has-(.)'", record.getMessage()
    )
    assert [held + wanted + holder for held, _, _, wanted, holder in lines] == ["abb", "bcc", "caa"]
    assert {linecache.getline(file, int(line)).strip() for _, file, line, _, _ in lines} == {
        "async with second:"
    }
    assert "bystander" not in record.getMessage()


async def test_the_request_that_closed_the_circle_raises(options, caplog):
    users, orders = KeyedLock(**options), Semaphore(1)
    asks = nest(users("a"), orders("b")), nest(orders("b"), users("a"))
    first, second = await asyncio.gather(*asks, return_exceptions=True)
    assert (first, type(second), second.key) == (2, Deadlock, "a")
    assert not caplog.records
    await assert_idle(users, "a")


async def test_a_long_wait_that_somebody_can_end_is_no_circle(caplog):
    slots, lock = Semaphore(2), KeyedLock()
    asks = hold_for(slots(), 30), nest(slots(), lock("k")), nest(lock("k"), slots())
    assert await asyncio.gather(*asks) == [0, 30, 30]
    assert not caplog.records


async def test_a_circle_through_a_waiting_writer_or_an_outer_is_found():
    rw, lock = ReadWriteLock(), KeyedLock()
    asks = nest(rw.read("k"), lock("k")), hold_for(rw.write("k"), 0), nest(lock("k"), rw.read("k"), 2)
    assert type((await asyncio.gather(*asks, return_exceptions=True))[2]) is Deadlock
    inner = KeyedLock(within=Semaphore(1))
    asks = nest(inner("a"), lock("k")), nest(lock("k"), inner("b"), 2)
    assert type((await asyncio.gather(*asks, return_exceptions=True))[1]) is Deadlock


async def test_on_deadlock_is_checked():
    with pytest.raises(ValueError, match="on_deadlock must be 'log' or 'raise'"):
        KeyedLock(on_deadlock="ignore")
