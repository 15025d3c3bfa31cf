"""Limits within limits, in memory and across a pretended network."""

import asyncio
import collections
import contextvars
import gc
import weakref

import pytest

from keyedlock import (
    GLOBAL,
    AcquireTimeout,
    Bucket,
    Closed,
    Deadlock,
    HoldLost,
    KeyedLock,
    Limiter,
    MemoryBackend,
    NeverFits,
    QueueFull,
    Reservoir,
    Retry,
    Semaphore,
    Window,
)
from tests.support.calls import append, assert_idle, clock, echo, forever, hold_for, spawn
from tests.support.clock import now, until_blocked
from tests.support.distant import DistantBackend, DistantWithLimits
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


@pytest.fixture(params=["private", "shared", "distant"])
def on(request):
    """`on(name)` gives the arguments that put a primitive on a backend."""
    make = {"private": lambda: None, "shared": MemoryBackend, "distant": lambda: DistantWithLimits(0.001)}
    return lambda name: {"name": name, "backend": make[request.param]()}


async def left(limiter, key=GLOBAL):
    await asyncio.sleep(0.01)
    return [rate.remaining for rate in (await limiter.usage(key)).rates]


async def work(log, value, seconds=1):
    log.append(value)
    await asyncio.sleep(seconds)


async def test_what_the_outer_refuses_costs_the_tenant_nothing(on):
    provider = Limiter(Window(20, per=60), **on("provider"))
    tenants = Limiter(Reservoir(100), Window(100, per=60, per_call=True), within=provider, **on("tenants"))
    results = await asyncio.gather(
        *(tenants.run("a", echo, timeout=0) for _ in range(100)), return_exceptions=True
    )
    refused = [each for each in results if each is not None]
    assert len(refused) == 80
    assert {(type(error), error.name, error.key) for error in refused} == {
        (AcquireTimeout, "provider", GLOBAL)
    }
    assert refused[-1].retry_after == pytest.approx(60, abs=1)
    assert await left(tenants, "a") == [80, 80]
    await assert_idle(tenants, "a")
    await assert_idle(provider, GLOBAL)


async def test_a_pause_of_the_outer_does_not_bunch_up_a_tenants_starts(on):
    provider = Limiter(**on("provider"))
    tenants = Limiter(Window(10, per=1), within=provider, **on("tenants"))
    await provider.pause(GLOBAL, 4)
    starts = await asyncio.gather(*(tenants.submit("a", clock) for _ in range(50)))
    assert starts == sorted(starts)
    assert starts[0] >= 4
    assert max(sum(t <= other < t + 0.99 for other in starts) for t in starts) <= 11


async def test_a_request_that_waits_for_its_own_key_takes_nothing_of_the_outer(on):
    provider = Limiter(Window(10, per=60), concurrency=2, **on("provider"))
    tenants = Limiter(Window(1, per=60), within=provider, **on("tenants"))
    waiting = [tenants.submit("a", echo) for _ in range(30)]
    assert await tenants.run("b", clock) < 0.01
    assert await left(provider) == [8]
    assert (await tenants.status("a")).waiting == 29
    for each in waiting:
        each.cancel()


async def test_a_newcomer_does_not_wait_for_another_keys_backlog(on):
    tenants = Limiter(within=Semaphore(4, **on("provider")), **on("tenants"))
    backlog = [tenants.submit("busy", asyncio.sleep, 1) for _ in range(2000)]
    await asyncio.sleep(0.5)
    assert await tenants.run("new", clock) < 1.1
    for each in backlog:
        each.cancel()


async def test_busy_keys_get_turns_by_their_shares_and_keep_their_order(on):
    tenants, log = Limiter(within=Semaphore(3, **on("provider")), share=int, **on("tenants")), []
    jobs = [tenants.submit(key, work, log, (key, n)) for key in (1, 2, 3) for n in range(200)]
    await asyncio.gather(*jobs)
    turns = collections.Counter(key for key, _ in log[12:252])
    assert [turns[key] for key in (1, 2, 3)] == pytest.approx([40, 80, 120], abs=3)
    for key in 1, 2, 3:
        assert [n for k, n in log if k == key] == list(range(200))


