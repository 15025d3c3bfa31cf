"""What KeyedLock, Semaphore and Limiter have in common."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Generic, ParamSpec, TypeAlias, TypeVar, TypeVarTuple, Unpack, cast

from keyedlock._core import checks, overrides
from keyedlock._core.checks import Duration
from keyedlock._core.construction import checked_label
from keyedlock._core.errors import AcquireTimeout, describe
from keyedlock._core.events import Event
from keyedlock._core.keys import PLAIN_KEY_TYPES, K, check_key
from keyedlock._core.loops import PerLoop
from keyedlock._core.protocols import Backend
from keyedlock._core.status import Status
from keyedlock._core.terms import Limits, OnLost, Terms
from keyedlock._memory.backend import MemoryBackend
from keyedlock._primitives import draining, guards
from keyedlock._primitives.calls import call_holding, innermost_hold
from keyedlock._primitives.executions import Execution, execution_of
from keyedlock._primitives.flights import share_flight
from keyedlock._primitives.hold import Hold
from keyedlock._primitives.jobs import Call
from keyedlock._primitives.many import Many
from keyedlock._primitives.options import Options, check_on_lost, read_options
from keyedlock._primitives.request import new_request
from keyedlock._primitives.session import Session, Settings
from keyedlock._primitives.submissions import Submission

P = ParamSpec("P")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

AsyncFunction: TypeAlias = Callable[P, Coroutine[Any, Any, T]]

_LAST_PRIORITY = 2**53
_NO_LIMITS = Limits(None, {}, None)


class Primitive(Generic[K]):
    """Turns options into tickets. A subclass says what the limits are and which options it accepts."""

    _accepted: ClassVar[frozenset[str]]
    _has_rates: ClassVar[bool] = False

    def __init__(
        self,
        name: str | None,
        backend: Backend | None,
        max_waiters: int | None,
        max_hold: Duration | None,
        on_lost: OnLost,
        on_event: Callable[[Event[K]], object] | None,
    ) -> None:
        self._label = label = checked_label(self, name, backend, on_event)
        if max_waiters is not None:
            max_waiters = checks.count(f"{label}: max_waiters", max_waiters, minimum=0)
        self._max_hold = None if max_hold is None else checks.seconds(f"{label}: max_hold", max_hold)
        self._on_lost = check_on_lost(f"{label}: on_lost", on_lost)
        has_shortcut = backend is None and max_hold is None and on_event is None
        self._settings = Settings(label, name, max_waiters, on_event, has_shortcut, self._has_rates)
        self._backend = MemoryBackend() if backend is None else backend
        self._sessions: PerLoop[Session] = PerLoop(label, self._start_session, Session.end)
        # The terms of a request with no options, unless they depend on the key.
        self._plain_terms: Terms | None = None

    def __repr__(self) -> str:
        return f"<{self._label} active_count={self.active_count}>"

    @property
    def name(self) -> str | None:
        """The name given to the constructor."""
        return self._settings.name

    async def acquire(self, key: K, **options: Unpack[Options]) -> Hold[K]:
        """Wait for `key` and return a hold, which the caller must release.

        The hold belongs to no task, so a loss interrupts nobody: watch `hold.lost`.

        Cancellation:
            The caller ends up holding nothing. If the key had just been granted, it goes to the next waiter.

        Raises:
            AcquireTimeout: The key was not granted within `timeout`.
            QueueFull: `max_waiters` is reached.
            Deadlock: The calling task is inside a block that holds what it would wait for.
            Closed: `aclose` was called.
        """
        return await self._acquire(key, self._terms(key, options))

    async def try_acquire(self, key: K, **options: Unpack[Options]) -> Hold[K] | None:
        """Return a hold if `key` is free and nobody is queued for it, else `None`.

        It never overtakes the queue, whatever the `priority`. `timeout` bounds only the wait for a distant
        backend's answer.

        Cancellation:
            The caller ends up holding nothing.
        """
        terms = dataclasses.replace(self._terms(key, options), wait=False, priority=_LAST_PRIORITY)
        try:
            return await self._acquire(key, terms)
        except AcquireTimeout:
            return None

    async def run(
        self, key: K, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[Options]
    ) -> T:
        """Return `await fn(*args)`, run in the caller's task while it holds `key`.

        Cancellation:
            A waiting caller leaves the queue. A running function is cancelled, and then the key is released.

        Raises:
            HoldLost: The hold was lost, and the function was interrupted or never started.
        """
        ticket = new_request(self._sessions, key, self._terms_to_call(key, fn, options))
        async with ticket:
            return await call_holding(ticket, fn, args)

    def submit(
        self, key: K, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[Options]
    ) -> asyncio.Future[T]:
        """Queue `fn(*args)` now, to run in a task of its own with the caller's context variables.

        The work is kept alive without a reference to the future. A failure that nobody retrieves is logged.

        Cancellation:
            Cancelling the future withdraws or cancels the work. The key is free once the work has ended.

        Raises:
            QueueFull: `max_waiters` is reached.
            Closed: `aclose` was called.
        """
        return Submission(self._sessions, Call(key, self._terms_to_call(key, fn, options), fn, args)).future

    async def single_flight(
        self, key: K, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, **options: Unpack[Options]
    ) -> T:
        """Share this process's unfinished run of `fn` for `key`, or start one. Nothing is cached.

        Closures and partials of one `def` or `lambda` count as one function. A flight has its first caller's
        arguments and options. That caller's `timeout` bounds the wait for the key; a later caller's bounds
        its whole wait for the other's work.

        Cancellation:
            Only the caller leaves. Work that has started runs to its end, and work that has not is withdrawn
            with its last caller.

        Raises:
            ExecutionCancelled: The shared work was cancelled, as by `aclose`.
        """
        call = Call(key, self._terms_to_call(key, fn, options), fn, args)
        return cast(T, await share_flight(self._sessions, call))

    def current_execution(self, key: K) -> Execution[K] | None:
        """Return the work that holds `key` in this process, the oldest if there are several."""
        check_key(self._label, key)
        line = self._sessions.get().line(key)
        return execution_of(next(iter(line.holders))) if line is not None and line.holders else None

    def current_hold(self) -> Hold[K]:
        """Return the hold of the function that is running under `run`, `submit`, `single_flight` or `guard`.

        Raises:
            RuntimeError: The caller is not such a function, nor a task that one started.
        """
        hold = innermost_hold(self._sessions)
        if hold is None:
            raise RuntimeError(
                f"{self._label}: current_hold() works under run, submit, single_flight and guard. "
                "In a block, use `async with ... as hold`."
            )
        return hold

    async def status(self, key: K) -> Status:
        """Return who holds `key` and how many wait for it, across the backend.

        Cancellation:
            Nothing changes.
        """
        check_key(self._label, key)
        session = self._sessions.get()
        session.line(key)  # The backend has not heard of requests on the shortcut.
        return await session.ask(key, session.keyspace.status(key))

    @property
    def active_keys(self) -> frozenset[K]:
        """A snapshot of the keys that are held or awaited in this process."""
        return frozenset(self._lines())

    @property
    def active_count(self) -> int:
        """How many keys are held or awaited in this process."""
        return len(self._lines())

    def is_active(self, key: K) -> bool:
        """Say whether `key` is held or awaited in this process."""
        check_key(self._label, key)
        return key in self._lines()

    async def wait_all(self, timeout: Duration | None = None) -> None:
        """Wait for all that is held or queued in this process now, and not for later work.

        It never raises the work's errors, and always yields to the loop.

        Cancellation:
            The work is untouched.

        Raises:
            TimeoutError: `timeout` passed. The work is untouched.
            Deadlock: The caller is part of the work.
        """
        seconds = checks.timeout_seconds(f"{self._label}: timeout", timeout)
        await draining.wait_all(self._sessions.get(), seconds)

    async def aclose(self, timeout: Duration | None = None) -> None:
        """Refuse new requests with `Closed`, and wait for the work that is left. It may be called again.

        That work, and the tasks that it starts, may still ask for keys, and are waited for too.

        Cancellation:
            New requests stay refused, and the work is untouched.

        Raises:
            TimeoutError: `timeout` passed. Waiters got `Closed`, and submitted work was cancelled and has
                ended. Blocks in other tasks go on.
            Deadlock: The caller is part of the work. Nothing was closed.
        """
        seconds = checks.timeout_seconds(f"{self._label}: timeout", timeout)
        await draining.close(self._sessions.get(), seconds)

    def _limits(self, key: K) -> Limits:
        return self._limits_of(key) if self._plain_terms is None else self._plain_terms.limits

    def _limits_of(self, key: K) -> Limits:
        """Work out the limits of `key` from the functions that the constructor was given."""
        raise NotImplementedError

    def _terms(self, key: K, options: Options) -> Terms:
        if type(key) not in PLAIN_KEY_TYPES or not key:
            check_key(self._label, key)
        if not options and self._plain_terms is not None:
            return self._plain_terms
        limits = self._limits(key)
        try:
            return read_options(options, self._accepted, limits, self._on_lost)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{describe(self._label, key)}: {error}") from None

    def _terms_to_call(self, key: K, fn: object, options: Options) -> Terms:
        if not callable(fn):
            checks.function(f"{describe(self._label, key)}: fn", fn)
        return self._terms(key, options)

    async def _acquire(self, key: K, terms: Terms) -> Hold[K]:
        ticket = new_request(self._sessions, key, terms)
        await ticket.__aenter__()
        ticket.detach()
        return ticket

    def _many(
        self, keys: tuple[K, ...], options: Options
    ) -> AbstractAsyncContextManager[Mapping[K, Hold[K]], None]:
        terms = [self._terms(key, options) for key in keys]
        return Many(self._sessions, dict(zip(keys, terms, strict=True)))

    def _guard(
        self, sources: Mapping[str, Any], fixed: Mapping[str, Any], options: Options
    ) -> Callable[[AsyncFunction[P, T]], AsyncFunction[P, T]]:
        """Return a decorator that gives `run` the `options`, `fixed`, and `sources` read from each call."""
        self._check_options(options)

        def decorate(fn: AsyncFunction[P, T]) -> AsyncFunction[P, T]:
            signature = guards.signature_of(self._label, fn)
            read = guards.options_reader(self._label, signature, sources, {**options, **fixed})

            @functools.wraps(fn)
            async def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
                values = read(args, kwargs)
                return await self.run(values.pop("key"), functools.partial(fn, *args, **kwargs), **values)

            return guarded

        return decorate

    def _check_options(self, options: Options) -> None:
        """Refuse a guard's bad options now, not at the first call."""
        try:
            limits = _NO_LIMITS if self._plain_terms is None else self._plain_terms.limits
            read_options(options, self._accepted, limits, self._on_lost)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self._label}: {error}") from None

    def _lines(self) -> Mapping[Any, object]:
        session = self._sessions.peek()
        return {} if session is None else session.lines

    def _start_session(self, loop: asyncio.AbstractEventLoop) -> Session:
        return Session(
            self._settings, self._plain_terms, overrides.resolve(self._backend, self._sessions), loop
        )
