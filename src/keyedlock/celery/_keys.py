"""A job's key, from its arguments. Processes of every release must arrive at the same one."""

# mypy: disable-error-code="import-not-found, import-untyped"

import hashlib
import inspect
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from kombu.utils import json

from keyedlock._api import checks
from keyedlock._api.portable import decode_key, encode_key

_ANY_TASK_ID = str(uuid.UUID(int=0))


class KeyMaker:
    """Applies one task's `unique_on`."""

    def __init__(self, label: str, task: Any, unique_on: object) -> None:
        self._label = label
        self._task = task
        self._signature = inspect.signature(task.run)
        if callable(unique_on):
            checks.plain_function(f"{label}: unique_on", unique_on)
        self._unique_on = unique_on if callable(unique_on) else self._checked_names(unique_on)

    def key_of(self, args: Sequence[object] | None, kwargs: Mapping[str, object] | None) -> Hashable:
        try:
            parts = tuple(map(_key_part, self._values(args or (), kwargs or {})))
        except TypeError as error:
            raise TypeError(f"{self._label}: cannot make a key of these arguments: {error}") from error
        key = (self._task.name, *parts)
        try:
            encode_key((key, _ANY_TASK_ID))  # A job runs under a lock on this pair.
        except ValueError:
            return self._task.name, b"sha256:" + hashlib.sha256(ascii(parts).encode()).hexdigest().encode()
        return key

    def _values(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        if callable(self._unique_on):
            return [self._unique_on(*args, **kwargs)]
        # With `pydantic=True`, a model and the dict that Celery sends for it are the same argument.
        if dump_models := getattr(self._task, "_dump_pydantic_arguments", None):
            args, kwargs = dump_models(args, kwargs)
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        return [call.arguments[name] for name in self._unique_on]

    def _checked_names(self, unique_on: object) -> Sequence[str]:
        label, signature = self._label, self._signature
        names = list(signature.parameters) if unique_on is None else unique_on
        if isinstance(names, str):
            names = [names]
        if not isinstance(names, list | tuple):
            raise TypeError(f"{label}: unique_on must be an argument's name, a list of them or a function.")
        for name in names:
            if name not in signature.parameters:
                raise ValueError(
                    f"{label}: unique_on names {name!r}, which is not among its arguments {signature}."
                )
        return names


def _key_part(value: object) -> Hashable:
    """Return `value` as part of a key. What cannot be one, such as a dict, becomes JSON in bytes."""
    if isinstance(value, list | tuple):
        return tuple(map(_key_part, value))
    try:
        return decode_key(encode_key(value))
    except (TypeError, ValueError):
        dumps: Callable[..., str] = json.dumps
        return dumps(value, sort_keys=True, separators=(",", ":")).encode()
