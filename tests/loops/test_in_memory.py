"""One object across successive loops, threads and forks."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from freezegun import freeze_time

from keyedlock import Closed, HoldLost, KeyedLock, Limiter, MemoryBackend, Retry, Window
from tests.support.calls import append, assert_idle, echo, fail, forever, hold_for, spawn
from tests.support.clock import until_blocked
from tests.support.loops import REAL_LOOPS

pytestmark = pytest.mark.usefixtures("no_errors_logged")


@pytest.fixture(params=REAL_LOOPS)
def new_loop(request):
    return request.param[1]["loop_factory"]


@pytest.fixture
def run(new_loop):
    """`asyncio.run` on each kind of loop."""

    def run(coroutine):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(coroutine)

    return run


async def contend(primitive):
    await asyncio.gather(*(hold_for(primitive("k", timeout=30), 0) for _ in range(3)))
    await assert_idle(primitive)


def test_one_object_serves_one_loop_after_another(one_slot, run):
    assert one_slot.active_count == 0
    run(contend(one_slot))
    run(contend(one_slot))


def test_holds_and_closing_end_with_their_loop(lock, run):
    hold = run(lock.acquire("k"))
    assert hold.lost
    assert not lock.is_active("k")
    run(contend(lock))
    run(lock.aclose())

    async def late_release():
        async with lock("k"):
            await hold.release()
            assert len((await lock.status("k")).holders) == 1

    run(late_release())


def test_rates_carry_over_to_the_next_loop(run):
    limiter = Limiter(Window(1, per=1000))
    run(limiter.run("k", echo))
    assert run(limiter.try_acquire("k")) is None


def test_rates_do_not_carry_over_from_a_faked_clock():
    limiter = Limiter(Window(1, per=1))
    with freeze_time("2021-01-01"):
        asyncio.run(limiter.run("k", echo))
    assert asyncio.run(limiter.try_acquire("k")) is not None


@pytest.mark.parametrize("holder", ["run", "submit"])
def test_queued_work_does_not_start_while_its_loop_shuts_down(lock, run, holder):
    started = []

    async def main():
        await spawn(getattr(lock, holder)("k", forever))
        return [lock.submit("k", append, started, n) for n in range(9)]

    futures = run(main())
    assert started == []
    assert all(future.cancelled() for future in futures)


def test_a_job_between_attempts_ends_with_its_loop(run):
    async def main():
        return [await spawn(Limiter().submit("k", fail, OSError(), retry=Retry(2, delay=1000)))]

    assert run(main())[0].cancelled()


def test_no_task_outlives_the_queue(lock, run):
    async def main():
        for _ in range(2):
            await asyncio.gather(*[lock.submit("k", echo) for _ in range(3)])
        await lock.wait_all()
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert run(main()) == set()


@pytest.mark.parametrize("ask", [lambda lock: lock("k"), lambda lock: lock.many("k")], ids=["block", "many"])
def test_a_block_left_behind_by_a_closed_loop_is_harmless(lock, run, ask):
    stack = contextlib.AsyncExitStack()
    run(stack.enter_async_context(ask(lock)))

    async def main():
        await contend(lock)
        await stack.aclose()
        await contend(lock)

    run(main())


def test_a_stopped_loop_that_resumes_finds_its_requests_ended(lock, new_loop, run, caplog):
    async def start():
        return [await spawn(lock.run("k", forever)), await spawn(lock.run("k", echo)), lock.submit("k", echo)]

    with contextlib.closing(new_loop()) as stopped:
        requests = stopped.run_until_complete(start())
        run(contend(lock))
        stopped.run_until_complete(until_blocked())
    assert [type(request.exception()) for request in requests] == [HoldLost, Closed, Closed]
    assert "nobody is awaiting it" in caplog.text
    caplog.clear()
    run(contend(lock))


def test_a_second_running_loop_is_refused(lock, run):
    async def main():
        async with lock("k") as hold:
            with ThreadPoolExecutor() as thread:
                for intrusion in (lock.run("other", echo), hold.release(), lock.wait_all()):
                    with pytest.raises(RuntimeError, match=r"keyedlock\.blocking"):
                        thread.submit(run, intrusion).result()
            assert (lock.active_keys, hold.lost) == ({"k"}, False)
        await contend(lock)

    run(main())


def test_a_shared_backend_refuses_a_second_running_loop(run):
    backend = MemoryBackend()
    here, there = KeyedLock(name="a", backend=backend), KeyedLock(name="a", backend=backend)

    async def main():
        async with here("k"):
            with ThreadPoolExecutor() as thread, pytest.raises(RuntimeError, match=r"keyedlock\.blocking"):
                thread.submit(run, there.run("k", echo)).result()

    run(main())


FORK = """
import asyncio, os
from keyedlock import KeyedLock, MemoryBackend

async def child(lock, hold):
    assert hold.lost and not lock.active_keys
    async with lock("k", timeout=0):
        await hold.release()
        assert (await lock.status("k")).waiting == 0
    await lock.wait_all(timeout=0)

async def main(lock):
    async with lock("k") as hold:
        waiter = lock.submit("k", asyncio.sleep, 0, "parent")
        if not (pid := os.fork()):
            asyncio.run(child(lock, hold))
            print("child", flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        assert not hold.lost
    print(await waiter, flush=True)

asyncio.run(main(KeyedLock()))
asyncio.run(main(KeyedLock(name="a", backend=MemoryBackend())))
"""


def test_a_forked_child_starts_with_no_holds():
    done = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == (["child", "parent"] * 2, "")


def test_a_loop_that_moved_to_another_thread_is_not_mistaken_for_the_running_one(lock, new_loop, run):
    async def hold_while_the_first_thread_asks():
        async with lock("k") as hold:
            holding.set()
            asked.wait()
            return hold.lost

    holding, asked = threading.Event(), threading.Event()
    with contextlib.closing(new_loop()) as loop, ThreadPoolExecutor() as thread:
        loop.run_until_complete(contend(lock))
        was_lost = thread.submit(loop.run_until_complete, hold_while_the_first_thread_asks())
        holding.wait()
        try:
            with pytest.raises(RuntimeError, match=r"keyedlock\.blocking"):
                run(lock.run("other", echo))
        finally:
            asked.set()
        assert was_lost.result() is False
