"""What newcomers write by mistake gets an error that says what to write instead."""

import uuid

import pytest

from keyedlock import Bucket, KeyedLock, Limiter, MemoryBackend, ReadWriteLock, Semaphore
from tests.support.backends import on_servers
from tests.support.calls import echo

pytestmark = pytest.mark.usefixtures("no_errors_logged")

ID = uuid.UUID(int=7)


async def test_awaiting_a_request_or_entering_or_indexing_a_primitive():
    with pytest.raises(TypeError, match=r"`async with lock\(key\):`.*acquire"):
        await KeyedLock()("k")
    with pytest.raises(TypeError, match=r"Limiter: .*`async with limiter\(\):`"):
        async with Limiter():
            pass
    with pytest.raises(TypeError, match=r"KeyedLock: .*`async with lock\(key\):`"):
        KeyedLock()["k"]
    with pytest.raises(TypeError, match=r"ReadWriteLock: .*`async with lock.read\(key\):`"):
        ReadWriteLock()["k"]


def test_a_guard_on_a_plain_function():
    with pytest.raises(TypeError, match=r"keyedlock\.blocking"):
        KeyedLock().guard(key="user")(lambda user: None)


def test_a_fraction_of_a_request():
    with pytest.raises(TypeError, match=r"Bucket\(1, per=2\)"):
        Bucket(0.5, per=1)


async def test_a_coroutine_as_a_key():
    key = echo()
    with pytest.raises(TypeError, match="Await it first"):
        KeyedLock()(key)
    key.close()


@on_servers
async def test_none_can_be_part_of_a_key_on_a_server(store):
    async with store.backend() as backend:
        lock = KeyedLock(name="n", backend=backend)
        async with lock(("eu", None)), lock(("eu", "None")):
            assert await lock.try_acquire(("eu", None)) is None


def test_two_kinds_under_one_name():
    backend = MemoryBackend()
    in_use = [KeyedLock(name="api", backend=backend), KeyedLock(name="api", backend=backend)]
    for make in Limiter, lambda **where: Semaphore(1, **where):
        with pytest.raises(ValueError, match="a KeyedLock has this name"):
            make(name="api", backend=backend)
    Limiter(name="api", backend=MemoryBackend())
    in_use.clear()
    assert Limiter(name="api", backend=backend).name == "api"


@pytest.mark.parametrize("keys", [(42, "42"), ("42", 42), (ID, str(ID)), (ID.hex, ID), ("root", "42", 42)])
async def test_an_id_and_its_text_are_one_warning(keys, caplog):
    lock = KeyedLock()
    for key in keys:
        await lock.acquire(key)
    for key in keys:
        await lock.try_acquire(key)
    (warning,) = caplog.messages
    assert type(keys[-1]).__name__ in warning
    assert type(keys[-2]).__name__ in warning
    assert "different keys" in warning


async def test_keys_of_several_types_are_no_mistake(caplog):
    lock = KeyedLock()
    for key in 42, "root", ID, ("42",), 43:
        await lock.acquire(key)
    assert not caplog.messages
