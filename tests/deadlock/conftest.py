import logging

import pytest

from keyedlock import MemoryBackend
from keyedlock.redis import RedisBackend


@pytest.fixture(params=["memory", "redis"])
def backend(request, prefix):
    """Each kind of backend, for a test on the real clock."""
    if request.param == "memory":
        return MemoryBackend()
    return RedisBackend(request.getfixturevalue("redis_url"), prefix=prefix)


@pytest.fixture(autouse=True)
def _no_errors_are_logged(caplog):
    yield
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []
