"""A thread's hold on a key, and calling a function under one."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import AsyncContextDecorator, ContextDecorator
from contextvars import ContextVar, copy_context
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

import keyedlock
from keyedlock._api import checks
from keyedlock._api.checks import MAX_COUNT, Duration, name_of_function
from keyedlock._api.keys import K
from keyedlock._api.retry import Attempts, Retries, Retry
from keyedlock._api.terms import Terms
from keyedlock._jobs import calls, guards
from keyedlock._jobs.jobs import InlineJob
from keyedlock._kernel.factory import RequestFactory
from keyedlock.blocking._calls import PortalCall, Relay, call, current_caller, latest_caller
from keyedlock.blocking._portal import Portal

P = ParamSpec("P")
T = TypeVar("T")
_Attempt: TypeAlias = Callable[[Portal, keyedlock.Hold[Any]], T]

_enclosing: ContextVar[tuple[tuple[object, "Hold[Any]"], ...]] = ContextVar("keyedlock.blocking", default=())
_LAZY = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
_DEFERRED = (GeneratorType, AsyncGeneratorType, ContextDecorator, AsyncContextDecorator)


class Hold(Generic[K]):
    """A held key. It renews itself whatever its thread is doing, and any thread may use it.

    See [keyedlock.Hold][].
    """

    __slots__ = ("_hold", "_is_released", "_label", "_portal", "_waits_for_release")

    def __init__(self, label: str, waits_for_release: bool, portal: Portal, hold: keyedlock.Hold[K]) -> None:
        self._label = label
        self._waits_for_release = waits_for_release
        self._portal = portal
        self._hold = hold
        self._is_released = False

    def __repr__(self) -> str:
        return repr(self._hold)

    @property
    def key(self) -> K:
        """The key that is held."""
        return self._hold.key

    @property
    def fencing_token(self) -> int:
        """Pass this to what you write to, so that it can refuse a holder that stalled."""
        return self._hold.fencing_token

    @property
    def lost(self) -> bool:
        """Whether the hold was taken away. A thread cannot be interrupted, so this is the only sign.

        See [keyedlock.Hold.lost][].
        """
        return self._hold.lost

    @property
    def is_fallback(self) -> bool:
        """Whether a `fallback` admitted the request, as the backend was out of reach.

        See [keyedlock.Hold.is_fallback][].
        """
        return self._hold.is_fallback

    def release(self) -> None:
        """Release the key. A second call, or one in a forked child, does nothing.

        See [keyedlock.Hold.release][].
        """
        release(self, may_wait=True)

    def settle(self, cost: int) -> None:
        """Replace the request's estimated cost with the real one, once.

        See [keyedlock.Hold.settle][].
        """
        call(self._label, lambda: self._hold.settle(cost))

    def back_off(self, retry_after: Duration | None = None) -> None:
        """Say that the service turned this call away, so that the key goes slower in every process.

        See [keyedlock.Hold.back_off][].
        """
        call(self._label, lambda: self._hold.back_off(retry_after))

    def observe(
        self, remaining: float, resets_in: Duration, per_call: bool = True, *, refill: float = 0
    ) -> None:
        """Say what the service had left after this call, so that no process is admitted beyond that.

        See [keyedlock.Hold.observe][].
        """
        call(self._label, lambda: self._hold.observe(remaining, resets_in, per_call, refill=refill))


def release(hold: Hold[Any], may_wait: bool) -> None:
    """Release `hold`. A finalizer may not wait: the collector can run on the thread that would send it."""
    hold._is_released = True
    PortalCall(hold._portal, hold._hold.release).finish(may_wait and hold._waits_for_release)


def is_released(hold: Hold[Any]) -> bool:
    """Say whether `release` was called, for the packages that hand a hold out more than once."""
    return hold._is_released


def check_plain(label: str, fn: object) -> None:
    """Refuse a function whose body would run only after the key was released."""
    checks.function(f"{label}: fn", fn)
    if any(is_lazy(fn) or is_lazy(type(fn).__call__) for is_lazy in _LAZY):
        raise _not_plain(label, fn)


def _not_plain(label: str, fn: object) -> TypeError:
    return TypeError(
        f"{label} from keyedlock.blocking needs a plain function, and {name_of_function(fn)} is not one. "
        "For an async function, use the async class. In a generator, use `with` around the part that needs "
        "the key."
    )


def call_holding(owner: object, hold: Hold[Any], fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    token = _enclosing.set(((owner, hold), *_enclosing.get()))
    try:
        result = fn(*args)
    finally:
        _enclosing.reset(token)
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(
            f"{hold._label} from keyedlock.blocking cannot await what {name_of_function(fn)} returned."
        )
    if isinstance(result, _DEFERRED):
        # `check_plain` cannot see through a decorator, which may or may not have consumed the generator.
        inner = inspect.unwrap(fn.func if isinstance(fn, functools.partial) else fn)
        if any(is_lazy(inner) for is_lazy in _LAZY):
            raise _not_plain(hold._label, inner)
    return result


def innermost_hold(label: str, owner: object) -> Hold[Any]:
    for its_owner, hold in _enclosing.get():
        if its_owner is owner:
            return hold
    raise RuntimeError(f"{label}: current_hold() works under run and guard. A block is given its hold.")


def guard_with(
    label: str, run: Callable[..., Any], sources: Mapping[str, Any], fixed: Mapping[str, Any]
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that calls `run` with the `fixed` options, and those read from each call."""

    def decorate(fn: Callable[P, T]) -> Callable[P, T]:
        check_plain(label, fn)
        read = guards.options_reader(label, inspect.signature(fn), sources, fixed)

        @functools.wraps(fn)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            values = read(args, kwargs)
            result: T = run(values.pop("key"), functools.partial(fn, *args, **kwargs), **values)
            return result

        return guarded

    return decorate


