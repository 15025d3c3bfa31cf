"""A pytest plugin with fixtures for real Redis servers and child processes.

Shared servers start on first use, once per worker. Keep to your `prefix` on them, and never flush, kill or
reconfigure them. For other set-ups, use the classes in `redis_servers` directly.
"""

import contextlib
import uuid

import pytest

from tests.support.children import Child
from tests.support.redis_servers import RedisCluster, RedisSentinel, RedisServer


@pytest.fixture(scope="session")
def redis_server():
    """The shared `RedisServer`."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture(scope="session")
def redis_cluster():
    """The shared `RedisCluster` of three masters. A test may move slots, so ask `owner` where one is."""
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture
def prefix():
    """A key prefix that no other test has."""
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def own_redis():
    """A `RedisServer` for this test alone, to kill, flush or reconfigure."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def sentinel():
    """A `RedisSentinel` for this test alone."""
    with RedisSentinel() as sentinel:
        yield sentinel


@pytest.fixture
def spawn():
    """`spawn(function, *args, **kwargs)` starts a `Child`, which is killed and reaped when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda function, /, *args, **kwargs: stack.enter_context(Child(function, *args, **kwargs))
