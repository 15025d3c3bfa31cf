"""`within=` and `fallback=` for threads."""

import threading

import pytest

import keyedlock
from keyedlock import AcquireTimeout, Deadlock, Reservoir, Retry
from keyedlock.blocking import KeyedLock, Limiter, Semaphore
from tests.support.backends import on_servers


def test_a_thread_takes_both_levels(where, threads):
    provider = Limiter(Reservoir(10), concurrency=1, **{**where, "name": "provider"})
    callers = set()
    lock = KeyedLock(
        within=provider, outer_key=lambda key: callers.add(threading.get_ident()) or "m", **where
    )
    with lock("a", cost=4) as hold:
        assert callers == {threading.get_ident()}
        with pytest.raises(AcquireTimeout, match="'provider', key 'm'"):
            threads.submit(lock.acquire, "b", timeout=0).result()
        with pytest.raises(Deadlock):
            lock.acquire("b")
        hold.settle(9)
        assert not hold.is_fallback
    assert lock.try_acquire("a", cost=2) is None
    assert Limiter(within=provider).run("a", provider.is_active, "x", retry=Retry(2), outer_key="x")
    assert provider.active_count == lock.active_count == 0


@on_servers
def test_a_thread_falls_back(blocking_backend, proxy):
    proxy.refuse()
    backend = blocking_backend(proxy.url, unavailable_after=0.2)
    with Semaphore(5, fallback=Semaphore(1), name="n", backend=backend)() as hold:
        assert hold.is_fallback


def test_async_and_blocking_primitives_do_not_mix():
    with pytest.raises(TypeError, match=r"from keyedlock\.blocking"):
        Limiter(within=keyedlock.Semaphore(1))
    with pytest.raises(TypeError, match=r"not a keyedlock\.blocking\.Semaphore"):
        keyedlock.Limiter(within=Semaphore(1))
