"""Whole programs, each run as `python -m tests.blocking.programs NAME URL PREFIX`."""

import atexit
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
import warnings

from keyedlock import Duplicate, Retry
from keyedlock.blocking import KeyedLock, Limiter, UniqueJobs
from keyedlock.blocking._portal import existing_portal
from tests.support.programs import backend_at
from tests.support.threads import until_waiting

NAME, URL, PREFIX = sys.argv[1:]
backend = backend_at(URL, PREFIX, lease=600)
lock = KeyedLock(name="users", backend=backend)
unique = UniqueJobs(name="reports", backend=backend)
warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)


def check_child(pid):
    assert os.waitpid(pid, 0)[1] == 0


def fork_before_and_after_use():
    if pid := os.fork():
        check_child(pid)
    else:
        sys.exit(lock.run("k", int))

    local = KeyedLock()
    unique.claim("k", "parent")
    with lock("k") as hold, local("k"):
        if pid := os.fork():
            check_child(pid)
            assert not hold.lost
            assert [holder.fencing_token for holder in lock.status("k").holders] == [hold.fencing_token]
        else:
            assert hold.lost
            assert not lock.active_keys
            assert lock.try_acquire("k") is None
            local.run("k", int)
            lock.acquire("left by the child")
            unique.release("k", "parent")
            hold.release()
    if pid:
        assert lock.try_acquire("left by the child")
        unique.claim("k", "next")


def fork_as_uwsgi_does():
    """It runs no at-fork hook, and a worker hangs if the background thread was awake."""
    sys.modules["uwsgi"] = uwsgi = types.SimpleNamespace(worker_id=lambda: 0)
    local = KeyedLock()
    lock.run("k", local.run, "k", int)
    woke = threading.Event()
    existing_portal().loop.call_soon_threadsafe(woke.set)
    assert not woke.wait(0.1)

    pid = ctypes.PyDLL(None).fork()
    uwsgi.worker_id = lambda: 1
    lock.run("k", local.run, "k", int)
    if pid:
        check_child(pid)


def hold_while_uwsgi_loads_the_application():
    sys.modules["uwsgi"] = types.SimpleNamespace(worker_id=lambda: 0)
    with KeyedLock(name="users", backend=backend_at(URL, PREFIX, lease=1.5))("k") as hold:
        time.sleep(2)
        assert not hold.lost


def cluster_client():
    from redis.asyncio import RedisCluster

    from keyedlock.redis import RedisBackend

    on_cluster = RedisBackend(RedisCluster.from_url(URL), prefix=PREFIX)
    lock, unique = KeyedLock(name="users", backend=on_cluster), UniqueJobs(name="reports", backend=on_cluster)
    for key in range(20):
        with lock(key), unique.running(key, "a"):
            try:
                unique.claim(key, "b")
            except Duplicate:
                continue
        raise AssertionError(key)
    if pid := os.fork():
        return check_child(pid)
    with lock("k"):
        return None


def ctrl_c_while_waiting():
    api = Limiter(concurrency=1, name="api", backend=backend)

    def interrupt(primitive):
        until_waiting(primitive, "k")
        os.kill(os.getpid(), signal.SIGINT)

    for primitive, wait in [
        (lock, lambda: lock("k").__enter__()),
        (lock, lambda: lock.acquire("k")),
        (lock, lambda: lock.many("a", "k", "z").__enter__()),
        (api, lambda: api.run("k", sys.exit, 1, job_id=1, retry=Retry(2))),
    ]:
        hold = primitive.acquire("k")
        threading.Thread(target=interrupt, args=[primitive]).start()
        try:
            wait()
        except KeyboardInterrupt:
            assert primitive.status("k").waiting == 0
            hold.release()
        assert not primitive.active_keys
        assert not primitive.status("k").holders
    api.run("k", int, job_id=1)


def ctrl_c_that_does_not_wake_the_main_thread():
    """The system may give a signal to any thread, or give it just before the main one goes to sleep."""

    def interrupt():
        until_waiting(lock, "k")
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    hold = lock.acquire("k")
    threading.Thread(target=interrupt).start()
    try:
        lock.acquire("k")
    except KeyboardInterrupt:
        hold.release()
    assert not lock.active_keys


def ctrl_c_at_the_grant_and_the_release():
    """The hook holds up the loop, so the interruption lands when the engine has already acted."""
    moment, interrupted = None, threading.Event()

    def handle(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def on_event(event):
        nonlocal moment
        if event.kind == moment:
            moment = None
            time.sleep(0.01)  # Lets the main thread reach its wait.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait()

    signal.signal(signal.SIGINT, handle)
    api = Limiter(concurrency=1, name="api", backend=backend, on_event=on_event)
    for kind, use in [
        ("acquired", lambda: api.run("k", sys.exit, 1)),
        ("acquired", lambda: api.acquire("k")),
        ("acquired", lambda: api.run("k", sys.exit, 1, job_id=1)),
        ("released", lambda: api.run("k", int)),
        ("retry", lambda: api.run("k", divmod, 1, 0, job_id=1, retry=Retry(2, delay=600))),
    ]:
        moment = kind
        interrupted.clear()
        try:
            use()
        except KeyboardInterrupt:
            api.wait_all(20)
        assert interrupted.is_set()
        assert not api.status("k").holders


def exit_with_holds_and_waiters():
    atexit.register(lock.run, "at exit", print, "the exit handler ran")
    lock.acquire("k")
    threading.Thread(target=lock.acquire, args=["k"], daemon=True).start()
    inside = threading.Event()

    def sleep():
        inside.set()
        time.sleep(600)

    api = Limiter(concurrency=1, name="api", backend=backend)
    threading.Thread(target=lambda: api.run("job", sleep, job_id=1), daemon=True).start()
    inside.wait()
    until_waiting(lock, "k")


def end_straight_after_an_unconfirmed_release():
    hasty = KeyedLock(name="users", backend=backend_at(URL, PREFIX, lease=600, confirm_release=False))

    def work():
        sys.setswitchinterval(60)  # The background thread gets the GIL only when this one waits.
        hasty.run("k", int)

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert not lock.status("k").holders
    work()


def first_use_after_the_main_thread_has_ended():
    def work():
        threading.main_thread().join()
        lock.run("k", print, "it ran")

    if (3, 12) <= sys.version_info < (3, 12, 3):
        KeyedLock().run("k", int)  # These could not start the background thread that late.
    threading.Thread(target=work).start()


def exit_during_an_outage():
    KeyedLock(name="users", backend=backend_at(URL, PREFIX, unavailable_after=0)).acquire("k")
    print("holding", flush=True)
    input()


globals()[NAME]()
