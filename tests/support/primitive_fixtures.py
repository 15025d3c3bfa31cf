"""A pytest plugin with fixtures for primitives in memory, and for what a test leaves behind."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from keyedlock import KeyedLock, Limiter, MemoryBackend, Semaphore


@pytest.fixture(params=["solo", "shared", "watched"])
def options(request):
    """A private backend, a shared one, and one with `on_event`, which keeps requests off the quick path."""
    if request.param == "watched":
        return {"on_event": lambda event: None}
    return {} if request.param == "solo" else {"name": "test", "backend": MemoryBackend()}


@pytest.fixture
def lock(options):
    return KeyedLock(**options)


@pytest.fixture(params=["lock", "semaphore", "limiter"])
def one_slot(request):
    """Each primitive, with one slot per key."""
    return {"lock": KeyedLock(), "semaphore": Semaphore(1), "limiter": Limiter(concurrency=1)}[request.param]


@pytest.fixture
def collect():
    """`gc.collect` for what this test makes: a full pass is slow, and finds other tests' garbage."""
    gc.freeze()
    yield gc.collect
    gc.unfreeze()


@pytest.fixture
def no_errors_logged(caplog):
    """A test that expects one says so with `caplog.clear()`."""
    yield
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)  # A failed test may have left a thread waiting.
