import pytest

from keyedlock.redis import RedisBackend


@pytest.fixture(params=["memory", "redis"])
def where(request, prefix):
    """The constructor's options for each backend."""
    if request.param == "memory":
        return {"name": "users"}
    return {"name": "users", "backend": RedisBackend(request.getfixturevalue("redis_url"), prefix=prefix)}
