"""Which store goes with which backend."""

import sys
from collections.abc import Callable
from functools import partial

from keyedlock._core.command_store import CommandStore
from keyedlock._core.portable import unwrapped
from keyedlock._memory.backend import MemoryBackend
from keyedlock._memory.command_store import store_on


def store_opener(label: str, backend: object) -> Callable[[str], CommandStore]:
    """Return a function from a queue's name to its store on `backend`, or raise `TypeError`."""
    backend = unwrapped(backend)
    if isinstance(backend, MemoryBackend):
        return partial(store_on, backend)
    # Whoever has a RedisBackend has imported this, and nobody else needs the extra.
    if "keyedlock.redis" in sys.modules:
        from keyedlock.redis import RedisBackend
        from keyedlock.redis._command_store import RedisCommandStore

        if isinstance(backend, RedisBackend):
            return partial(RedisCommandStore, backend)
    raise TypeError(
        f"{label}: {type(backend).__name__} cannot store commands, as the Backend protocol covers only "
        "locks, slots and rates. Use a MemoryBackend or a RedisBackend."
    )
