"""What can be a key or a name, on any backend."""

import enum
from collections.abc import Hashable
from types import BuiltinMethodType, CoroutineType, MethodType
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar

from keyedlock._api.errors import Subject

if TYPE_CHECKING:
    import typing_extensions

    # The default is what lets a plain `KeyedLock()` go without an annotation.
    K = typing_extensions.TypeVar("K", bound=Hashable, default=Any)
    K_co = typing_extensions.TypeVar("K_co", bound=Hashable, default=Any, covariant=True)
else:
    K = TypeVar("K", bound=Hashable)
    K_co = TypeVar("K_co", bound=Hashable, covariant=True)

MAX_NAME_LENGTH = 200


class Global(enum.Enum):
    """The type of `GLOBAL`."""

    GLOBAL = "GLOBAL"

    # Enum's own hash is written in Python, and this key is hashed on every request.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return "GLOBAL"

    __str__ = __repr__


GLOBAL: Final = Global.GLOBAL
"""The key of a `Semaphore` or `Limiter` request that names none."""

# A truthy key of one of these types is always valid, and `check_key` costs a tenth of an uncontended hold.
PLAIN_KEY_TYPES: Final = frozenset({str, int, Global})
_METHOD_TYPES: Final = BuiltinMethodType, MethodType
_COMPOUND_TYPES: Final = tuple, frozenset


def check_key(label: str, key: object, what: str = "key", allow_empty: bool = False) -> None:
    """Refuse a key that cannot be looked up, or that is `None` or empty and so probably a missing id."""
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(f"{label}: a {what} must be hashable ({error}).") from None
    if not allow_empty and (key is None or (isinstance(key, str | bytes) and not key)):
        raise ValueError(f"{label}: {key!r} cannot be a {what}, as it is usually a missing id.")
    if type(key) is CoroutineType:
        raise TypeError(f"{label}: a coroutine cannot be a {what}. Await it first.")
    if key != key:
        raise ValueError(f"{label}: {key!r} cannot be a {what}, as it does not equal itself.")


def check_no_method(label: str, key: object) -> None:
    """Refuse a method where a key is taken from an item. Each item would have a key of its own."""
    if isinstance(key, _METHOD_TYPES):
        raise TypeError(f"{label}: a method cannot be a key, or part of one. Call it: {key.__name__}().")
    if isinstance(key, _COMPOUND_TYPES):
        for part in key:
            check_no_method(label, part)


class InnerName(str):
    """The name of a primitive that keyedlock itself uses. It never meets a user's name on a backend.

    Attributes:
        owner: What the primitive's errors and warnings name, if the user never made the primitive.
    """

    __slots__ = ("owner",)

    owner: Subject | None

    def __new__(cls, text: str, owner: Subject | None = None) -> Self:
        name = super().__new__(cls, text)
        name.owner = owner
        return name


def check_name(kind: str, name: str | None, backend: object) -> None:
    """Refuse a name that is unusable, or missing where a backend needs one."""
    if name is None:
        if backend is not None:
            raise ValueError(f"{kind}: a backend needs a name=, as the same name means the same keys.")
    elif not isinstance(name, str):
        raise TypeError(f"{kind}: name must be a str, not {type(name).__name__}.")
    elif not isinstance(name, InnerName) and not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"{kind}: name must have 1 to {MAX_NAME_LENGTH} characters.")


def backend_name(name: str) -> str:
    """Return the name that a backend sees: ours start with one `$`, and a user's leading `$` is doubled."""
    return "$" + name if isinstance(name, InnerName) or name.startswith("$") else str.__str__(name)