async def test_round_trips_do_not_cap_one_busy_key():
    provider = Semaphore(100, name="provider", backend=DistantBackend(0.05))
    tenants = Limiter(within=provider, name="tenants", backend=DistantBackend(0.05))
    await asyncio.gather(*(tenants.submit("a", asyncio.sleep, 5) for _ in range(1000)))
    assert now() < 50 / 0.85


async def test_an_outer_that_is_slow_to_answer_does_not_bunch_up_starts():
    provider = Limiter(name="provider", backend=DistantBackend(3))
    tenants = Limiter(Window(2, per=1), within=provider)
    starts = await asyncio.gather(*(tenants.submit("a", clock) for _ in range(8)))
    assert max(sum(t <= other < t + 1 for other in starts) for t in starts) <= 3


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_giving_up_at_any_point_spends_nothing(on, how):
    provider = Limiter(Reservoir(100), concurrency=1, **on("provider"))
    tenants = Limiter(Reservoir(100), within=provider, **on("tenants"))
    hold = await provider.acquire(cost=0)
    timeout = 1 if how == "timeout" else None
    tasks = [await spawn(tenants.acquire("a", cost=7, timeout=timeout)) for _ in range(3)]
    await asyncio.sleep(2)
    for task in tasks:
        task.cancel()
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert [getattr(error, "name", None) for error in errors] == [timeout and "provider"] * 3
    await hold.release()
    assert await left(tenants, "a") == await left(provider) == [100]
    await assert_idle(tenants, "a")


async def test_a_request_cancelled_as_it_is_granted_spends_nothing():
    provider = Limiter(Reservoir(10), concurrency=1)
    tenants = Limiter(Reservoir(10), within=provider)
    hold = await provider.acquire(cost=0)
    task = await spawn(tenants.acquire("a"))
    await hold.release()
    task.cancel()
    assert await left(tenants, "a") == await left(provider) == [10]
    await assert_idle(provider, GLOBAL)


async def test_an_error_names_the_level_that_refused(on):
    window = Window(1, per=60)
    provider = Limiter(Bucket(5, per=1), **on("provider"))
    tenants = Limiter(window, within=provider, **on("tenants"))
    await tenants.run("a", echo)
    for timeout in 0, 1:
        with pytest.raises(AcquireTimeout, match="'tenants', key 'a'") as caught:
            await tenants.run("a", echo, timeout=timeout)
        assert caught.value.retry_after > 50
        assert caught.value.rate == window
    with pytest.raises(NeverFits, match="'provider', key GLOBAL"):
        Limiter(within=provider)("a", cost=6)


async def test_every_way_of_asking_takes_both(on):
    provider = Semaphore(1, **on("provider"))
    lock = KeyedLock(within=provider, **on("users"))

    async def is_taken():
        return provider.is_active() and lock.is_active("a") and await provider.try_acquire() is None

    async with lock("a"):
        assert await is_taken()
        assert await lock.try_acquire("b") is None
    async with lock.many("a", "b", "c"):
        assert await is_taken()
    for acquire in lock.acquire, lock.try_acquire:
        hold = await acquire("a")
        assert await is_taken()
        await hold.release()
    for ask in lock.run, lock.submit, lock.single_flight:
        assert await ask("a", is_taken)
    assert await lock.guard(key=lambda: "a")(is_taken)()
    await lock.wait_all()
    await assert_idle(provider, GLOBAL)


async def test_callers_of_many_cannot_deadlock_on_the_outer(on):
    provider = Semaphore(1, **on("provider"))
    lock = KeyedLock(within=provider, outer_key=lambda key: key % 2 + 1, **on("users"))
    await asyncio.gather(*(hold_for(lock.many(*keys), 1) for keys in [(1, 2), (4, 5), (6, 7, 8), (2, 1)]))
    assert now() == pytest.approx(4, abs=0.1)


