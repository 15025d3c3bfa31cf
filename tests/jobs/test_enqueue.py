"""`enqueue` returns once the backend has the job's place. If it raises, the job never runs."""

import asyncio

import pytest

from keyedlock import (
    AcquireTimeout,
    BackendUnavailable,
    Closed,
    Duplicate,
    ExecutionCancelled,
    KeyedLock,
    Limiter,
    NeverFits,
    QueueFull,
    Retry,
    Semaphore,
)
from keyedlock._layers import chain
from tests.support.backends import on_servers
from tests.support.calls import append, echo
from tests.support.distant import DistantBackend
from tests.support.loops import on_every_loop
from tests.support.proxy import REQUESTS
from tests.support.remote import NO_RENEWAL, soon, unplug, until_free, until_waiting
from tests.support.waiting import eventually

PRIMITIVES = {
    "lock": lambda backend: KeyedLock(name="n", backend=backend),
    "reentrant": lambda backend: KeyedLock(name="n", backend=backend, reentrant=True),
    "semaphore": lambda backend: Semaphore(1, name="n", backend=backend),
    "live limits": lambda backend: Limiter(concurrency=lambda key: 1, name="n", backend=backend),
    "within": lambda backend: KeyedLock(
        name="n", backend=backend, within=Semaphore(2, name="outer", backend=backend)
    ),
    "fallback": lambda backend: Semaphore(1, name="n", backend=backend, fallback=Semaphore(1)),
}
each_primitive = pytest.mark.parametrize("make", PRIMITIVES.values(), ids=PRIMITIVES)


@on_servers
@pytest.mark.parametrize(("method", "expected"), [("submit", [2, 1]), ("enqueue", [1, 2])])
async def test_over_a_slow_link_only_enqueue_keeps_the_order(new_lock, proxy, start, method, expected):
    far, near, ran = new_lock(proxy.url, lease=NO_RENEWAL), new_lock(), []
    await far.run("k", echo)

    async def converse():
        first = (
            far.submit("k", append, ran, 1) if method == "submit" else await far.enqueue("k", append, ran, 1)
        )
        return first, await near.enqueue("k", append, ran, 2)

    async with near("k"):
        proxy.hold(REQUESTS)
        conversation = start(converse())
        await eventually(proxy.held)
        if method == "submit":
            await soon(conversation)
        assert (await near.status("k")).waiting == (method == "submit")
        proxy.deliver()
        jobs = await soon(conversation)
    await soon(asyncio.gather(*jobs))
    assert ran == expected


@each_primitive
async def test_jobs_of_several_processes_run_in_the_order_of_the_calls(connect, make):
    one, other, ran = make(connect()), make(connect()), []
    # More from one process than a key under `within` sends ahead by itself.
    senders = [one] * 20 + [other, one, other]
    async with one("k"):
        jobs = [await soon(sender.enqueue("k", append, ran, n)) for n, sender in enumerate(senders)]
    await soon(asyncio.gather(*jobs))
    assert ran == list(range(len(senders)))
    await until_free(one)


@each_primitive
async def test_a_free_key_gives_a_future_of_the_result(backend, make):
    assert await soon(await make(backend).enqueue("k", echo, 7)) == 7


async def test_under_within_it_takes_earlier_work_of_its_process_along(connect):
    one, other, ran = PRIMITIVES["within"](connect()), PRIMITIVES["within"](connect()), []
    async with other("k"):
        jobs = [one.submit("k", append, ran, n) for n in range(30)]
        jobs += [await one.enqueue("k", append, ran, 30), await other.enqueue("k", append, ran, 31)]
    await soon(asyncio.gather(*jobs))
    assert ran == list(range(32))


async def test_under_within_a_slow_outer_does_not_cost_it_its_place(connect, monkeypatch):
    monkeypatch.setattr(chain, "_SLOW_ANSWER", -1)
    one, other, ran = PRIMITIVES["within"](connect()), PRIMITIVES["within"](connect()), []
    async with other("k"):
        jobs = [await each.enqueue("k", append, ran, n) for n, each in enumerate([one, one, one, other])]
        jobs.append(one.submit("k", append, ran, 4))
    await soon(asyncio.gather(*jobs))
    assert ran == list(range(5))


async def test_under_within_the_answer_to_an_earlier_request_is_not_its_own(start):
    backend = DistantBackend(0)
    lock, arrivals = PRIMITIVES["within"](backend), []
    async with lock("k"):
        deliver, backend._deliver = backend._deliver, lambda: arrivals.append(None)
        lock.submit("k", echo)
        caller = start(lock.enqueue("k", echo))
        await eventually(lambda: len(arrivals) == 2)
        for _ in range(20):  # With a backlog, the first answer has every later request told to wait.
            lock.submit("k", echo)
        deliver()
        await asyncio.sleep(0)
        has_returned_early = caller.done()
        backend._deliver = deliver
        await eventually(lambda: len(arrivals) > 2)
        for _ in arrivals[1:]:
            deliver()
        await soon(caller)
    await soon(lock.wait_all())
    assert not has_returned_early


async def test_under_within_a_key_with_many_slots_does_not_wait_for_its_turn(backend):
    outer, ran = Semaphore(1, name="outer", backend=backend), []
    inner = Semaphore(5, name="n", backend=backend, within=outer)
    async with outer():
        jobs = [await soon(inner.enqueue("k", append, ran, n)) for n in range(5)]
    await soon(asyncio.gather(*jobs))
    assert ran == list(range(5))


