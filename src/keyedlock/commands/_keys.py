"""A command's key, and the key of the lock that it runs under."""

import functools
from collections.abc import Hashable

from keyedlock._api.keys import check_key
from keyedlock._api.portable import decode_key, encode_key
from keyedlock.commands._store import Delivery


def key_text(label: str, key: Hashable) -> str:
    """Return `key` as it is stored. The rules are the same on every backend, as they are for parameters."""
    check_key(label, key)
    try:
        encode_key((key,), "a command's key")  # Its lock's key has to fit too.
        return encode_key(key)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label}: {error}") from None


def key_of(text: str | None) -> Hashable:
    """Return the key that is stored as `text`. Text that is damaged stands for itself."""
    return None if text is None else _decoded(text)


@functools.lru_cache(maxsize=4096)
def _decoded(text: str) -> Hashable:
    try:
        return decode_key(text)
    except ValueError:
        return text


class _KeyLock(tuple[Hashable]):
    """A tuple, which no id is. It also tells the lock's events which command they are about."""

    command_id: str


def lock_key(command: Delivery) -> Hashable:
    """The commands of a key share a lock, so the next waits even for a cancelled handler to finish."""
    if command.key is None:
        return command.id
    key = _KeyLock((key_of(command.key),))
    key.command_id = command.id
    return key


def command_id_of(key: object) -> object:
    """Return the id behind a lock's key, or `None` for a key's lock that another process held."""
    return getattr(key, "command_id", None) if isinstance(key, tuple) else key
