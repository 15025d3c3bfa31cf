"""`override_backend`."""

import asyncio

import pytest

from keyedlock import Closed, HoldLost, KeyedLock, Limiter, MemoryBackend, Reservoir
from keyedlock.testing import override_backend
from tests.support.calls import assert_idle, echo, forever, spawn

pytestmark = pytest.mark.usefixtures("no_errors_logged")


def test_overrides_nest_and_reach_primitives_made_earlier():
    backend = MemoryBackend()
    limiter = Limiter(Reservoir(1), name="api", backend=backend)

    def admits():
        return asyncio.run(limiter.try_acquire()) is not None

    with override_backend(backend, MemoryBackend()):
        assert [admits(), admits()] == [True, False]
        with override_backend(backend, MemoryBackend()):
            assert admits()
        assert not admits()
    assert admits()


async def test_keys_follow_the_rules_of_redis():
    backend = MemoryBackend()
    limiter = Limiter(name="api", backend=backend)
    with override_backend(backend, MemoryBackend()):
        for call in (
            lambda: limiter.acquire(1.5),
            lambda: limiter.submit(1.5, echo),
            lambda: limiter.submit(1.5, echo, job_id="a"),
            lambda: limiter.run("k", echo, job_id=1.5),
            lambda: limiter.pause(1.5, 1),
        ):
            with pytest.raises(TypeError, match=r"Limiter 'api'.*not float"):
                await call()
        await assert_idle(limiter)
    await limiter.run(1.5, echo)


async def test_unfinished_requests_end_with_the_override():
    backend = MemoryBackend()
    lock = KeyedLock(name="users", backend=backend)
    with override_backend(backend, MemoryBackend()):
        requests = [await spawn(lock.run("k", forever)), await spawn(lock.run("k", echo))]
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [HoldLost, Closed]
    await lock.run("k", echo, timeout=0)


@pytest.mark.parametrize("wrong", [None, "redis://", MemoryBackend])
def test_both_arguments_must_be_backends(wrong):
    for arguments in [(wrong, MemoryBackend()), (MemoryBackend(), wrong)]:
        with pytest.raises(TypeError, match="override_backend"), override_backend(*arguments):
            pytest.fail("The block ran.")