async def test_many_takes_each_key_of_the_outermost_level_once(on):
    account = Limiter(Reservoir(10), concurrency=1, **on("account"))
    provider = Semaphore(1, within=account, **on("provider"))
    lock = KeyedLock(within=provider, outer_key=lambda key: key % 3 + 1, **on("users"))
    callers = [(1, 2), (4, 5), (6, 7, 8), (2, 1), (9,)]
    await asyncio.gather(*(hold_for(lock.many(*keys, timeout=60), 1) for keys in callers))
    assert now() == pytest.approx(5, abs=0.1)
    assert await left(account) == [5]


async def test_callers_of_many_cannot_deadlock_on_the_outermost_level(on):
    regions = Semaphore(1, **on("regions"))
    region_of = {1: "east", 2: "west", 3: "west", 4: "east"}
    provider = Semaphore(1, within=regions, outer_key=region_of.get, **on("provider"))
    lock = KeyedLock(within=provider, outer_key=int, **on("users"))
    async with regions.many("east", "west"):
        callers = [await spawn(hold_for(lock.many(*keys, timeout=60), 1)) for keys in [(1, 2), (3, 4)]]
        await asyncio.sleep(1)
    await asyncio.gather(*callers)
    assert now() == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("keys", ["ab", "bc"])
async def test_many_takes_the_outer_for_just_the_keys_that_it_does_not_enter_again(on, keys):
    provider = Limiter(Reservoir(10), **on("provider"))
    lock = KeyedLock(within=provider, outer_key=str.upper, reentrant=True, **on("users"))
    async with lock("b"), lock.many(*keys):
        assert [await left(provider, key) for key in keys.upper()] == [[9], [9]]


async def test_options_apply_at_each_level_that_knows_them(on):
    account = Limiter(Reservoir(1000), **on("account"))
    provider = Limiter(Reservoir(100), concurrency=5, within=account, **on("provider"))
    lock = KeyedLock(within=provider, outer_key=str.upper, **on("users"))
    async with lock("a", weight=3, cost=10) as hold:
        assert [holder.weight for holder in (await provider.status("A")).holders] == [3]
        assert [holder.weight for holder in (await lock.status("a")).holders] == [1]
    await hold.settle(4)
    await lock.run("a", echo, cost=2, outer_key="small")
    assert [await left(provider, "A"), await left(provider, "small"), await left(account)] == [
        [96],
        [98],
        [994],
    ]
    with pytest.raises(TypeError, match="no option 'cost'"):
        KeyedLock(within=Semaphore(1))("a", cost=1)
    with pytest.raises(TypeError, match="no option 'outer_key'"):
        KeyedLock()("a", outer_key="b")


async def test_settle_corrects_both_levels(on):
    provider = Limiter(Reservoir(100), **on("provider"))
    tenants = Limiter(Window(50, per=60), within=provider, **on("tenants"))
    async with tenants("a", cost=30) as hold:
        await hold.settle(12)
    assert [await left(tenants, "a"), await left(provider)] == [[38], [88]]
    with pytest.raises(RuntimeError, match="already settled"):
        await hold.settle(1)


async def test_priority_overtakes_the_keys_own_backlog_and_other_keys(on):
    tenants, log = Limiter(concurrency=2, within=Semaphore(1, **on("provider")), **on("tenants")), []
    jobs = [tenants.submit(key, work, log, key) for key in "aabab"]
    await asyncio.sleep(0.5)
    await asyncio.gather(tenants.submit("a", work, log, "urgent", priority=-1), *jobs)
    assert log[:2] == ["a", "urgent"]


