"""Which store goes with which backend."""

from collections.abc import Callable

from keyedlock._api.capabilities import KeepsCommands
from keyedlock._api.command_store import CommandStore
from keyedlock._api.portable import unwrapped


def store_opener(label: str, backend: object) -> Callable[[str], CommandStore]:
    """Return a function from a queue's name to its store on `backend`, or raise `TypeError`."""
    backend = unwrapped(backend)
    if isinstance(backend, KeepsCommands):
        return backend.__keyedlock_commands__
    raise TypeError(
        f"{label}: {type(backend).__name__} cannot store commands, as the Backend protocol covers only "
        "locks, slots and rates. Use a MemoryBackend or a RedisBackend."
    )
