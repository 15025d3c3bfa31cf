"""Telling whoever waits for a command, or runs it, that it may have ended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keyedlock.commands._store import CommandStore


class Endings:
    """Watches the store for as long as anyone here waits for a command to end."""

    def __init__(self, store: CommandStore) -> None:
        self._store = store
        self._callbacks: dict[str, dict[Callable[[], object], None]] = {}
        self._unwatch: Callable[[], None]

    @contextmanager
    def watching(self, command_id: str, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` whenever the command may have ended. It has to look for itself."""
        if not self._callbacks:
            self._unwatch = self._store.watch(self)
        callbacks = self._callbacks.setdefault(command_id, {})
        callbacks[callback] = None
        try:
            yield
        finally:
            del callbacks[callback]
            if not callbacks:
                del self._callbacks[command_id]
                if not self._callbacks:
                    self._unwatch()

    def on_ready(self, command_type: str | None, delay: float) -> None:
        """Do nothing: new work is the replica's concern."""

    def on_ended(self, command_id: str | None) -> None:
        for each in list(self._callbacks) if command_id is None else [command_id]:
            for callback in list(self._callbacks.get(each, ())):
                callback()
