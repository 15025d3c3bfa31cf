"""The fixture and the helper functions of the contract's tests."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, TypeVar

from keyedlock._api.events import Event
from keyedlock._api.hold import Hold
from keyedlock._api.protocols import Backend
from keyedlock._primitives.limiter import Limiter
from keyedlock._primitives.lock import KeyedLock
from keyedlock._primitives.primitive import Primitive
from keyedlock._primitives.semaphore import Semaphore

T = TypeVar("T")
P = TypeVar("P", bound=Primitive[Any])

KEY = "key"
LONG = 86_400  # A period that no test outlives.
SHORT = 0.08  # A period that a test waits out.
SLACK = 0.015  # For clocks that tick in milliseconds, and admissions dated from when they were due.
_POLL = 0.002


class ContractTests:
    """The base of each group of the contract's tests. A test that lasts `patience` seconds fails."""

    patience: float = 30

    def __init_subclass__(cls) -> None:
        for name, test in list(vars(cls).items()):
            if name.startswith("test_") and cls.__module__.startswith(__package__):
                setattr(cls, name, _with_timeout(test))


def _with_timeout(test: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    @functools.wraps(test)
    async def with_timeout(self: ContractTests, **fixtures: Any) -> None:
        __tracebackhide__ = True
        try:
            async with asyncio.timeout(self.patience) as limit:
                await test(self, **fixtures)
        except TimeoutError as error:
            if not limit.expired():
                raise
            raise AssertionError(f"Still waiting after {self.patience} s, at the line above.") from (
                error.__cause__
            )

    return with_timeout


def now() -> float:
    return asyncio.get_running_loop().time()


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(_POLL)


async def until_status(primitive: Primitive[Any], *, holders: int, waiting: int, key: Hashable = KEY) -> None:
    while await counts(primitive, key) != (holders, waiting):
        await asyncio.sleep(_POLL)


async def counts(primitive: Primitive[Any], key: Hashable = KEY) -> tuple[int, int]:
    """Return how many hold `key`, and how many wait for it."""
    status = await primitive.status(key)
    return len(status.holders), status.waiting


async def admits(primitive: Primitive[Any], key: Hashable = KEY, **options: Any) -> bool:
    """Say whether a request gets in without waiting. If it does, it pays and leaves."""
    hold = await primitive.try_acquire(key, **options)
    if hold is not None:
        await hold.release()
    return hold is not None


async def drain(limiter: Limiter[Any], key: Hashable = KEY) -> int:
    """Return how many requests in a row get in without waiting, up to 20."""
    admitted = 0
    while admitted < 20 and await admits(limiter, key):
        admitted += 1
    return admitted


async def echo(value: T) -> T:
    return value


async def append(log: list[T], value: T) -> None:
    log.append(value)


class Rig:
    """Makes primitives that share one fresh name, records their events, and tidies up after a test."""

    def __init__(self, backend: Backend) -> None:
        self.name = f"contract-{uuid.uuid4().hex}"
        self.backend = backend
        self.events: list[Event[Any]] = []
        self._common = {"name": self.name, "backend": backend, "on_event": self.events.append}
        self._primitives: list[Primitive[Any]] = []
        self._tasks: list[asyncio.Task[Any]] = []
        self._holds: list[Hold[Any]] = []

    def lock(self, **options: Any) -> KeyedLock[Any]:
        return self._make(KeyedLock, **options)

    def semaphore(self, slots: Any, **options: Any) -> Semaphore[Any]:
        return self._make(Semaphore, slots, **options)

    def limiter(self, *rates: Any, **options: Any) -> Limiter[Any]:
        return self._make(Limiter, *rates, **options)

    def kinds(self) -> list[str]:
        return [event.kind for event in self.events]

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]

    async def take(self, primitive: Primitive[Any], key: Hashable = KEY, **options: Any) -> Hold[Any]:
        """Acquire a hold that need not be released."""
        self._holds.append(await primitive.acquire(key, **options))
        return self._holds[-1]

    async def queue(
        self, primitive: Primitive[Any], key: Hashable = KEY, **options: Any
    ) -> asyncio.Task[Hold[Any]]:
        """Start a request that has to wait, and return once the backend has queued it."""
        before = self.kinds().count("queued")
        waiter = self.spawn(self.take(primitive, key, **options))
        await until(lambda: waiter.done() or self.kinds().count("queued") > before)
        assert not waiter.done(), "This request should have been queued."
        return waiter

    async def clean_up(self, patience: float) -> None:
        async with asyncio.timeout(patience):
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.gather(*(hold.release() for hold in self._holds))
            for primitive in self._primitives:
                with contextlib.suppress(TimeoutError):
                    await primitive.aclose(timeout=0)
                await primitive.wait_all()

    def _make(self, kind: Callable[..., P], *limits: Any, **options: Any) -> P:
        primitive = kind(*limits, **{**self._common, **options})
        self._primitives.append(primitive)
        return primitive
