"""One backend on several event loops at once."""

import asyncio
import contextlib
import gc
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from keyedlock import Closed, Duplicate, KeyedLock, MemoryBackend, Semaphore, UniqueJobs, blocking
from keyedlock.commands import CommandQueue
from keyedlock.testing import override_backend
from tests.support.backends import on_redis, on_servers
from tests.support.threads import until_waiting
from tests.support.waiting import PATIENCE, eventually, eventually_sync


class CountingBackend:
    """The wrapper of the manual. With `hides`, it forwards only the members of the protocol that it needs."""

    def __init__(self, inner, hides=False):
        self.inner, self.hides, self.requests = inner, hides, Counter()

    def keyspace(self, name, on_reaped):
        return CountingKeyspace(self.inner.keyspace(name, on_reaped), self)


class CountingKeyspace:
    def __init__(self, inner, backend):
        self.inner, self.backend = inner, backend

    def enter(self, ticket):
        self.inner.enter(ticket)
        self.backend.requests[ticket.key] += 1

    def __getattr__(self, method):
        if self.backend.hides and method != "leave":
            raise AttributeError(method)
        return getattr(self.inner, method)


class LoopThread:
    """An event loop that runs on a thread of its own."""

    def __init__(self):
        started = threading.Event()

        async def serve():
            self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            started.set()
            await self._stop.wait()

        self._thread = threading.Thread(target=asyncio.run, args=[serve()])
        self._thread.start()
        started.wait()

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run(self, coroutine):
        return self.start(coroutine).result(PATIENCE)

    def close(self):
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()


@pytest.fixture
def backend(store, proxy):
    return store.backend(proxy.url)


@pytest.fixture
def loops(backend):
    with contextlib.closing(LoopThread()) as first, contextlib.closing(LoopThread()) as second:
        yield first, second


async def until_queued(primitive, key):
    async def is_queued():
        return (await primitive.status(key)).waiting

    await eventually(is_queued)


def server_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("keyedlock-")}


