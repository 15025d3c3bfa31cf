"""Which store goes with which backend."""

import functools
from collections.abc import Callable

from keyedlock._api.portable import unwrapped
from keyedlock._kernel.memory_backend import MemoryBackend
from keyedlock.commands._memory_store import MemoryCommandStore
from keyedlock.commands._store import CommandStore, KeepsCommands


def store_opener(label: str, backend: object) -> Callable[[str], CommandStore]:
    """Return a function from a queue's name to its store on `backend`, or raise `TypeError`."""
    backend = unwrapped(backend)
    if isinstance(backend, MemoryBackend):
        return functools.partial(_open_in_memory, backend)
    if isinstance(backend, KeepsCommands):
        return backend.__keyedlock_commands__
    raise TypeError(
        f"{label}: {type(backend).__name__} cannot store commands, as the Backend protocol covers only "
        "locks, slots and rates. Use a MemoryBackend or a RedisBackend."
    )


def _open_in_memory(backend: MemoryBackend, name: str) -> CommandStore:
    store = backend.__keyedlock_store__(MemoryCommandStore, name)
    store.loops.get()
    return store
