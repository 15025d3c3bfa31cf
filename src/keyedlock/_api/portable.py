"""Keys as text, for backends that cross processes.

The text is a Python literal in ASCII, so it is readable in `redis-cli`, harmless on a terminal, and equal for
two keys exactly when they are equal. It is stored, so it cannot change.
"""

import ast
from collections.abc import Hashable
from uuid import UUID

from keyedlock._api.keys import GLOBAL

MAX_KEY_LENGTH = 4096
MAX_KEY_DEPTH = 16
_SURELY_FITS = (MAX_KEY_LENGTH - 2) // 10  # A character takes up to ten, and the quotes two.

_TOO_LONG = f"may take up to {MAX_KEY_LENGTH} characters when written out. Hash a longer one."


def encode_key(key: object, what: str = "a key that processes share", depth: int = 0) -> str:
    """Return the text of `key`, or raise a `TypeError` or `ValueError` that calls it `what`."""
    if type(key) is str and len(key) <= _SURELY_FITS:
        return ascii(key)
    if type(key) not in (str, int, bytes, tuple, UUID) and key is not GLOBAL:
        key = _plain(key, what)
    if isinstance(key, str | bytes | tuple) and len(key) > MAX_KEY_LENGTH:
        raise ValueError(f"{what} {_TOO_LONG}")
    if isinstance(key, int) and key.bit_length() > MAX_KEY_LENGTH * 10 // 3:
        raise ValueError(f"{what} {_TOO_LONG}")
    text = _encode_tuple(key, what, depth) if isinstance(key, tuple) else ascii(key)
    if len(text) > MAX_KEY_LENGTH:
        raise ValueError(f"{what} {_TOO_LONG}")
    return text


def decode_key(text: str) -> Hashable:
    """Return the key that `encode_key` wrote as `text`, or raise `ValueError`."""
    try:
        return _from_syntax(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text!a} is not a key.") from None


def _encode_tuple(key: tuple[object, ...], what: str, depth: int) -> str:
    if depth == MAX_KEY_DEPTH:
        raise ValueError(f"{what} may nest tuples up to {MAX_KEY_DEPTH} deep.")
    text = ""
    for part in key:
        text += "None," if part is None else encode_key(part, what, depth + 1) + ","
        if len(text) > MAX_KEY_LENGTH + 1:
            raise ValueError(f"{what} {_TOO_LONG}")
    return f"({text if len(key) == 1 else text[:-1]})"


def _plain(key: object, what: str) -> object:
    """Return the built-in value that an instance of a subclass equals."""
    plain: object
    if isinstance(key, str):
        plain = str.__str__(key)
    elif isinstance(key, bytes):
        plain = bytes(memoryview(key))
    elif isinstance(key, int):
        plain = int.__index__(key) + 0
    elif isinstance(key, tuple):
        plain = tuple(tuple.__iter__(key))
    elif isinstance(key, UUID):
        plain = UUID(int=key.int)
    else:
        raise TypeError(
            f"{what} must be a str, bytes, int, UUID or a tuple of these, not {type(key).__name__}."
        )
    if key != plain or hash(key) != hash(plain):
        raise TypeError(f"{type(key).__name__} has its own idea of equality, which a server cannot follow.")
    return plain


def _part_from_syntax(node: ast.expr) -> Hashable:
    return None if isinstance(node, ast.Constant) and node.value is None else _from_syntax(node)


def _from_syntax(node: ast.expr) -> Hashable:
    match node:
        case ast.Tuple(parts):
            return tuple(map(_part_from_syntax, parts))
        case ast.Name("GLOBAL"):
            return GLOBAL
        case ast.Call(ast.Name("UUID"), [ast.Constant(str(digits))], []):
            return UUID(digits)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.Constant(str() | bytes() | int() as value):
            return value
    raise ValueError(f"{ast.unparse(node)!a} is not a key.")
