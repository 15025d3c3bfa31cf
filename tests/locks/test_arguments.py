"""A mistake is a plain error at the call, and leaves nothing behind."""

import math

import pytest

from keyedlock import Bucket, KeyedLock, Limiter, MemoryBackend, Reservoir, Retry, Semaphore, Window
from tests.support.calls import assert_idle, echo

pytestmark = pytest.mark.usefixtures("no_errors_logged")


def test_constructors_refuse_bad_values():
    for make in (
        lambda: KeyedLock(backend=MemoryBackend()),
        lambda: KeyedLock(name=""),
        lambda: KeyedLock(max_waiters=-1),
        lambda: KeyedLock(max_hold=0),
        lambda: KeyedLock(max_hold=math.nan),
        lambda: KeyedLock(on_lost="ignore"),
        lambda: Semaphore(0),
        lambda: Limiter(concurrency=0),
        lambda: Window(0, per=1),
        lambda: Window(1, per=math.inf),
        lambda: Bucket(1, per=1, burst=0),
        lambda: Reservoir(1, refill=2),
        lambda: Retry(0),
    ):
        with pytest.raises(ValueError, match=r"^\w+: "):
            make()


def test_constructors_refuse_bad_types():
    for make in (
        lambda: KeyedLock(name="a", backend="redis://"),
        lambda: KeyedLock(name="a", backend=MemoryBackend),
        lambda: KeyedLock(name=1),
        lambda: KeyedLock(on_event=echo),
        lambda: Semaphore(1.5),
        lambda: Semaphore(True),
        lambda: Semaphore(echo),
        lambda: Limiter(5),
        lambda: Limiter(Window),
        lambda: Limiter(echo),
        lambda: Limiter(concurrency=echo),
        lambda: Window(1, per="1s"),
        lambda: Retry(2, on=KeyboardInterrupt),
    ):
        with pytest.raises(TypeError, match=r"^\w+( 'a')?: "):
            make()


@pytest.mark.parametrize(
    ("key", "options", "error"),
    [
        (None, {}, ValueError),
        ("", {}, ValueError),
        (b"", {}, ValueError),
        (math.nan, {}, ValueError),
        ([], {}, TypeError),
        ("k", {"timeout": -1}, ValueError),
        ("k", {"timeout": math.nan}, ValueError),
        ("k", {"timeout": "1"}, TypeError),
        ("k", {"priority": math.nan}, ValueError),
        ("k", {"priority": None}, TypeError),
        ("k", {"weight": 0}, ValueError),
        ("k", {"weight": 2}, ValueError),
        ("k", {"cost": -1}, ValueError),
        ("k", {"cost": 0.5}, TypeError),
        ("k", {"on_lost": "stop"}, ValueError),
        ("k", {"colour": "red"}, TypeError),
    ],
    ids=str,
)
async def test_a_bad_request_spends_nothing(key, options, error):
    limiter = Limiter(Reservoir(1), concurrency=1, name="api")
    for method, args in [
        (limiter, ()),
        (limiter.acquire, ()),
        (limiter.try_acquire, ()),
        (limiter.run, (echo,)),
        (limiter.submit, (echo,)),
        (limiter.single_flight, (echo,)),
    ]:
        with pytest.raises(error, match="Limiter 'api'"):
            await method(key, *args, **options)
    await assert_idle(limiter)
    await limiter.run("k", echo, timeout=0)


async def test_other_mistakes_leave_nothing_either(lock):
    limiter, coroutine = Limiter(Window(1, per=1)), echo()
    for error, call in [
        (TypeError, lambda: lock("k", weight=1)),
        (TypeError, lambda: Semaphore(1)("k", cost=1)),
        (TypeError, lambda: lock.submit("k", coroutine)),
        (ValueError, lambda: lock.many("k", None)),
        (ValueError, lambda: lock.aclose(timeout=-1)),
        (ValueError, lambda: Semaphore(lambda key: 0)("k")),
        (TypeError, lambda: Semaphore({}.get)("k")),
        (KeyError, lambda: Semaphore({}.__getitem__)("k")),
        (TypeError, lambda: Limiter(lambda key: None)("k")),
        (TypeError, lambda: limiter.submit("k", echo, retry=3)),
        (TypeError, lambda: limiter.submit("k", echo, job_id=[])),
        (ValueError, lambda: limiter.pause("k", -1)),
        (ValueError, lambda: limiter.add("k", 1)),
    ]:
        with pytest.raises(error):
            await call()
    coroutine.close()
    for primitive in (lock, limiter):
        await assert_idle(primitive)
        await primitive.run("k", echo, timeout=0)


def test_guard_is_checked_when_decorating():
    async def generator(value):
        yield

    lock = KeyedLock()
    for fn in (generator, lambda value: None):
        with pytest.raises(TypeError, match="async function"):
            lock.guard(key="value")(fn)
    for key in ("missing", lambda missing: missing):
        with pytest.raises(ValueError, match="'missing'"):
            lock.guard(key=key)(echo)
    with pytest.raises(ValueError, match="timeout"):
        lock.guard(key="value", timeout=-1)


def test_a_plain_with_is_told_what_to_use():
    with pytest.raises(TypeError, match=r"async with.*keyedlock\.blocking"), KeyedLock()("k"):
        pass
