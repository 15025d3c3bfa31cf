from concurrent.futures import ThreadPoolExecutor

import pytest

from keyedlock.redis import RedisBackend


@pytest.fixture(params=["memory", "redis"])
def where(request, prefix):
    """The constructor's options for each backend."""
    if request.param == "memory":
        return {"name": "users"}
    return {"name": "users", "backend": RedisBackend(request.getfixturevalue("redis_url"), prefix=prefix)}


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)  # A failed test may have left a thread waiting.
