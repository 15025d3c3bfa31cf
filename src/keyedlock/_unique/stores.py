"""Which store keeps the claims of which backend."""

import sys
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from keyedlock._core.claim_store import ClaimStore
from keyedlock._core.portable import PortableBackend
from keyedlock._memory.backend import MemoryBackend
from keyedlock._memory.claim_store import MemoryClaims

_in_memory: WeakKeyDictionary[MemoryBackend, dict[Hashable, MemoryClaims]] = WeakKeyDictionary()


def open_store(label: str, backend: object, name: str) -> ClaimStore:
    """Return the claims of `name`. This does no I/O and needs no loop."""
    if isinstance(backend, PortableBackend):
        return open_store(label, backend.wrapped, name)
    if isinstance(backend, MemoryBackend):
        return _in_memory.setdefault(backend, {}).setdefault(name, MemoryClaims())
    # Without that import there can be no RedisBackend, and the extra may be missing.
    if "keyedlock.redis" in sys.modules:
        from keyedlock.redis import RedisBackend
        from keyedlock.redis._claim_store import RedisClaims

        if isinstance(backend, RedisBackend):
            return RedisClaims(backend, name)
    raise TypeError(
        f"{label}: {type(backend).__name__} cannot keep claims. Use a MemoryBackend or a RedisBackend."
    )
