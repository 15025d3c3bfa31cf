"""When to try failed work again."""

import inspect
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TypeVar

from keyedlock._api import checks
from keyedlock._api.checks import Duration

E = TypeVar("E", bound=BaseException)

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 30.0


@dataclass(frozen=True)
class Retry:
    """A policy for running a function again after it raises.

    Attributes:
        attempts: How many times the function may run, counting the first.
        on: The exception types to retry, or a function that says whether to retry an exception. One of
            the types anywhere in an `ExceptionGroup` is enough, and `delay` is then given that member.
        delay: The pause before the next attempt, or a function of the failed attempt's number (from 1) and
            its error. By default it doubles from 0.1 s up to 30 s, less a random share of up to half.
    """

    attempts: int
    _: KW_ONLY
    on: type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool] = Exception
    delay: Duration | Callable[[int, Exception], Duration] | None = None

    def __post_init__(self) -> None:
        checks.count("Retry: attempts", self.attempts)
        if isinstance(self.on, type | tuple) or not callable(self.on):
            for kind in self.on if isinstance(self.on, tuple) else (self.on,):
                if not (isinstance(kind, type) and issubclass(kind, Exception)):
                    raise TypeError(
                        f"Retry: on must be an Exception type, a tuple of them or a function, not {kind!r}."
                    )
        if self.delay is not None and not callable(self.delay):
            checks.seconds("Retry: delay", self.delay, allow_zero=True)
        if inspect.iscoroutinefunction(self.on) or inspect.iscoroutinefunction(self.delay):
            raise TypeError("Retry: on and delay must be plain functions, not async ones.")


def check_retry(what: str, retry: Retry | None) -> Retry | None:
    """Refuse anything but a `Retry` or `None`."""
    if retry is not None and not isinstance(retry, Retry):
        raise TypeError(f"{what} must be a Retry, such as Retry(3), not {type(retry).__name__}.")
    return retry


def find_error(error: BaseException, kinds: type[E] | tuple[type[E], ...]) -> E | None:
    """Return `error` if it is of `kinds`, or else the first such error anywhere in it, if it is a group."""
    if isinstance(error, kinds):
        return error
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        if (found := find_error(member, kinds)) is not None:
            return found
    return None


def delay_after(retry: Retry | None, attempt: int, error: BaseException) -> float | None:
    """Return the seconds to wait now that `attempt` has failed, or `None` to give up.

    This runs the user's `on` and `delay` functions, so it can raise anything.
    """
    if retry is None or attempt >= retry.attempts or not isinstance(error, Exception):
        return None
    if isinstance(retry.on, type | tuple):
        if (found := find_error(error, retry.on)) is None:
            return None
        error = found
    elif not retry.on(error):
        return None
    if retry.delay is None:
        share = 1 - os.urandom(1)[0] / 512  # Not `random`, which is slow to import.
        return min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(attempt - 1, 20)) * share
    delay = retry.delay(attempt, error) if callable(retry.delay) else retry.delay
    return checks.seconds("Retry: delay", delay, allow_zero=True)
