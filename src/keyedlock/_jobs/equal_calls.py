"""Telling whether two calls would do the same: they have the same function, arguments and captured values."""

import dis
import functools
from collections.abc import Hashable
from types import CellType, CodeType, FunctionType
from typing import Any

# A longer container is compared as it is later, as copying a whole cache for each call would be slow.
_LONGEST_COPY = 100


def signature_of_call(fn: object, args: tuple[Any, ...]) -> Hashable:
    """Return a value that is equal for equal calls. A later change to a variable does not change it."""
    seen: dict[int, int] = {}
    return _snapshot(fn, seen, copies=True), _snapshot(args, seen, copies=True)


def _snapshot(value: Any, seen: dict[int, int], *, copies: bool) -> Hashable:
    """`copies` says whether to note what a list, dict or set has now, and `seen` stops at a cycle."""
    kind = type(value)
    parts: Any
    if kind is tuple and len(value) <= _LONGEST_COPY:
        return kind, *(_snapshot(item, seen, copies=copies) for item in value)
    if kind is FunctionType:
        # What a closure captures is often a log or a cache that its own run changes.
        parts, copies = _parts_of_function(value), False
    elif kind is functools.partial:
        parts = value.func, value.args, *value.keywords.items()
    elif copies and kind in (list, dict, set) and len(value) <= _LONGEST_COPY:
        parts = value.items() if kind is dict else value
    else:
        return _Value(value)
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = len(seen)
    return kind, *(_snapshot(part, seen, copies=copies) for part in parts)


def _parts_of_function(fn: FunctionType) -> list[object]:
    code = fn.__code__
    parts: list[object] = [id(code), id(fn.__globals__), fn.__defaults__, *(fn.__kwdefaults__ or {}).items()]
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        # A variable that the function assigns is its output, and so must be the very same variable.
        parts.append(id(cell) if name in _assigned_by(code) else _contents(cell))
    return parts


@functools.lru_cache(maxsize=256)
def _assigned_by(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return id(cell)


class _Value:
    """Any object as part of a dict's key. Two are equal only if their types are, and `==` plainly says so."""

    __slots__ = ("_hash", "_value")

    def __init__(self, value: object) -> None:
        self._value = value
        try:
            self._hash = hash(value)
        except Exception:
            self._hash = 0

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Value) or type(self._value) is not type(other._value):
            return False
        try:
            return self._value is other._value or (self._value == other._value) is True
        except Exception:
            return False