class _RetryMarker(Exception):
    """Stands in for a `StopIteration`, which cannot pass through a coroutine."""


class ThreadJob:
    """`Limiter.run` with a `job_id` or a `retry`. The job runs on the loop, its function in the thread."""

    # The error that the thread wants retried, and after how long.
    _failure: Exception | None = None
    _delay = 0.0

    def __init__(self, factory: RequestFactory[Any], retry: Retries | None) -> None:
        self._factory = factory
        self._retry = retry
        self._attempts = Attempts(retry)
        self._relay: Relay[keyedlock.Hold[Any]] = Relay(factory.subject.label, copy_context())
        self._caller = current_caller()

    def run(self, key: Hashable, terms: Terms, job_id: Hashable | None, attempt: _Attempt[T]) -> T:
        return self._relay.run(
            functools.partial(self._run_job, key, terms, job_id), functools.partial(self._serve, attempt)
        )

    def _serve(self, attempt: _Attempt[T], hold: keyedlock.Hold[Any] | None) -> T:
        while True:
            assert hold is not None
            latest_caller.set(self._caller)  # So that nested calls see the job's hold as their own.
            try:
                return attempt(self._relay.portal, hold)
            except Exception as error:
                # Decide in the thread, as the user's `on` and `delay` functions may block.
                if (delay := self._attempts.delay_after(error)) is None:
                    raise
                self._failure = _RetryMarker() if isinstance(error, StopIteration) else error
                self._delay = delay
                if (hold := self._relay.answer(self._failure)) is None:
                    raise  # The job was cancelled during this attempt.

    async def _run_job(self, key: Hashable, terms: Terms, job_id: Hashable | None) -> None:
        self._caller.blocks.act()
        # The loop follows the thread's decision. It needs only the delay, and whether there is a limit.
        retry = self._retry and (
            Retry(None, on=lambda _: self._attempts.is_endless, delay=lambda *_: self._delay),
            Retry(MAX_COUNT, delay=lambda *_: self._delay),
        )
        try:
            await InlineJob(self._factory, key, terms, self._attempt, (), job_id, retry).run()
        except Exception as error:
            if error is not self._failure:
                raise
        finally:
            self._failure = None  # Its traceback refers to this object.

    async def _attempt(self) -> None:
        hold = calls.innermost_hold(self._factory.states.get())
        assert hold is not None
        failure = self._relay.ask(hold)
        while not failure.done() and self._relay.portal.is_open:
            # `Limiter.cancel` cannot stop the thread, so keep the key until the thread is done.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([failure])
        if failure.done() and failure.result() is not None:
            raise failure.result()
