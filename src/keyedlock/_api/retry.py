"""When to try failed work again."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias, TypeVar

from keyedlock._api import checks
from keyedlock._api.checks import Duration

E = TypeVar("E", bound=BaseException)

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 30.0


@dataclass(frozen=True)
class Retry:
    """A policy for running a function again after it raises.

    Wherever one is taken, so is a list. The first whose `on` matches an error decides, and each counts only
    its own attempts.

    Attributes:
        attempts: How many times the function may run, counting the first. With `None` there is no limit,
            each retry is logged as a warning, and `aclose` needs a `timeout` to end in an outage.
        on: The exception types to retry, or a function that says whether to retry an exception. One of
            the types anywhere in an `ExceptionGroup` is enough, and `delay` is then given that member.
        delay: The pause before the next attempt, or a function of the failed attempt's number (from 1) and
            its error. By default it doubles from 0.1 s up to 30 s, less a random share of up to half.
    """

    attempts: int | None
    _: KW_ONLY
    on: type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool] = Exception
    delay: Duration | Callable[[int, Exception], Duration] | None = None

    def __post_init__(self) -> None:
        if self.attempts is not None:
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


Retries: TypeAlias = Retry | Sequence[Retry]


def check_retry(what: str, retry: Retries | None) -> Retries | None:
    """Refuse anything but a `Retry`, a list of them or `None`. A list is copied, as it may change."""
    if retry is None or isinstance(retry, Retry):
        return retry
    caught: tuple[type[Exception], ...] = ()
    for each in retry if isinstance(retry, list | tuple) else [retry]:
        if not isinstance(each, Retry):
            raise TypeError(
                f"{what} must be a Retry, such as Retry(3), or a list of them, not {type(each).__name__}."
            )
        kinds = each.on if isinstance(each.on, tuple) else (each.on,) if isinstance(each.on, type) else ()
        if caught and all(issubclass(kind, caught) for kind in kinds or [Exception]):
            raise ValueError(
                f"{what}: {each!r} would never apply, as the first match decides. Put it earlier."
            )
        caught += kinds
    return tuple(retry) or None


def find_error(error: BaseException, kinds: type[E] | tuple[type[E], ...]) -> E | None:
    """Return `error` if it is of `kinds`, or else the first such error anywhere in it, if it is a group."""
    if isinstance(error, kinds):
        return error
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        if (found := find_error(member, kinds)) is not None:
            return found
    return None


class Attempts:
    """The failed attempts of one piece of work, and the rule that says whether another follows.

    The first `Retry` whose `on` matches an error decides, even if it has no attempts left. Each counts only
    the failures that it decided, so a long outage does not use up the attempts that a bad item gets.

    Attributes:
        counts: For each `Retry`, how many failures it has decided.
        is_endless: Whether the last failure was decided by a `Retry` with no limit.
    """

    __slots__ = ("_policies", "counts", "is_endless")

    def __init__(self, retry: Retries | None) -> None:
        self._policies = (retry,) if isinstance(retry, Retry) else retry or ()
        self.counts = [0] * len(self._policies)
        self.is_endless = False

    def delay_after(self, error: BaseException) -> float | None:
        """Count a failure, and return the seconds to wait before the next attempt, or `None` to give up.

        This runs the user's `on` and `delay` functions, so it can raise anything.
        """
        if not isinstance(error, Exception):
            return None
        for index, retry in enumerate(self._policies):
            attempt = self.counts[index] + 1
            is_used_up = retry.attempts is not None and attempt >= retry.attempts
            if is_used_up and index == len(self._policies) - 1:
                break  # Whatever its `on` would say.
            if (found := _match(retry, error)) is not None:
                self.counts[index], self.is_endless = attempt, retry.attempts is None
                return None if is_used_up else _delay(retry, attempt, found)
        return None


def _match(retry: Retry, error: Exception) -> Exception | None:
    if isinstance(retry.on, type | tuple):
        return find_error(error, retry.on)
    return error if retry.on(error) else None


def _delay(retry: Retry, attempt: int, error: Exception) -> float:
    if retry.delay is None:
        share = 1 - os.urandom(1)[0] / 512  # Not `random`, which is slow to import.
        return min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(attempt - 1, 20)) * share
    delay = retry.delay(attempt, error) if callable(retry.delay) else retry.delay
    return checks.seconds("Retry: delay", delay, allow_zero=True)
