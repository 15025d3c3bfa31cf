"""The background loop outlasts a faked clock, and is replaced if it fails."""

import asyncio
import subprocess
import sys
import threading

import pytest
from freezegun import freeze_time

from keyedlock import AcquireTimeout, Closed, Window
from keyedlock.blocking import KeyedLock, Limiter, Semaphore
from tests.support.threads import until_waiting
from tests.support.waiting import PATIENCE, eventually_sync


def test_a_faked_clock_leaves_no_debt(where):
    limiter = Limiter(Window(15, per=60), **where)
    with freeze_time("2021-01-01"):
        for _ in range(15):
            limiter.run("k", int)
    with pytest.raises(AcquireTimeout) as caught:
        limiter.acquire("k", timeout=0)
    assert 0 < caught.value.retry_after <= 60


FIRST_USE_WHILE_FROZEN = """
from freezegun import freeze_time

with freeze_time("2021-01-01"):
    from keyedlock import Window
    from keyedlock.blocking import Limiter

    limiter = Limiter(Window(1, per=0.01))
    limiter.run("k", int)
    limiter.run("k", int)
limiter.run("k", int)
"""


def test_it_may_be_imported_and_started_while_the_clock_is_frozen():
    subprocess.run([sys.executable, "-c", FIRST_USE_WHILE_FROZEN], check=True, timeout=PATIENCE)


def test_a_hold_and_a_timeout_outlast_a_faked_clock(where, threads):
    lock = KeyedLock(max_hold=600, **where)
    with lock("k") as hold, freeze_time("2021-01-01"):
        assert isinstance(threads.submit(lock.acquire, "k", timeout=0.01).exception(PATIENCE), AcquireTimeout)
        assert not hold.lost


def test_limits_that_were_given_under_a_faked_clock_can_be_replaced(where):
    slots = {"k": 1}
    semaphore = Semaphore(slots.get, **where)
    with freeze_time("2021-01-01"):
        hold = semaphore.acquire("k")
        assert semaphore.try_acquire("k") is None
    slots["k"] = 2
    semaphore.acquire("k", timeout=0).release()
    hold.release()


@pytest.mark.parametrize("moment", ["in a call", "in a callback", "by stopping"])
def test_a_loop_that_fails_is_replaced_and_the_error_logged(where, threads, caplog, moment):
    def on_event(event):
        if event.key == "fatal" and event.kind == "acquired":
            loop = asyncio.get_running_loop()
            if moment == "in a call":
                sys.exit("the real error")
            loop.stop() if moment == "by stopping" else loop.call_soon(sys.exit, "the real error")

    lock = KeyedLock(on_event=on_event, **where)
    hold, waiter = lock.acquire("k"), threads.submit(lock.acquire, "k")
    until_waiting(lock, "k")
    threads.submit(lock.acquire, "fatal").exception(PATIENCE)

    error = waiter.exception(PATIENCE)
    assert isinstance(error, Closed)
    assert "background loop failed" in str(error)
    assert ("stopped" if moment == "by stopping" else "the real error") in str(error.__cause__)
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == [error.__cause__]
    lock.run("k", int, timeout=PATIENCE)
    assert hold.lost
    hold.release()
    eventually_sync(lambda: [thread.name for thread in threading.enumerate()].count("keyedlock") == 1)


def test_an_unusual_error_from_on_event_reaches_the_caller():
    lock = KeyedLock(on_event=lambda event: event.kind == "acquired" and pytest.fail("the real error"))
    with pytest.raises(pytest.fail.Exception, match="the real error"):
        lock.acquire("k")
    assert not lock.active_keys
