"""A command's parameters, result, failure and key, as the text that a store keeps."""

import contextlib
import functools
import json
import math
import operator
from collections.abc import Hashable
from typing import Any

from keyedlock._api.keys import check_key
from keyedlock._api.portable import decode_key, encode_key
from keyedlock.commands._store import DAMAGED, CommandRecord, encode_failure

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_MESSAGE = 4000

_TOO_LARGE = "it takes more than 1 MiB. Store it elsewhere and pass a reference"
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def encode(what: str, value: object) -> str:
    """Return `value` as JSON, or raise `TypeError` or `ValueError` with a message that opens with `what`."""
    try:
        _check_size(value, MAX_BYTES, 0)
        text = _to_json(value)
        if len(text) > MAX_BYTES:
            raise ValueError(_TOO_LARGE)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what} cannot be stored as JSON: {error}.") from None
    return text


def _check_size(value: object, budget: int, depth: int) -> int:
    """Check `value`, and return `budget` minus a lower bound on its size as JSON.

    It raises as soon as the budget is used up, so a huge value is refused without reading all of it.
    """
    if isinstance(value, str):
        budget -= len(value) + 2
    elif isinstance(value, dict | list | tuple):
        if depth == MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        budget -= len(value) + 1
        if budget < len(value):
            raise ValueError(_TOO_LARGE)
        if isinstance(value, dict):
            for key in value:
                if not isinstance(key, str):
                    raise TypeError(f"a key must be a str, not {type(key).__name__}")
                budget -= len(key) + 3
        for part in value.values() if isinstance(value, dict) else value:
            budget = _check_size(part, budget, depth + 1)
    elif isinstance(value, int):
        budget -= value.bit_length() // 4 or 1
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}")
    elif isinstance(value, float) or value is None:
        budget -= 3
    else:
        raise TypeError(f"JSON has no {type(value).__name__}")
    if budget < 0:
        raise ValueError(_TOO_LARGE)
    return budget


def decode(text: str | None) -> Any:
    """Return the value that `encode` wrote as `text`, or raise `ValueError`."""
    if text is None or not text.isascii():
        raise ValueError("it is missing, or not in ASCII")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def failure_of(error: BaseException) -> CommandRecord:
    try:
        message = str(error)
    except Exception:
        message = "(its text could not be read)"
    if len(message) > MAX_MESSAGE:
        message = message[:MAX_MESSAGE] + "..."
    return CommandRecord("failed", encode_failure(type(error).__name__, message))


def damaged(what: str, error: ValueError) -> CommandRecord:
    return CommandRecord("failed", encode_failure(DAMAGED, f"its {what} cannot be read: {error}"))


def read_failure(outcome: str | None) -> tuple[str, str]:
    """Return the type and the text of a failed command's error."""
    try:
        failure = decode(outcome)
        return str(failure["type"]), str(failure["message"])
    except (ValueError, TypeError, KeyError):
        return DAMAGED, "its error cannot be read"


def with_counts(failure: str | None, counts: list[int]) -> str | None:
    """Return a failure that is being retried, with how many each of a list of retries has decided."""
    return failure if len(counts) == 1 else _to_json({**json.loads(failure or "{}"), "counts": counts})


def read_counts(failure: str | None, length: int) -> list[int]:
    """Return what `with_counts` added. If the failure is from a handler with other retries, start afresh."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        counts = [max(0, operator.index(each)) for each in decode(failure)["counts"]]
        if len(counts) == length:
            return counts
    return [0] * length


def key_text(label: str, key: Hashable) -> str:
    """Return `key` as it is stored. The rules are the same on every backend, as they are for parameters."""
    check_key(label, key)
    try:
        encode_key((key,), "a command's key")  # Its lock's key has to fit too.
        return encode_key(key)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label}: {error}") from None


def key_of(text: str | None) -> Hashable:
    """Return the key that is stored as `text`. If the text is damaged, return the text itself."""
    return None if text is None else _decoded(text)


@functools.lru_cache(maxsize=4096)
def _decoded(text: str) -> Hashable:
    try:
        return decode_key(text)
    except ValueError:
        return text
