import pytest

from tests.support.waiting import eventually

on_a_cluster_too = pytest.mark.parametrize("server", ["redis_server", "redis_cluster"], indirect=True)
on_its_own_server = pytest.mark.parametrize("server", ["own_redis"], indirect=True)


async def until_waiting(primitive, key, count):
    async def has_them():
        return (await primitive.status(key)).waiting == count

    await eventually(has_them)
