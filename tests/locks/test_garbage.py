"""What is kept alive, what is let go, and what is logged when nobody listens."""

import asyncio
import gc
import weakref

import pytest

from keyedlock import (
    Bucket,
    Duplicate,
    KeyedLock,
    Limiter,
    MemoryBackend,
    Reservoir,
    Semaphore,
    UniqueJobs,
    Window,
)
from keyedlock.commands import CommandQueue
from tests.support.calls import echo, fail, forever, hold_for, spawn
from tests.support.clock import until_blocked
from tests.support.loops import on_virtual_clock

pytestmark = [on_virtual_clock, pytest.mark.usefixtures("no_errors_logged")]


class Thing:
    pass


async def test_submitted_work_needs_no_reference(lock, collect):
    gates, done = weakref.WeakSet(), []

    async def work():
        gates.add(gate := asyncio.get_running_loop().create_future())
        done.append(await gate)

    lock.submit("k", work)
    await until_blocked()
    collect()
    gates.pop().set_result(1)
    await lock.wait_all()
    assert done == [1]


async def test_only_a_failure_that_nobody_retrieves_is_logged(lock, collect, caplog):
    async def fail_later():
        await asyncio.sleep(1)
        raise OSError("deserted flight")

    asyncio.get_running_loop().set_exception_handler(None)  # The test runner's would swallow the log.
    lock.submit("k", fail, OSError("unheard"))
    await asyncio.gather(lock.submit("k", fail, OSError("retrieved")), return_exceptions=True)
    (await spawn(lock.single_flight("k", fail_later))).cancel()
    await lock.wait_all()
    await until_blocked()
    collect()
    assert sorted(str(record.exc_info[1]) for record in caplog.records) == ["deserted flight", "unheard"]
    caplog.clear()


async def test_a_failure_after_cancellation_is_logged(lock, caplog):
    async def bad_cleanup():
        try:
            await forever()
        finally:
            raise OSError("cleanup")

    (await spawn(lock.submit("k", bad_cleanup))).cancel()
    await lock.wait_all()
    assert [str(record.exc_info[1]) for record in caplog.records] == ["cleanup"]
    caplog.clear()


@pytest.mark.parametrize("max_hold", [None, 1000])
async def test_finished_work_leaves_no_key_argument_or_result(options, max_hold, collect):
    lock, things = KeyedLock(max_hold=max_hold, **options), weakref.WeakSet()

    async def use():
        key, other, value = Thing(), Thing(), Thing()
        things.update([key, other, value])
        await hold_for(lock.many(key, other), 0)
        methods = (lock.run, lock.submit, lock.single_flight)
        await asyncio.gather(*(method(key, asyncio.sleep, 1, value, timeout=1000) for method in methods))
        async with lock(key):
            lock.current_execution(key)
            lock.submit(key, echo, value).cancel()

    await use()
    await until_blocked()
    collect()
    assert not things


async def test_a_job_that_submits_its_successor_keeps_no_chain(lock, collect):
    things, alive = weakref.WeakSet(), asyncio.get_running_loop().create_future()

    async def step(left):
        things.add(key := Thing())
        if left:
            lock.submit(key, step, left - 1)
        else:
            collect()
            alive.set_result(len(things))

    lock.submit("k", step, 200)
    assert await alive < 10


@pytest.mark.parametrize("rate", [Window(2, per=5), Bucket(1, per=5), Reservoir(2, every=5)])
async def test_rate_state_is_dropped_once_it_is_as_new(rate, collect):
    limiter, key = Limiter(rate), Thing()
    await limiter.run(key, echo)
    await limiter.pause(key, 2)
    key = weakref.ref(key)
    for seconds, is_kept in [(4, True), (1.1, False)]:
        await asyncio.sleep(seconds)
        collect()
        assert (key() is not None) == is_kept


async def use_a_lock(**where):
    await KeyedLock(**where).run("k", echo)


async def use_a_rate(**where):
    await Limiter(Window(1, per=1), **where).run("k", echo, job_id=1)


async def use_a_claim(**where):
    async with UniqueJobs(**where).running("k", 1):
        pass


async def use_a_command(**where):
    queue = CommandQueue(retention=1, **where)
    await queue.cancel(await queue.enqueue("type", {}))


@pytest.mark.parametrize("use", [use_a_lock, use_a_rate, use_a_claim, use_a_command])
async def test_a_shared_backend_keeps_nothing_for_a_name_that_is_done_with(use, collect):
    backend = MemoryBackend()

    async def objects_after(names):
        for name in names:
            await use(name=str(name), backend=backend)
        await asyncio.sleep(2)
        collect()
        collect()
        return len(gc.get_objects())

    before = await objects_after(range(10))
    assert await objects_after(range(10, 310)) - before < 100


async def test_a_shared_backend_keeps_what_a_name_has_though_nobody_refers_to_it(collect):
    where = {"name": "a", "backend": MemoryBackend()}
    await KeyedLock(**where).acquire("held")
    await Limiter(Reservoir(1), **where | {"name": "b"}).run("spent", echo)
    await UniqueJobs(**where).claim("claimed", 1)
    command_id = await CommandQueue(**where).enqueue("type", {})
    await asyncio.sleep(1)
    collect()
    assert await KeyedLock(**where).try_acquire("held") is None
    assert await Limiter(Reservoir(1), **where | {"name": "b"}).try_acquire("spent") is None
    with pytest.raises(Duplicate):
        await UniqueJobs(**where).claim("claimed", 2)
    assert await CommandQueue(**where).cancel(command_id)


async def test_blocks_that_end_out_of_order_leave_nothing_behind(lock, collect):
    async def objects_after(keys, last):
        for key in keys:
            await (request := lock(key)).__aenter__()
            await last.__aexit__(None, None, None)
            last = request
        collect()
        return len(gc.get_objects()), last

    await (first := lock("first")).__aenter__()
    before, last = await objects_after(range(1, 10), first)
    after, last = await objects_after(range(10, 1000), last)
    await last.__aexit__(None, None, None)
    assert after - before < 100


@pytest.mark.parametrize(
    "options", [{}, {"reentrant": True}, {"within": Semaphore(9)}], ids=["", "again", "within"]
)
@pytest.mark.parametrize("method", ["acquire", "try_acquire"])
async def test_a_hold_that_is_dropped_unreleased_warns_and_keeps_its_key(method, options):
    lock = KeyedLock(name="orders", **options)
    with pytest.warns(ResourceWarning, match="KeyedLock 'orders', key 'k'.*never released"):
        await getattr(lock, method)("k")
    assert len((await lock.status("k")).holders) == 1


@pytest.mark.filterwarnings("error")
async def test_a_hold_that_was_released_or_lost_is_dropped_in_silence():
    lock = KeyedLock(max_hold=0.001)
    await (await lock.acquire("a")).release()
    hold = await lock.acquire("b")
    await lock.wait_all()
    assert hold.lost
    del hold
