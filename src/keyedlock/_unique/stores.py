"""Which store keeps the claims of which backend."""

import sys

from keyedlock._core.claim_store import ClaimStore
from keyedlock._core.portable import unwrapped
from keyedlock._memory.backend import MemoryBackend
from keyedlock._memory.claim_store import claims_on


def open_store(label: str, backend: object, name: str) -> ClaimStore:
    """Return the claims of `name`. This does no I/O and needs no loop."""
    backend = unwrapped(backend)
    if isinstance(backend, MemoryBackend):
        return claims_on(backend, name)
    # Without that import there can be no RedisBackend, and the extra may be missing.
    if "keyedlock.redis" in sys.modules:
        from keyedlock.redis import RedisBackend
        from keyedlock.redis._claim_store import RedisClaims

        if isinstance(backend, RedisBackend):
            return RedisClaims(backend, name)
    raise TypeError(
        f"{label}: {type(backend).__name__} cannot keep claims. Use a MemoryBackend or a RedisBackend."
    )
