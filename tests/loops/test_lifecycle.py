"""Loops that come and go, forks, closing, and not closing."""

import asyncio
import gc
import time

import pytest
import uvloop

from keyedlock import Closed, HoldLost, KeyedLock, Limiter
from tests.postgres.helpers import until_listening
from tests.redis.helpers import until_subscribed
from tests.support import programs
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.loops import on_every_loop
from tests.support.remote import NO_RENEWAL, SLACK, hand_over, soon, until_waiting
from tests.support.waiting import eventually, eventually_sync

pytestmark = on_servers


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("ending", ["nothing", "closed", "closing"])
def test_one_backend_serves_one_loop_after_another(store, proxy, caplog, run, ending):
    backend = store.backend(proxy.url, lease=NO_RENEWAL)
    lock = KeyedLock(name="n", backend=backend)

    async def main():
        assert await soon(asyncio.gather(*(lock.run("k", echo, n) for n in range(3)))) == [0, 1, 2]
        await lock.acquire("k")
        if ending == "closed":
            await backend.aclose()
        elif ending == "closing":
            return asyncio.ensure_future(backend.aclose())
        return None

    for _ in range(3):
        run(main())
        eventually_sync(lambda: proxy.connections() == 0)
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]


@pytest.mark.parametrize("turns", range(0, 40, 3))
def test_a_loop_may_end_at_any_moment(store, caplog, turns):
    lock = KeyedLock(name="n", backend=store.backend(lease=NO_RENEWAL))

    async def main():
        await lock.acquire("k", timeout=10)
        for key in ("k", "other"):
            lock.submit(key, asyncio.Event().wait)
        for _ in range(turns):
            await asyncio.sleep(0)

    for _ in range(2):
        asyncio.run(main())
    asyncio.run(lock.run("other", echo, timeout=10))
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]


@on_every_loop
async def test_every_kind_of_loop(anyio_backend, new_lock, proxy):
    first, second = (new_lock(proxy.url, lease=NO_RENEWAL) for _ in range(2))
    await hand_over(first, second)
    proxy.cut()
    await hand_over(second, first)


async def test_exit_without_closing_frees_everything_quietly(spawn, new_lock, url, prefix):
    child = spawn(programs.exit_without_closing, url, prefix, NO_RENEWAL)
    await child.receive()
    child.send("go")
    returned_at = await child.result()
    assert time.time() - returned_at < 2 * SLACK
    assert "Warning" not in child.stderr
    assert "Traceback" not in child.stderr
    never_ran, lost = child.stderr.splitlines()
    assert "2 queued jobs never ran" in never_ran
    assert "key 'bare': the hold was lost" in lost
    lock = new_lock()
    for key in ("bare", "k"):
        await lock.run(key, echo, timeout=0)


@pytest.mark.parametrize("outage", ["swallow", "refuse"])
async def test_exit_during_an_outage_is_prompt(spawn, store, proxy, prefix, outage):
    child = spawn(programs.exit_without_closing, proxy.url, prefix, 3)
    await child.receive()
    getattr(proxy, outage)()
    proxy.cut()
    child.send("go")
    returned_at = await child.result()
    assert time.time() - returned_at < 2 + 2 * SLACK
    assert "Warning" not in child.stderr
    assert "Traceback" not in child.stderr


async def test_a_fork_neither_inherits_nor_disturbs_a_hold(spawn, url, prefix):
    child = spawn(programs.fork_while_holding, url, prefix)
    assert await child.result() == [0, True, "served"]
    assert child.stderr == ""


async def test_a_backend_that_is_dropped_goes_quietly(store, proxy, caplog):
    lock = KeyedLock(name="n", backend=store.backend(proxy.url, lease=1.5))
    await asyncio.gather(lock.run("k", echo), lock.run("k", echo))
    del lock

    def is_disconnected():
        gc.collect()
        return proxy.connections() == 0

    await eventually(is_disconnected, 10, interval=0.3)
    assert not [record for record in caplog.records if record.name == "asyncio"]


@pytest.mark.parametrize("outage", [None, "swallow", "refuse"])
async def test_closing_ends_holders_and_waiters(store_kind, store, connect, proxy, start, prefix, outage):
    tasks_before = asyncio.all_tasks()
    backend = connect(proxy.url, lease=NO_RENEWAL, unavailable_after=1)
    limiter = Limiter(concurrency=1, name="n", backend=backend)
    bare = await limiter.acquire("bare")
    holder = start(limiter.run("k", asyncio.Event().wait, job_id="running"))
    waiter = start(limiter.run("k", echo, job_id="queued"))
    await until_waiting(limiter, 1)
    await (until_subscribed(store.server, prefix) if store_kind == "redis" else until_listening(limiter))
    if outage:
        getattr(proxy, outage)()
        proxy.cut()
    question = start(limiter.status("k"))
    await asyncio.sleep(0)
    await soon(asyncio.gather(backend.aclose(), backend.aclose()), 1 + SLACK)
    await asyncio.wait([holder, waiter, question], timeout=SLACK)
    assert isinstance(holder.exception(), HoldLost)
    assert isinstance(waiter.exception(), Closed)
    assert question.done()
    assert bare.lost
    await bare.release()
    for request in (limiter.acquire, limiter.status):
        with pytest.raises(Closed):
            await request("k")
    await soon(limiter.wait_all())
    assert asyncio.all_tasks() <= tasks_before
    await eventually(lambda: proxy.connections() == 0)
    if not outage:
        other = Limiter(concurrency=1, name="n", backend=connect())
        await other.run("k", echo, timeout=0, job_id="running")
        await other.run("bare", echo, timeout=0)


async def test_closing_goes_on_when_its_caller_is_cancelled(connect, new_lock, proxy, start):
    backend = connect(proxy.url, lease=NO_RENEWAL)
    await KeyedLock(name="n", backend=backend).acquire("k")
    proxy.hold()
    closing = start(backend.aclose())
    await eventually(proxy.held)
    closing.cancel()
    proxy.deliver()
    await new_lock().run("k", echo, timeout=20)
    await eventually(lambda: proxy.connections() == 0)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_backend_closes_whenever_its_connecting_is_cut_short(store, run):
    async def main():
        for turns in range(25):
            backend = store.backend(lease=NO_RENEWAL)
            asking = asyncio.ensure_future(KeyedLock(name="n", backend=backend).status("k"))
            for _ in range(turns):
                await asyncio.sleep(0)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()  # As the end of a loop does.
            await asyncio.wait([asking])
            _, hung = await asyncio.wait([asyncio.ensure_future(backend.aclose())], timeout=SLACK)
            assert not hung

    run(main())
