"""`on_event`, and errors as values."""

import asyncio
import contextvars
import dataclasses
import pickle
import threading

import pytest

import keyedlock
from keyedlock import AcquireTimeout, Duplicate, KeyedLock, KeyedLockError, Limiter, QueueFull, Window
from keyedlock.commands import CommandQueue
from tests.support.calls import append, assert_idle, echo, forever, hold_for
from tests.support.clock import until_blocked
from tests.support.distant import DistantBackend
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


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


async def test_each_hook_of_a_sequence_hears_everything_though_one_raises(caplog):
    heard = []
    hooks = [lambda event: heard.append(("a", event.kind)), lambda event: 1 / 0]
    hooks.append(lambda event: heard.append(("b", event.kind)))
    await KeyedLock(on_event=hooks).run("k", echo)
    assert heard == [("a", "acquired"), ("b", "acquired"), ("a", "released"), ("b", "released")]
    assert caplog.text.count("on_event failed") == 2
    caplog.clear()


@pytest.mark.parametrize("kind", [KeyedLock, Limiter, keyedlock.UniqueJobs, CommandQueue])
@pytest.mark.parametrize("on_event", ["print", [print, None], (echo,), {print}])
async def test_what_is_neither_a_function_nor_a_sequence_of_them_is_refused(kind, on_event):
    kind(on_event=[print, print])
    kind(on_event=[])
    with pytest.raises(TypeError, match="on_event must be a"):
        kind(on_event=on_event)


async def test_an_event_equals_one_from_its_constructor():
    events = []
    hold = await KeyedLock(name="a", on_event=events.append).acquire("k")
    expected = keyedlock.Event("acquired", "a", "k", fencing_token=hold.fencing_token, waited=0)
    assert events == pickle.loads(pickle.dumps(events)) == [expected]


@pytest.mark.parametrize("way", ["run", "submit"])
async def test_each_event_runs_in_the_context_of_its_request(way):
    requester, heard = contextvars.ContextVar("requester", default=None), {}
    lock = KeyedLock(
        name="a",
        backend=DistantBackend(0.01),
        max_hold=5,
        max_waiters=2,
        on_event=lambda event: heard.setdefault(requester.get(), []).append(event.kind),
    )

    async def ask(who, fn, **options):
        requester.set(who)
        await getattr(lock, way)("k", fn, **options)

    asking = [ask("slow", forever), ask("hasty", echo, timeout=1), ask("next", echo), ask("extra", echo)]
    await asyncio.gather(*asking, return_exceptions=True)
    await lock.wait_all()
    assert heard == {
        "slow": ["acquired", "lost"],
        "hasty": ["queued", "abandoned"],
        "next": ["queued", "acquired", "released"],
        "extra": ["rejected"],
    }


async def test_a_burst_of_losses_is_a_few_lines_and_a_count_but_every_event(caplog):
    events = []
    lock = KeyedLock(max_hold=1, on_event=events.append)
    for key in range(1, 1001):
        await lock.acquire(key)
    await asyncio.sleep(10)
    assert sum(event.kind == "lost" for event in events) == 1000
    assert len(caplog.records) == 7
    assert "there were 1000 lost holds" in caplog.messages[-1]
    await lock.acquire("later")
    await asyncio.sleep(2)
    assert "'later'" in caplog.messages[-1]


async def test_the_holds_of_a_dead_process_are_a_few_lines_but_every_event(caplog):
    class Reaping(keyedlock.MemoryBackend):
        def keyspace(self, name, on_reaped):
            self.on_reaped = on_reaped
            return super().keyspace(name, on_reaped)

    events, backend = [], Reaping()
    await KeyedLock(name="a", backend=backend, on_event=events.append).status("k")
    for owner in ["dead:1"] * 1000 + ["dead:2"]:
        backend.on_reaped("k", keyedlock.Holder(1, 1, owner, 0))
    await asyncio.sleep(10)
    assert [event.kind for event in events] == ["reaped"] * 1001
    assert (len(caplog.records), caplog.text.count("dead:2")) == (8, 1)


@pytest.mark.parametrize("way", ["run", "submit", "single_flight", "try_acquire"])
async def test_a_timeout_in_an_outage_is_both_errors(way):
    class Unreachable(DistantBackend):
        def keyspace(self, name, on_reaped):
            keyspace = super().keyspace(name, on_reaped)
            away = {"outage": lambda self, ticket: "the server is away"}
            keyspace.__class__ = type("Away", (type(keyspace),), away)
            return keyspace

    lock = KeyedLock(name="a", backend=Unreachable(10))
    with pytest.raises(keyedlock.BackendUnavailable, match="the server is away") as caught:
        await getattr(lock, way)("k", *[echo] * (way != "try_acquire"), timeout=1)
    assert isinstance(caught.value, AcquireTimeout)
