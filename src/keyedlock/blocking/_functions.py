"""Calling a thread's function under a hold."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AsyncContextDecorator, ContextDecorator
from contextvars import ContextVar
from types import AsyncGeneratorType, GeneratorType
from typing import Any, ParamSpec, TypeVar

from keyedlock._api import checks
from keyedlock._jobs import guards
from keyedlock.blocking._hold import Hold

P = ParamSpec("P")
T = TypeVar("T")

_enclosing: ContextVar[tuple[tuple[object, Hold[Any]], ...]] = ContextVar("keyedlock.blocking", default=())
_LAZY = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
_DEFERRED = (GeneratorType, AsyncGeneratorType, ContextDecorator, AsyncContextDecorator)


def check_plain(label: str, fn: object) -> None:
    """Refuse a function whose body would run only after the key was given back."""
    checks.function(f"{label}: fn", fn)
    if any(is_lazy(fn) or is_lazy(type(fn).__call__) for is_lazy in _LAZY):
        raise _not_plain(label, fn)


def _not_plain(label: str, fn: object) -> TypeError:
    return TypeError(
        f"{label} from keyedlock.blocking needs a plain function, and {fn!r} is not one. For an async "
        "function, use the async class. In a generator, use `with` around the part that needs the key."
    )


def call_holding(owner: object, hold: Hold[Any], fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    token = _enclosing.set(((owner, hold), *_enclosing.get()))
    try:
        result = fn(*args)
    finally:
        _enclosing.reset(token)
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(f"{hold._label} from keyedlock.blocking cannot await what {fn!r} returned.")
    if isinstance(result, _DEFERRED):
        # A decorator hides a generator from `check_plain`, and only the result tells whether it ran it.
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
    """Return a decorator that gives `run` the options in `fixed`, and `sources` read from each call."""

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