@pytest.mark.parametrize("level", ["provider", "tenants"])
async def test_the_hold_is_lost_if_either_is_and_the_other_lasts_until_the_work_ends(on, level):
    limit = {level: 5}
    provider = Semaphore(1, max_hold=limit.get("provider"), **on("provider"))
    tenants = Semaphore(1, max_hold=limit.get("tenants"), within=provider, **on("tenants"))
    with pytest.raises(HoldLost, match=level):
        await tenants.run("a", forever)
    assert asyncio.current_task().cancelling() == 0
    async with tenants("a", on_lost="continue") as hold:
        await asyncio.sleep(6)
        assert hold.lost
        kept = await (provider.status() if level == "tenants" else tenants.status("a"))
        assert len(kept.holders) == 1
    hold = await tenants.acquire("a")
    await asyncio.sleep(6)
    assert hold.lost
    await assert_idle(tenants, "a")
    await assert_idle(provider, GLOBAL)


async def test_the_wait_at_the_outer_does_not_count_against_max_hold(on):
    provider = Semaphore(1, **on("provider"))
    lock = KeyedLock(max_hold=2, within=provider, **on("users"))
    await spawn(hold_for(provider(), 10))
    assert await hold_for(lock("a"), 1.9) >= 10


@pytest.mark.parametrize("order", ["outer first", "inner first", "together"])
async def test_closing_both_drains_what_was_accepted(on, order):
    provider, log = Semaphore(2, **on("provider")), []
    tenants = Limiter(Window(1, per=1), within=provider, **on("tenants"))

    async def flaky():
        log.append("try")
        if log.count("try") == 1:
            raise OSError

    for n in range(40):
        tenants.submit("a", append, log, n)
    tenants.submit("b", flaky, retry=Retry(2, delay=100))
    block = await spawn(hold_for(tenants("a"), 1))
    if order == "together":
        await asyncio.gather(provider.aclose(), tenants.aclose())
    else:
        await (provider if order == "outer first" else tenants).aclose()
    assert len(log) == 42
    assert block.done()
    with pytest.raises(Closed, match="provider" if order == "outer first" else "tenants"):
        await tenants.acquire("c")


async def test_an_outer_that_closes_out_of_time_turns_away_the_whole_backlog():
    provider = Semaphore(1, name="provider")
    tenants = Limiter(within=provider)
    hold = await provider.acquire()
    tasks = [await spawn(tenants.acquire("a")) for _ in range(3)]
    with pytest.raises(TimeoutError):
        await provider.aclose(timeout=1)
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert [(type(error), error.name) for error in errors] == [(Closed, "provider")] * 3
    await hold.release()


async def test_waiting_for_an_outer_that_the_caller_fills_is_a_deadlock(on):
    provider = Semaphore(1, **on("provider"))
    tenants = Limiter(within=provider, **on("tenants"))
    async with tenants("a"):
        for wait in tenants.acquire("b"), provider.acquire(), tenants.single_flight("b", echo):
            with pytest.raises(Deadlock):
                await wait
        future = tenants.submit("b", echo, 1)
        with pytest.raises(Deadlock):
            await future
    await tenants.wait_all()


async def test_max_waiters_counts_those_who_wait_for_their_turn(on):
    provider = Semaphore(1, max_waiters=2, **on("provider"))
    tenants = Limiter(max_waiters=30, within=provider, **on("tenants"))
    results = await asyncio.gather(*(hold_for(tenants("a"), 1) for _ in range(35)), return_exceptions=True)
    assert [(type(each), each.name) for each in results[31:]] == [(QueueFull, "tenants")] * 4
    assert not any(isinstance(each, Exception) for each in results[:31])


async def test_a_long_run_of_refusals_does_not_overflow_the_stack():
    provider = Limiter(Reservoir(1))
    lock = KeyedLock(within=provider)
    hold = await lock.acquire("a")
    await provider.pause(GLOBAL, 1)
    jobs = [lock.submit("a", echo, cost=0) for _ in range(3000)]
    await hold.release()
    assert await asyncio.gather(*jobs) == [None] * 3000


async def test_a_new_answer_reaches_the_outer_past_a_backlog_and_stays():
    slots, running = 8, []
    provider = Semaphore(lambda key: slots)
    tenants = Limiter(within=provider)

    async def count():
        running.append((now(), len((await provider.status()).holders)))
        await asyncio.sleep(1)

    jobs = [tenants.submit("a", count) for _ in range(50)]
    await asyncio.sleep(0.5)
    slots = 2
    await asyncio.gather(tenants.submit("a", count), *jobs)
    assert max(n for at, n in running if at > 0.5) == 2