@on_servers
class TestOnAnyServer:
    def test_running_loops_queue_together(self, backend, loops):
        first, second = loops
        lock = KeyedLock(name="n", backend=backend)
        hold = first.run(lock.acquire("k"))
        other = second.run(lock.acquire("other"))
        waiter = second.start(lock.acquire("k"))
        first.run(until_queued(lock, "k"))
        assert (lock.active_keys, lock.active_count) == ({"k", "other"}, 2)
        first.run(hold.release())
        assert waiter.result(PATIENCE).fencing_token > hold.fencing_token
        second.run(waiter.result().release())
        assert (lock.is_active("k"), lock.is_active("other")) == (False, True)
        assert not other.lost

    def test_a_loop_for_each_request_excludes_and_leaves_nothing(self, backend, proxy):
        lock, threads_before = KeyedLock(name="n", backend=backend), server_threads()
        totals, used_loops, all_running = Counter(), [], threading.Barrier(8)

        async def view(number):
            used_loops.append(weakref.ref(asyncio.get_running_loop()))
            async with lock(("own", number)):
                all_running.wait(PATIENCE)
            async with lock(key := number % 2):
                seen = totals[key]
                await lock.status(key)
                totals[key] = seen + 1

        with ThreadPoolExecutor(8) as server:
            list(server.map(lambda number: asyncio.run(view(number)), range(40)))
        assert totals == {0: 20, 1: 20}
        assert not lock.active_keys
        asyncio.run(lock.status(0))
        eventually_sync(lambda: not proxy.connections() and server_threads() <= threads_before)
        eventually_sync(lambda: gc.collect() >= 0 and not any(loop() for loop in used_loops))

    def test_closing_covers_the_calling_loop(self, backend, loops):
        first, second = loops
        lock = KeyedLock(name="n", backend=backend)
        hold = second.run(lock.acquire("k"))
        first.run(lock.wait_all())
        first.run(lock.aclose())
        first.run(backend.aclose())
        with pytest.raises(Closed):
            first.run(lock.acquire("other"))
        first.run(backend.__aenter__())
        second.run(lock.run("other", asyncio.sleep, 0))
        assert not hold.lost

    def test_a_stopped_loop_keeps_its_holds(self, backend):
        lock = KeyedLock(name="n", backend=backend)
        with asyncio.Runner() as stopped:
            hold = stopped.run(lock.acquire("k"))
            assert asyncio.run(lock.try_acquire("k")) is None
            assert not hold.lost
            asyncio.run(hold.release())
            stopped.run(lock.wait_all())
            asyncio.run(lock.run("k", asyncio.sleep, 0, timeout=0))

    def test_loops_that_are_never_closed_do_not_pile_up(self, backend):
        lock = KeyedLock(name="n", backend=backend)
        with contextlib.ExitStack() as stack:
            holds = [stack.enter_context(asyncio.Runner()).run(lock.acquire(key)) for key in range(7)]
            assert [hold.lost for hold in holds] == [True] * 2 + [False] * 5

    def test_a_hold_is_released_on_its_own_loop(self, backend, loops):
        first, second = loops
        hold = first.run(KeyedLock(name="n", backend=backend).acquire("k"))
        with pytest.raises(RuntimeError, match="Release it on that loop"):
            second.run(hold.release())
        assert not hold.lost

    def test_current_hold_is_found_while_another_loop_uses_the_lock(self, backend, loops):
        first, second = loops
        lock = KeyedLock(name="n", backend=backend)

        def in_a_thread():
            second.run(lock.status("k"))
            return lock.current_hold().key

        assert first.run(lock.run("k", asyncio.to_thread, in_a_thread)) == "k"

    def test_limits_within_limits(self, backend, loops):
        first, second = loops
        outer = Semaphore(1, name="outer", backend=backend)
        lock = KeyedLock(name="n", backend=backend, within=outer)
        hold = first.run(lock.acquire("a"))
        assert second.run(lock.try_acquire("b")) is None
        first.run(hold.release())
        second.run(lock.run("b", asyncio.sleep, 0))

    @pytest.mark.parametrize("option", ["within", "fallback"])
    def test_a_part_in_memory_refuses_a_second_loop_at_once(self, backend, loops, option):
        first, second = loops
        slots = Semaphore(1, name="n", backend=backend, **{option: Semaphore(5)})
        hold = first.run(slots.acquire("k"))
        with pytest.raises(RuntimeError, match="another running event loop"):
            second.run(slots.acquire("k"))
        assert first.run(slots.status("k")).waiting == 0
        first.run(hold.release())
        assert not slots.active_keys

    def test_unique_jobs(self, backend, loops):
        first, second = loops
        unique = UniqueJobs(name="n", backend=backend)
        first.run(unique.claim("k", "a"))
        with pytest.raises(Duplicate):
            second.run(unique.claim("k", "b"))
        second.run(unique.release("k", "a"))
        first.run(unique.claim("k", "b"))

    def test_a_forwarding_wrapper_serves_loops_and_threads(self, backend, loops, proxy):
        wrapper = CountingBackend(backend)
        lock, sync_lock = KeyedLock(name="n", backend=wrapper), blocking.KeyedLock(name="n", backend=wrapper)
        with sync_lock("k"):
            assert [loop.run(lock.try_acquire("k")) for loop in loops] == [None, None]
        assert wrapper.requests == {"k": 3}
        for loop in loops:
            loop.run(backend.aclose())
        blocking.close(wrapper)
        eventually_sync(lambda: not proxy.connections())

    def test_an_unknown_backend_serves_one_loop_at_a_time(self, backend, loops):
        first, second = loops
        lock = KeyedLock(name="n", backend=CountingBackend(backend, hides=True))
        first.run(lock.acquire("a"))
        with pytest.raises(RuntimeError, match="another running event loop"):
            second.run(lock.acquire("b"))

    def test_an_override_ends_each_state_on_its_own_loop(self, backend, loops):
        lock = KeyedLock(name="n", backend=backend)
        holds, waiters = [], []
        for key, loop in enumerate(loops):
            loop.loop.set_debug(True)  # It then refuses calls from another thread.
            holds.append(loop.run(lock.acquire(key)))
            waiters.append(loop.start(lock.acquire(key)))
            loop.run(until_queued(lock, key))
        with override_backend(backend, MemoryBackend()):
            assert [type(waiter.exception(PATIENCE)) for waiter in waiters] == [Closed, Closed]
            assert all(hold.lost for hold in holds)
        for key, loop in enumerate(loops):
            loop.run(lock.run(key, asyncio.sleep, 0))

    def test_closing_for_threads_releases_and_disconnects_until_the_next_use(self, backend, proxy):
        lock, threads_before = blocking.KeyedLock(name="n", backend=backend), server_threads()
        with ThreadPoolExecutor() as threads:
            for _ in range(2):
                blocking.UniqueJobs(name="n", backend=backend).claim("k", "a")
                hold = lock.acquire("k", timeout=0)
                waiter = threads.submit(lock.acquire, "k")
                until_waiting(lock, "k")
                blocking.close(backend)
                assert hold.lost
                assert isinstance(waiter.exception(PATIENCE), Closed)
                eventually_sync(lambda: not proxy.connections() and server_threads() <= threads_before)
                hold.release()

    def test_closing_for_threads_leaves_async_code_alone(self, backend, loops):
        hold = loops[0].run((lock := KeyedLock(name="n", backend=backend)).acquire("k"))
        assert blocking.KeyedLock(name="n", backend=backend).try_acquire("k") is None
        blocking.close(backend)
        assert not hold.lost
        assert loops[0].run(lock.status("k")).holders


@on_redis
def test_a_command_queue_is_served_on_one_loop_and_used_on_another(backend, loops):
    first, second = loops
    queue = CommandQueue(name="q", backend=backend)
    serving = first.start(queue.serve())
    command_id = second.run(queue.enqueue("double", 21))
    queue.handler("double")(lambda command: command.params * 2)
    assert second.run(queue.result(command_id)) == 42
    first.run(queue.aclose())
    serving.result(PATIENCE)


@on_redis
def test_closing_for_threads_ends_a_wait_for_a_result(backend, proxy):
    queue = blocking.CommandQueue(name="q", backend=backend)
    command_id = queue.enqueue("never served")
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(queue.result, command_id, PATIENCE)
        eventually_sync(lambda: proxy.connections() == 2)  # The second is its subscription.
        blocking.close(backend)
        assert isinstance(waiter.exception(), Closed)
    eventually_sync(lambda: not proxy.connections())
    assert queue.state(command_id) == "queued"


@on_servers
def test_a_freed_hold_is_reported_on_the_loop_that_freed_it(backend, loops, store):
    first, second = loops
    reported_on = []

    def on_event(event):
        if event.kind == "reaped":
            reported_on.append(asyncio.get_running_loop())

    lock = KeyedLock(name="n", backend=backend, on_event=on_event)
    first.run(lock.status("k"))
    with asyncio.Runner() as stalled:
        stalled.run(KeyedLock(name="n", backend=store.backend(lease=1)).acquire("k"))
        second.run(lock.run("k", asyncio.sleep, 0))
    first.run(asyncio.sleep(0))
    assert reported_on == [second.loop]
