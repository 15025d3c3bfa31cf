"""What KeyedLock, Semaphore and Limiter have in common."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Final, ParamSpec, TypeAlias, TypeVar, TypeVarTuple, Unpack, cast

from keyedlock._api import checks
from keyedlock._api.errors import describe
from keyedlock._api.hold import Hold
from keyedlock._api.keys import GLOBAL, Global, K, check_key
from keyedlock._api.retry import Retries
from keyedlock._api.status import Status
from keyedlock._api.terms import Options, Terms
from keyedlock._jobs import guards
from keyedlock._jobs.calls import call_holding, innermost_hold
from keyedlock._jobs.executions import Execution, execution_of
from keyedlock._jobs.flights import Call, share_flight
from keyedlock._jobs.jobs import InlineJob
from keyedlock._jobs.submissions import EnqueuedJob, Submission
from keyedlock._kernel.factory import RequestFactory
from keyedlock._layers.many import Many
from keyedlock._primitives.keyed import Keyed

P = ParamSpec("P")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

AsyncFunction: TypeAlias = Callable[P, Coroutine[Any, Any, T]]


# Untyped, so that it can be the default of a key of any type.
ANY_GLOBAL: Final[Any] = GLOBAL


class Primitive(Keyed[K]):
    """The ways to ask for a key, and to run work under it."""

    async def acquire(self, key: K, **options: Unpack[Options]) -> Hold[K]:
        """Wait for `key` and return a hold, which the caller must release.

        The hold belongs to no task, so a loss interrupts nobody: watch `hold.lost`.

        Cancellation:
            The caller ends up holding nothing. If the key had just been granted, it goes to the next waiter.

        Raises:
            AcquireTimeout: The key was not granted within `timeout`.
            QueueFull: `max_waiters` is reached.
            Deadlock: The calling task holds what it would wait for, or the wait closed a circle.
            Closed: `aclose` was called.
        """
        return await self._factory.acquire(key, self._factory.terms(key, options))

    async def try_acquire(self, key: K, **options: Unpack[Options]) -> Hold[K] | None:
        """Return a hold if `key` is free and nobody is queued for it, else `None`.

        It never overtakes the queue, whatever the `priority`. `timeout` bounds only the wait for a distant
        backend's answer.

        Cancellation:
            The caller ends up holding nothing.
        """
        return await self._factory.try_acquire(key, self._factory.terms(key, options))

    async def run(
        self, key: K | Global, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[Options]
    ) -> T:
        """Return `await fn(*args)`, run in the caller's task while it holds `key`.

        Cancellation:
            A waiting caller leaves the queue. A running function is cancelled, and then the key is released.

        Raises:
            HoldLost: The hold was lost, and the function was interrupted or never started.
        """
        hold = self._factory.request(cast(K, key), self._terms_to_call(key, fn, options))
        async with hold:
            return await call_holding(hold, fn, args)

    def submit(
        self, key: K | Global, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[Options]
    ) -> asyncio.Future[T]:
        """Queue `fn(*args)` now, to run in a task of its own with the caller's context variables.

        The work is kept alive without a reference to the future. A failure that nobody awaits is logged.
        With no `timeout`, it waits out an outage of the backend in its place.
        A server hears of it only after this returns. For an order across processes, use `enqueue`.

        Cancellation:
            Cancelling the future withdraws or cancels the work. The key is free once the work has ended.

        Raises:
            QueueFull: `max_waiters` is reached.
            Closed: `aclose` was called.
        """
        factory = self._factory
        terms = factory.plain_terms if callable(fn) and not options else None
        if terms is None or type(key) not in factory.key_forms.unchecked or not key:
            terms = self._terms_to_call(key, fn, options)
        return Submission(factory, key, terms, fn, args).enter()

    async def enqueue(
        self, key: K | Global, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[Options]
    ) -> asyncio.Future[T]:
        """Do as `submit`, and return the future once the backend has the work's place in the key's queue.

        What any process asks for afterwards, at the same priority, is admitted after it. That order is only
        this process's while a `fallback` admits, and under `within` unless the key has just one slot.

        If this raises, the function never starts. Once it has returned, any error goes to the future.

        Cancellation:
            The work is withdrawn, and the function never starts. After the return, cancel the future.

        Raises:
            QueueFull: `max_waiters` is reached.
            AcquireTimeout: `timeout` passed before there was a place, or it is 0 and the key is not free.
            BackendUnavailable: The backend did not confirm a place in time.
            Closed: `aclose` was called.
        """
        return await EnqueuedJob(
            self._factory, key, self._terms_to_call(key, fn, options), fn, args
        ).enqueue()

    async def single_flight(
        self, key: K | Global, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[Options]
    ) -> T:
        """Share this process's unfinished run of an equal call for `key`, or start one. Nothing is cached.

        Calls are equal if they have the same function, arguments and captured values. Others take turns.
        A flight has its first caller's options. That caller's `timeout` bounds the wait for the key; a later
        caller's bounds its whole wait for the other's work.

        Cancellation:
            Only the caller leaves. Work that has started runs to its end, and work that has not is withdrawn
            with its last caller.

        Raises:
            ExecutionCancelled: The shared work was cancelled, as by `aclose`.
        """
        call = Call(key, self._terms_to_call(key, fn, options), fn, args)
        return cast(T, await share_flight(self._factory, call))

    def current_execution(self, key: K) -> Execution[K] | None:
        """Return the work that holds `key` in this process, the oldest if there are several."""
        check_key(self._label, key)
        oldest = next(iter(self._factory.states.get().queue(key).holders), None)
        return None if oldest is None else execution_of(oldest)

    def current_hold(self) -> Hold[K]:
        """Return the hold of the function that is running under `run`, `submit`, `single_flight` or `guard`.

        Raises:
            RuntimeError: The caller is not such a function, nor a task that one started.
        """
        hold = next(filter(None, map(innermost_hold, self._factory.states.all())), None)
        if hold is None:
            raise RuntimeError(
                f"{self._label}: current_hold() works under run, submit, single_flight and guard. "
                "In a block, use `async with ... as hold`."
            )
        return hold

    def _terms_to_call(self, key: K | Global, fn: object, options: Options) -> Terms:
        if not callable(fn):
            checks.function(f"{self._factory.subject.about(key)}: fn", fn)
        return self._factory.terms(cast(K, key), options)

    def _many(
        self, keys: tuple[K, ...], options: Options, is_reentrant: bool = False
    ) -> AbstractAsyncContextManager[Mapping[K, Hold[K]], None]:
        return Many(self._factory, {key: self._factory.terms(key, options) for key in keys}, is_reentrant)

    def _guard(
        self, sources: Mapping[str, Any], options: Options, retry: Retries | None = None
    ) -> Callable[[AsyncFunction[P, T]], AsyncFunction[P, T]]:
        """Return a decorator that does what `run` does, with any "key" and "cost" read as `sources` say."""
        factory, label = self._factory, self._label
        request, fixed_terms = factory.request, factory.check_options(options)

        def decorate(fn: AsyncFunction[P, T]) -> AsyncFunction[P, T]:
            signature = guards.signature_of(label, fn)
            shapes = guards.CallShapes(signature)
            getters = {
                name: guards.getter(f"{label}: {name}", each, signature) for name, each in sources.items()
            }
            key_of, cost_of = getters.get("key"), getters.get("cost")

            @functools.wraps(fn)
            async def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
                if kwargs or len(args) not in shapes.valid:
                    shapes.check(args, kwargs)
                key: Any = GLOBAL if key_of is None else key_of(args, kwargs)
                terms = fixed_terms
                if cost_of is not None:
                    terms = factory.terms(key, {**options, "cost": cost_of(args, kwargs)})
                elif terms is None or type(key) not in factory.key_forms.unchecked or not key:
                    terms = factory.terms(key, options)
                if retry is not None:
                    job = InlineJob(factory, key, terms, functools.partial(fn, **kwargs), args, retry=retry)
                    return cast(T, await job.run())
                hold = request(key, terms)
                async with hold:
                    return await call_holding(hold, fn, args, kwargs)

            return guarded

        return decorate


class Counted(Primitive[K]):
    """What Semaphore and Limiter add to a lock: slots per key, and a key that defaults to `GLOBAL`."""

    def __call__(
        self, key: K = ANY_GLOBAL, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Hold[K], None]:
        """Return a context manager that waits to be admitted on `key`, and holds its slots for the block.

        Cancellation:
            A waiting task leaves the queue having spent nothing, and one in the block releases its slots.

        Raises:
            HoldLost: The hold was lost, and the block was interrupted or never started.
            NeverFits: The weight or the cost could never fit.
        """
        factory = self._factory
        terms = factory.plain_terms
        if options or terms is None or type(key) not in factory.key_forms.unchecked or not key:
            terms = factory.terms(key, options)
        return factory.request(key, terms)

    async def acquire(self, key: K = ANY_GLOBAL, **options: Unpack[Options]) -> Hold[K]:
        """As `KeyedLock.acquire`, cancellation included."""
        return await super().acquire(key, **options)

    async def try_acquire(self, key: K = ANY_GLOBAL, **options: Unpack[Options]) -> Hold[K] | None:
        """As `KeyedLock.try_acquire`, cancellation included."""
        return await super().try_acquire(key, **options)

    async def status(self, key: K = ANY_GLOBAL) -> Status:
        """As `KeyedLock.status`, cancellation included."""
        return await super().status(key)

    async def refresh(self, key: K = ANY_GLOBAL) -> None:
        """Ask the functions of the key for its limits again, and judge its waiters in every process by them.

        Any new request for the key does the same. With fixed limits, this does nothing.

        Cancellation:
            The new limits apply all the same.
        """
        check_key(self._label, key)
        await self._factory.refresh(key, self._factory.limits(key))

    def current_execution(self, key: K = ANY_GLOBAL) -> Execution[K] | None:
        """As `KeyedLock.current_execution`."""
        return super().current_execution(key)

    def is_active(self, key: K = ANY_GLOBAL) -> bool:
        """As `KeyedLock.is_active`."""
        return super().is_active(key)

    def _slots_for(self, key: K, option: str, slots: int | Callable[[K], int | None] | None) -> int | None:
        if not callable(slots):
            return slots
        answer = slots(key)
        if type(answer) is int and 0 < answer <= checks.MAX_COUNT:
            return answer
        if answer is None and option == "concurrency":
            return None
        return checks.count(f"{describe(self._label, key)}: {option}", answer)


def factory_of(primitive: Keyed[K]) -> RequestFactory[K]:
    """Return the inside of a primitive, for the packages that are built on it."""
    return primitive._factory
