"""Keys as text, for backends that cross processes.

The text is a Python literal in ASCII, so it is readable in `redis-cli`, harmless on a terminal, and equal for
two keys exactly when they are equal. It is stored, so it cannot change.
"""

import ast
from collections.abc import Awaitable, Callable, Hashable
from typing import Any
from uuid import UUID

from keyedlock._api.capabilities import is_down, knowing_limits, obstacle_of, outage_of, serves_many_loops
from keyedlock._api.keys import GLOBAL
from keyedlock._api.protocols import Backend, Keyspace, Ticket
from keyedlock._api.rates import Rate
from keyedlock._api.status import Holder, Status
from keyedlock._api.terms import Limits
from keyedlock._api.usage import Allowance

MAX_KEY_LENGTH = 4096
MAX_KEY_DEPTH = 16
_SURELY_FITS = (MAX_KEY_LENGTH - 2) // 10  # A character takes up to ten, and the quotes two.

_TOO_LONG = f"may take up to {MAX_KEY_LENGTH} characters when written out. Hash a longer one."


def encode_key(key: object, what: str = "a key on Redis or PostgreSQL", depth: int = 0) -> str:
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


class PortableBackend:
    """Another backend under Redis's rules for keys, so that a test refuses what production would."""

    def __init__(self, wrapped: Backend) -> None:
        self.wrapped = wrapped

    def keyspace(self, name: str, on_reaped: Callable[[Any, Holder], None]) -> Keyspace:
        return _PortableKeyspace(self.wrapped.keyspace(name, on_reaped), encode_key)


def unwrapped(backend: object) -> object:
    """Return the backend that keeps the data, however many overrides are nested around it."""
    while isinstance(backend, PortableBackend):
        backend = backend.wrapped
    return backend


class _PortableKeyspace:
    def __init__(self, wrapped: Keyspace, check: Callable[[Any], object]) -> None:
        self._wrapped = wrapped
        self._check = check

    def enter(self, ticket: Ticket) -> None:
        self._check(ticket.key)
        self._wrapped.enter(ticket)

    def leave(self, ticket: Ticket) -> Awaitable[None] | None:
        return self._wrapped.leave(ticket)

    def retry_after(self, ticket: Ticket) -> float | None:
        return self._wrapped.retry_after(ticket)

    def outage(self, ticket: Ticket) -> str | None:
        return outage_of(self._wrapped, ticket)

    def is_down(self, key: Hashable) -> bool:
        return is_down(self._wrapped, key)

    def serves_many_loops(self) -> bool:
        return serves_many_loops(self._wrapped)

    def rank(self, key: Hashable) -> Any:
        self._check(key)
        return self._wrapped.rank(key)

    def job_ids(self) -> Keyspace:
        return _PortableKeyspace(self._wrapped.job_ids(), lambda pair: [*map(encode_key, pair)])

    async def flush(self) -> None:
        await self._wrapped.flush()

    async def status(self, key: Hashable) -> Status:
        self._check(key)
        return await self._wrapped.status(key)

    async def settle(self, ticket: Ticket, cost: int) -> None:
        await self._wrapped.settle(ticket, cost)

    async def pause(self, key: Hashable, seconds: float) -> None:
        self._check(key)
        await self._wrapped.pause(key, seconds)

    async def add(self, key: Hashable, limits: Limits, amount: int) -> None:
        self._check(key)
        await self._wrapped.add(key, limits, amount)

    async def refresh(self, key: Hashable, limits: Limits) -> None:
        self._check(key)
        await knowing_limits(self._wrapped, "refresh").refresh(key, limits)

    async def allowances(self, key: Hashable, limits: Limits) -> list[Allowance]:
        self._check(key)
        return await knowing_limits(self._wrapped, "usage").allowances(key, limits)

    def obstacle(self, ticket: Ticket) -> Rate | None:
        return obstacle_of(self._wrapped, ticket)