async def test_a_refusal_is_raised_at_the_call_and_not_logged(connect, caplog):
    limiter = Limiter(concurrency=1, name="n", backend=connect(), max_waiters=1)
    other, ran = Limiter(concurrency=1, name="n", backend=connect()), []
    async with other("k"):
        taken = await other.enqueue("k", echo, job_id="job")
        with pytest.raises(Duplicate):
            await limiter.enqueue("k", append, ran, "duplicate", job_id="job")
        with pytest.raises(AcquireTimeout):
            await limiter.enqueue("k", append, ran, "impatient", timeout=0)
        accepted = await limiter.enqueue("k", append, ran, "accepted")
        with pytest.raises(QueueFull):
            await limiter.enqueue("k", append, ran, "too many")
    await soon(asyncio.gather(taken, accepted, limiter.aclose()))
    with pytest.raises(Closed):
        await limiter.enqueue("k", append, ran, "late")
    assert ran == ["accepted"]
    assert not caplog.records


async def test_a_timeout_that_passes_in_the_queue_goes_to_the_future(backend):
    lock = KeyedLock(name="n", backend=backend)
    hold = await lock.acquire("k")
    job = await lock.enqueue("k", echo, timeout=1)
    with pytest.raises(AcquireTimeout):
        await soon(job)
    await hold.release()


async def test_a_job_is_retried(backend):
    errors = [OSError()]

    async def flaky():
        if errors:
            raise errors.pop()
        return "done"

    limiter = Limiter(concurrency=1, name="n", backend=backend)
    assert await soon(await limiter.enqueue("k", flaky, job_id="job", retry=Retry(2, delay=0))) == "done"


@on_every_loop
@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_caller_that_is_cancelled_as_the_key_is_granted_runs_nothing(start, cancel_first):
    backend = DistantBackend(0)
    lock, ran, deliver = KeyedLock(name="n", backend=backend), [], backend._deliver

    def deliver_and_cancel():
        backend._deliver = deliver
        for step in (caller.cancel, deliver) if cancel_first else (deliver, caller.cancel):
            step()

    backend._deliver = deliver_and_cancel
    caller = start(lock.enqueue("k", append, ran, 1))
    await asyncio.wait([caller])
    await soon(lock.aclose())
    assert caller.cancelled()
    assert not ran
    await until_free(lock)


@on_servers
@pytest.mark.parametrize("ending", ["caller cancelled", "job cancelled", "closed"])
async def test_a_job_that_ends_on_its_way_to_the_server_never_runs(connect, proxy, start, ending):
    limiter, ran = Limiter(concurrency=1, name="n", backend=connect(proxy.url, lease=NO_RENEWAL)), []
    await limiter.run("k", echo)
    proxy.hold(REQUESTS)
    caller = start(limiter.enqueue("k", append, ran, 1, job_id="job"))
    await eventually(proxy.held)
    if ending == "caller cancelled":
        caller.cancel()
        error = asyncio.CancelledError
    elif ending == "job cancelled":
        assert limiter.cancel("k", "job")
        error = ExecutionCancelled
    else:
        with pytest.raises(TimeoutError):
            await limiter.aclose(timeout=0)
        error = Closed
    with pytest.raises(error):
        await soon(caller)
    proxy.deliver()
    await soon(limiter.wait_all())
    await until_free(limiter)
    await soon(Limiter(concurrency=1, name="n", backend=connect()).run("k", append, ran, 2, job_id="job"))
    assert ran == [2]


@on_servers
async def test_closing_drains_a_job_that_is_on_its_way(new_lock, start):
    lock = new_lock()
    caller = start(lock.enqueue("k", echo, 1))
    await asyncio.sleep(0)
    await soon(lock.aclose())
    assert caller.result().result() == 1


@on_servers
@pytest.mark.parametrize("kind", ["plain", "within", "too heavy for the fallback"])
async def test_an_outage_refuses_a_new_job_and_keeps_one_that_has_its_place(connect, proxy, kind):
    backend, ran = connect(proxy.url, unavailable_after=1), []
    slots = 1 if kind == "within" else 2
    links = {"plain": {}, "within": {"within": Semaphore(1)}}.get(kind, {"fallback": Semaphore(1)})
    semaphore = Semaphore(slots, name="n", backend=backend, **links)
    other = Semaphore(slots, name="n", backend=connect())
    async with other("k"):
        accepted = await semaphore.enqueue("k", append, ran, "accepted", weight=slots)
        unplug(proxy)
        with pytest.raises(NeverFits if "fallback" in links else BackendUnavailable):
            await soon(semaphore.enqueue("k", append, ran, "refused", weight=slots))
        proxy.heal()
        await until_waiting(other, 1)
    await soon(accepted)
    await soon(semaphore.wait_all())
    assert ran == ["accepted"]


@on_servers
async def test_in_an_outage_it_takes_a_place_at_the_fallback(connect, proxy):
    semaphore = PRIMITIVES["fallback"](connect(proxy.url, unavailable_after=0.2))
    unplug(proxy)
    async with semaphore("k") as hold:
        assert hold.is_fallback
        job = await soon(semaphore.enqueue("k", echo, 1))
    assert await soon(job) == 1