async def test_each_level_tells_its_events_in_the_requesters_context():
    who, seen = contextvars.ContextVar("who"), []

    def note(event):
        seen.append((who.get(), event.name, event.kind))

    lock = KeyedLock(name="in", on_event=note, within=Semaphore(1, name="out", on_event=note))

    async def ask(name, key):
        who.set(name)
        await hold_for(lock(key), 1)

    await asyncio.gather(ask("first", "a"), ask("second", "a"), ask("third", "b"))
    kinds = collections.defaultdict(list)
    for name, level, kind in seen:
        kinds[name, level].append(kind)
    assert kinds["first", "in"] == kinds["first", "out"] == ["acquired", "released"]
    for who_and_level in ("second", "in"), ("second", "out"), ("third", "in"), ("third", "out"):
        assert kinds[who_and_level] == ["queued", "acquired", "released"]


async def test_nothing_of_a_request_waits_for_the_garbage_collector():
    class Key:
        pass

    tenants, key = Limiter(within=Semaphore(1)), Key()
    gone = weakref.ref(key)
    gc.disable()
    try:
        await asyncio.gather(*[hold_for(tenants(key), 1) for _ in range(3)])
        del key
        await until_blocked()
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"within": KeyedLock()}, TypeError, "within must be a keyedlock.Semaphore or"),
        ({"within": 5}, TypeError, "within must be"),
        ({"share": 2}, ValueError, "need a within="),
        ({"outer_key": str}, ValueError, "need a within="),
        ({"within": Semaphore(1), "outer_key": "a"}, TypeError, "function of the key"),
        ({"within": Semaphore(1), "outer_key": echo}, TypeError, "plain function"),
        ({"within": Semaphore(1), "outer_key": lambda key: None}, ValueError, "key of the outer"),
        ({"within": Semaphore(1), "share": 0}, ValueError, "share"),
        ({"within": Semaphore(1), "share": lambda key: 1.5}, TypeError, "key 'a': share"),
        ({"fallback": KeyedLock()}, TypeError, "fallback must be"),
        ({"fallback": Limiter(name="n", backend=DistantBackend(1))}, ValueError, "in memory"),
    ],
)
async def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        Limiter(**arguments)("a")


async def test_a_block_on_free_keys_is_like_any_other_once_others_come(on):
    provider = Limiter(Reservoir(3), concurrency=1, **on("provider"))
    tenants = Limiter(Reservoir(10), concurrency=1, within=provider, **on("tenants"))
    starts = await asyncio.gather(
        hold_for(tenants("a"), 1), hold_for(tenants("a"), 1), hold_for(provider(), 1)
    )
    assert sorted(starts) == pytest.approx([0, 1, 2], abs=0.05)
    with pytest.raises(AcquireTimeout, match="provider"):
        await hold_for(tenants("a", timeout=0), 1)
    assert await left(tenants, "a") == [8]
    async with tenants("a", cost=0) as hold:
        await hold.release()
        assert not provider.is_active()
    await assert_idle(tenants, "a")


async def test_a_keys_order_holds_across_outer_keys(on):
    provider, log = Semaphore(1, **on("provider")), []
    tenants = Limiter(within=provider, **on("tenants"))
    await spawn(hold_for(provider("full"), 1))
    await asyncio.gather(*(tenants.submit("a", append, log, key, outer_key=key) for key in ["full", "free"]))
    assert log == ["full", "free"]


async def test_one_busy_key_refills_the_slots_that_it_frees_without_delay():
    provider = Semaphore(16, name="provider", backend=DistantBackend(0.002))
    tenants = Limiter(within=provider, name="tenants", backend=DistantBackend(0.002))
    await asyncio.gather(*(tenants.submit("a", asyncio.sleep, 0.05) for _ in range(16 * 40)))
    assert now() < 40 * 0.05 / 0.9
