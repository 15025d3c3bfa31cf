"""`on_event`, and errors as values."""

import asyncio
import dataclasses
import pickle
import threading

import pytest

import keyedlock
from keyedlock import AcquireTimeout, Duplicate, KeyedLock, KeyedLockError, Limiter, QueueFull, Window
from tests.primitives.helpers import append, assert_idle, echo, forever, hold_for
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = on_virtual_clock


async def test_events_carry_exact_times_and_errors():
    events = []
    lock = KeyedLock(name="users", max_waiters=2, on_event=events.append)
    requests = [hold_for(lock("k", timeout=timeout), 3) for timeout in (None, None, 1, None)]
    await asyncio.gather(*requests, return_exceptions=True)
    assert [(e.kind, e.waited, e.held, e.error and type(e.error)) for e in events] == [
        ("acquired", 0, None, None),
        ("queued", None, None, None),
        ("queued", None, None, None),
        ("rejected", None, None, QueueFull),
        ("abandoned", 1, None, AcquireTimeout),
        ("released", None, 3, None),
        ("acquired", 3, None, None),
        ("released", None, 3, None),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].key = "other"


@pytest.mark.parametrize("error", [OSError, asyncio.CancelledError])
async def test_a_hook_that_raises_is_logged_and_changes_nothing(error, caplog):
    def hook(event):
        raise error

    lock = KeyedLock(on_event=hook)
    assert await asyncio.gather(hold_for(lock("k"), 1), hold_for(lock("k"), 1)) == [0, 1]
    await assert_idle(lock)
    assert caplog.text.count("on_event failed") == 5
    caplog.clear()


@pytest.mark.parametrize("kind", ["queued", "acquired", "released"])
async def test_a_hook_may_submit(kind):
    order, extra = [], []

    def hook(event):
        if event.kind == kind and not extra:
            extra.append(lock.submit("k", append, order, "hook"))

    lock = KeyedLock(on_event=hook)
    await asyncio.gather(lock.submit("k", append, order, 1), lock.submit("k", append, order, 2))
    await extra[0]
    assert order == [1, 2, "hook"]
    await assert_idle(lock)


@pytest.mark.parametrize("method", ["run", "submit"])
@pytest.mark.parametrize("kind", ["queued", "acquired"])
async def test_a_hook_may_cancel_the_job_that_it_hears_of(kind, method):
    limiter = Limiter(on_event=lambda event: event.kind == kind and limiter.cancel("k", "a"))
    await limiter.pause("k", 1)
    job = getattr(limiter, method)("k", forever, job_id="a")
    [outcome] = await asyncio.gather(job, return_exceptions=True)
    assert isinstance(outcome, asyncio.CancelledError | keyedlock.ExecutionCancelled)
    await until_blocked()
    await assert_idle(limiter)


async def test_real_errors_name_their_cause_and_survive_pickling():
    limiter = Limiter(Window(1, per=9), name="api", max_waiters=1)
    await limiter.run("k", echo)
    waiter = limiter.submit("k", echo, job_id="a")
    requests = [limiter.run("k", echo, **options) for options in ({"timeout": 0}, {}, {"job_id": "a"})]
    errors = await asyncio.gather(*requests, return_exceptions=True)
    copies = pickle.loads(pickle.dumps(errors))
    assert [type(copy) for copy in copies] == [AcquireTimeout, QueueFull, Duplicate]
    assert (copies[0].retry_after, copies[1].retry_after, copies[2].job_id) == (9, 9, "a")
    assert isinstance(copies[0], TimeoutError)
    for copy in copies:
        assert isinstance(copy, KeyedLockError)
        assert (copy.name, copy.key) == ("api", "k")
        assert str(copy).startswith("Limiter 'api', key 'k': ")
    await waiter


async def test_an_error_can_be_pickled_though_its_key_cannot():
    lock, key = KeyedLock(), threading.Lock()
    await lock.acquire(key)
    with pytest.raises(AcquireTimeout) as caught:
        await lock.acquire(key, timeout=0)
    assert pickle.loads(pickle.dumps(caught.value)).key == repr(key)
