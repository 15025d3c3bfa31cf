"""Argument checks, so that a mistake is a plain error at the call."""

import functools
import inspect
import math
import operator
import re
from datetime import timedelta
from typing import Any, TypeAlias

Duration: TypeAlias = float | timedelta
"""A number of seconds, or a `timedelta`."""

# Lua has only doubles. These bounds keep sums of counts, and times in microseconds, exact there.
MAX_COUNT = 10**15
MAX_SECONDS = 100 * 365 * 86_400


def seconds(what: str, value: Duration, *, allow_zero: bool = False) -> float:
    """Return a finite duration in seconds."""
    result = _to_seconds(what, value)
    if result == 0 and not allow_zero:
        raise ValueError(f"{what} must be more than 0 seconds.")
    if result > MAX_SECONDS:
        raise ValueError(f"{what} must be at most 100 years, not {value!r}.")
    return float(result)


def timeout_seconds(what: str, value: Duration | None) -> float | None:
    """Return a timeout in seconds, or `None` for one that never ends."""
    if value is None:
        return None
    result = _to_seconds(what, value)
    return None if result > MAX_SECONDS else float(result)


def _to_seconds(what: str, value: Duration) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be seconds or a timedelta, not {type(value).__name__}.")
    if not value >= 0:
        raise ValueError(f"{what} must be 0 seconds or more, not {value!r}.")
    return value


def count(what: str, value: Any, *, minimum: int = 1) -> int:
    """Return a whole number of at least `minimum`."""
    if isinstance(value, float) and not 0 <= value < math.inf:
        raise ValueError(f"{what} must be a whole number from {minimum} up, not {value!r}.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}.")
    result = operator.index(value)
    if result < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {result}.")
    if result > MAX_COUNT:
        raise ValueError(f"{what} must be at most 10**15.")
    return result


def amount(what: str, value: float) -> float:
    """Return a number from 0 up, which need not be whole."""
    if not 0 <= _number(what, value) <= MAX_COUNT:
        raise ValueError(f"{what} must be from 0 to 10**15, not {value!r}.")
    return float(value)


def priority(what: str, value: float) -> float:
    """Return a priority that every backend orders the same way."""
    if not abs(_number(what, value)) <= 2**53:
        raise ValueError(f"{what} must be a number between -2**53 and 2**53.")
    return value


def _number(what: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be a number, not {type(value).__name__}.")
    return value


def flag(what: str, value: bool) -> bool:
    """Return a real `bool`, as a string such as "false" would count as true."""
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {type(value).__name__}.")
    return value


def name_of_function(fn: object) -> str:
    """Name it for a message. Its `repr` would show a partial's arguments, or a method's object."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__qualname__", type(fn).__qualname__))


def function(what: str, value: object) -> None:
    """Refuse what cannot be called."""
    if not callable(value):
        hint = " Pass the function and its arguments, without calling it." * hasattr(value, "__await__")
        raise TypeError(f"{what} must be a function, not {type(value).__name__}.{hint}")


def takes(what: str, value: Any, *names: str) -> None:
    """Refuse a function that cannot be called with one argument for each of `names`."""
    function(what, value)
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # Some built-in functions have none.
    try:
        signature.bind(*names)
    except TypeError as error:
        raise TypeError(f"{what} must take ({', '.join(names)}): {error}.") from None


def plain_function(what: str, value: object) -> None:
    """Refuse an async function too, where nothing would await it."""
    function(what, value)
    if inspect.iscoroutinefunction(value):
        raise TypeError(f"{what} must be a plain function, not an async one.")


def refuse_stray_characters(text: str, refusal: str) -> None:
    """Refuse what a settings file or a shell has added unseen, as it would name another place."""
    if found := re.search(r"[\x00-\x1f\x7f-\x9f]|\A\s|\s\Z", text):
        raise ValueError(f"{refusal}. It has a control character, or a space at one end: {found[0]!r}.")
