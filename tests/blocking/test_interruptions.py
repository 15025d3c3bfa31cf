"""An exception from a signal handler, at each place where Python may run one."""

import asyncio
import contextlib
import gc
import itertools
import queue
import sys
import threading
import weakref

import pytest

from keyedlock import Duplicate
from keyedlock.blocking import KeyedLock, Limiter, UniqueJobs, _calls, _portal
from tests.support.waiting import PATIENCE, eventually_sync


@pytest.fixture
def no_collection():
    """The collector would run other tests' finalizers, and they would get the exception."""
    gc.disable()
    yield
    gc.enable()


def is_interrupted_at(place, work):
    """Handlers run as a Python function starts and as a C function returns."""
    places = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(places) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt as error:
        return error  # Kept, with its frames, as a logger or a prompt would keep it.
    finally:
        sys.setprofile(None)


def inside(block):
    with block:
        pass


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (KeyedLock, lambda lock: inside(lock("k"))),
        (KeyedLock, lambda lock: inside(lock.many("j", "k"))),
        (KeyedLock, lambda lock: lock.run("k", int)),
        (lambda **where: Limiter(concurrency=1, **where), lambda api: api.run("k", int, job_id=1)),
    ],
    ids=["block", "many", "run", "job"],
)
@pytest.mark.usefixtures("no_collection")
def test_nothing_stays_held(where, make, use):
    primitive = make(**where)
    use(primitive)
    for place in itertools.count():
        if not (error := is_interrupted_at(place, lambda: use(primitive))):
            break
        eventually_sync(
            lambda: not primitive.status("k").holders and not primitive.active_keys, interval=0.001
        )
    assert error is None
    assert place > 10


@pytest.mark.usefixtures("no_collection")
def test_no_unique_job_stays_running(where):
    unique = UniqueJobs(**where)
    inside(unique.running("k", "a"))
    for place in itertools.count():
        if not (error := is_interrupted_at(place, lambda: inside(unique.running("k", "a")))):
            break
        eventually_sync(lambda: can_run(unique), interval=0.001)
    assert error is None
    assert place > 10


def can_run(unique):
    with contextlib.suppress(Duplicate), unique.running("k", "a"):
        return True


def test_tasks_are_freed_on_the_loop(monkeypatch):
    """Freeing one runs a callback of asyncio's, and Python drops an exception that is raised in there."""
    spawn, freed_by = _portal.Portal.spawn, queue.SimpleQueue()

    def watched(portal, *work):
        task = spawn(portal, *work)
        weakref.finalize(task, lambda: freed_by.put(threading.current_thread().name))
        return task

    portal = _portal.open_portal()
    _calls.call("test", lambda: asyncio.sleep(0))
    monkeypatch.setattr(_portal.Portal, "spawn", watched)
    call = _calls.PortalCall(portal, lambda: asyncio.sleep(0))
    call.result("test")
    assert freed_by.get(timeout=PATIENCE) == "keyedlock"
