"""Telling whether two calls would do the same: they have the same function, arguments and captured values."""

import dis
import functools
import sys
from collections.abc import Collection, Hashable
from enum import Enum
from itertools import islice
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

# A larger call is equal to no other, as a snapshot of it would hold up the loop.
_MOST_VALUES = 5_000
_MOST_BYTES = 1_000_000
# A larger captured container is likely a cache, and is compared by identity.
_MOST_CAPTURED = 200

_ATOMS = frozenset({str, bytes, int, bool, type(None)})


def signature_of_call(fn: object, args: tuple[Any, ...]) -> Hashable | None:
    """Return a snapshot that is equal for equal calls, or `None` if the call is too large or opaque."""
    is_plain = type(fn) in (FunctionType, MethodType, functools.partial)
    return _try_snapshot([fn if is_plain else _receiver(fn), *args], _MOST_VALUES)


def is_unchanged(before: Hashable, now: Hashable) -> bool:
    """Compare two signatures of one call. Unlike `==`, this notices a change inside a captured value."""
    return before == now and _captured_in(before) == _captured_in(now)


def _captured_in(signature: Hashable) -> list[Hashable]:
    notes = signature if isinstance(signature, tuple) else ()
    return [note.snapshot for note in notes if type(note) is _Captured]


def _try_snapshot(values: list[Any], most: int) -> Hashable | None:
    try:
        return _snapshot(values, most)
    except Exception:
        return None


def _snapshot(walk: list[Any], most: int) -> Hashable:
    """Walk the values and their parts, with no recursion, and note what each is now."""
    notes: list[object] = [len(walk)]
    seen: dict[int, int] = {}
    for value in walk:
        kind = type(value)
        if kind in _ATOMS:
            notes.append((kind, value))
        elif kind is float:
            notes.append((kind, repr(value)))  # 0.0 == -0.0
        elif kind is _Value or kind is _Captured:
            notes.append(value)
        elif id(value) in seen:
            notes.append(seen[id(value)])
        elif _is_only_a_name(kind) or (parts := _parts(value, most)) is None:
            notes.append(_Value(value))
        else:
            if len(walk) + len(parts) > most:
                raise OverflowError
            if kind is not tuple:  # Whether equal tuples are one object is up to the compiler.
                seen[id(value)] = len(notes)
            notes.append((kind, len(parts)))
            walk += parts
    return tuple(notes)


def _parts(value: Any, most: int) -> Collection[object] | None:
    """Return what `value` consists of, or `None` if it is compared by identity."""
    kind = type(value)
    if kind in (tuple, list, set, frozenset):
        parts: Collection[object] = value
        return parts
    if kind in (dict, MappingProxyType):
        return [part for item in islice(value.items(), most) for part in item]
    if kind is FunctionType:
        return _parts_of_function(value) if most > _MOST_CAPTURED else None  # It may capture itself.
    if kind is MethodType:
        return value.__func__, _receiver(value.__self__)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if _has_identity(kind):
        return None
    return _Value(value), *_state(value, most)


def _has_identity(kind: Any) -> bool:
    """Say whether the type's objects equal only themselves."""
    return kind.__eq__ is object.__eq__


def _is_only_a_name(kind: type) -> bool:
    """Say whether the attributes are no part of a call. A mock's are its record of calls."""
    return issubclass(kind, (type, ModuleType, Enum)) or hasattr(kind, "assert_called")


def _state(value: object, most: int) -> list[object]:
    """Return what `copy` would rebuild `value` from. `==` can tell neither what it was, nor 1 from True."""
    if sys.getsizeof(value) > _MOST_BYTES:
        raise OverflowError
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:
        hash(value)  # What is hashable is taken not to change.
        return []
    if isinstance(recipe, str):
        return []
    # The fourth and fifth are iterators, over the items of a sequence and of a mapping.
    return [*recipe[1:3], *(list(islice(items or (), most)) for items in recipe[3:5])]


def _receiver(value: object) -> object:
    """Return what stands for a method's `self`: its identity, as a client's own calls change its state."""
    return id(value), _Value(value)


def _parts_of_function(fn: FunctionType) -> list[object]:
    code = fn.__code__
    parts: list[object] = [id(code), id(fn.__globals__), fn.__defaults__, fn.__kwdefaults__]
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        # A variable that the function assigns is its output, and so must be the very same variable.
        part = id(cell) if name in _assigned_by(code) else _contents(cell)
        parts.append(_Captured(part) if type(part).__hash__ is None else part)
    if vars(fn).keys() - {"__wrapped__"}:
        parts.append(_Captured(vars(fn)))
    return parts


@functools.lru_cache(maxsize=256)
def _assigned_by(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return id(cell)


class _Captured:
    """A mutable value that a function has captured. Two are equal if they are one object, or were alike.

    The one object is most often a log or a cache, which the run itself changes.
    """

    __slots__ = ("_value", "snapshot")

    def __init__(self, value: object) -> None:
        self._value = value
        self.snapshot = _try_snapshot([value], _MOST_CAPTURED)

    def __hash__(self) -> int:
        return id(type(self._value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Captured):
            return False
        return self._value is other._value or (self.snapshot is not None and self.snapshot == other.snapshot)


class _Value:
    """Any object as part of a dict's key. Two are equal only if their types are, and `==` plainly says so."""

    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        kind = type(self._value)
        return id(self._value if _has_identity(kind) else kind)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Value) or type(self._value) is not type(other._value):
            return False
        try:
            return self._value is other._value or (self._value == other._value) is True
        except Exception:
            return False
