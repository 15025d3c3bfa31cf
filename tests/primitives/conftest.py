import gc
import logging

import pytest

from keyedlock import KeyedLock, Limiter, MemoryBackend, Semaphore


@pytest.fixture(params=["solo", "shared"])
def options(request):
    """With no options a key's first holder bypasses the backend, so both ways need showing."""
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


@pytest.fixture(autouse=True)
def _no_unexpected_errors_are_logged(caplog):
    """A test that expects one says so with `caplog.clear()`."""
    yield
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []
