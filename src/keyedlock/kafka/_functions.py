"""The user's functions. A mistake in how they are wired fails every record, so it must park none."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from keyedlock._api import checks
from keyedlock._api.keys import PLAIN_KEY_TYPES, check_key, check_no_method
from keyedlock.kafka._clients.protocol import Record


def check_plain_function(what: str, fn: Callable[[Any], object], argument: str) -> None:
    checks.plain_function(what, fn)
    checks.takes(what, fn, argument)


class KeyFunction:
    """`key` or `limiter_key`, with a check of what it returns."""

    def __init__(self, what: str, fn: Callable[[Record], Hashable]) -> None:
        check_plain_function(what, fn, "record")
        self._what = what
        self._fn = fn
        self._gave_a_key = self._gave_a_wrong_type = self._gave_a_method = False

    @property
    def is_miswired(self) -> bool:
        """Whether no record is to blame: it has returned a method, or only types that no key can have."""
        return self._gave_a_method or (self._gave_a_wrong_type and not self._gave_a_key)

    def key_of(self, record: Record) -> Hashable:
        key = self._fn(record)
        if type(key) not in PLAIN_KEY_TYPES:
            try:
                check_no_method(self._what, key)
            except TypeError:
                self._gave_a_method = True
                raise
            try:
                check_key(self._what, key, allow_empty=True)
            except TypeError:
                self._gave_a_wrong_type = True
                raise
        self._gave_a_key |= key is not None
        return key


@dataclass(frozen=True, slots=True)
class HandlerConfig:
    """The user's functions, and how they are called."""

    handler: Callable[[Any], Awaitable[object]]
    key: KeyFunction | None
    limiter_key: KeyFunction | None
    dead_letter: Callable[[Record, Exception], Awaitable[object]] | None
    batch: int | None

    @property
    def is_miswired(self) -> bool:
        return any(each is not None and each.is_miswired for each in (self.key, self.limiter_key))
