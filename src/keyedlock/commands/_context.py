"""What a queue and its runs share: the settings, the store, the lock, and the watcher of completions."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from keyedlock._api import events
from keyedlock._api.errors import BackendError, KeyedLockError, Subject
from keyedlock._api.events import Event, Hooks, logger
from keyedlock._loop.burst_log import BurstLog
from keyedlock._primitives.lock import KeyedLock
from keyedlock.commands import _codec
from keyedlock.commands._command import CommandFailed
from keyedlock.commands._store import CommandRecord, CommandStore, Delivery, Rejection


class QueueSettings(Subject):
    """What a queue was constructed with, and how it words its errors and reports.

    Its messages name a command's id where a primitive's would name a key. With `None` they name no command.
    """

    __slots__ = ("hooks", "max_attempts", "max_pending", "retention")

    def __init__(
        self, subject: Subject, max_pending: int | None, max_attempts: int, retention: float, hooks: Hooks
    ) -> None:
        super().__init__(subject.label, subject.name)
        self.max_pending = max_pending
        self.max_attempts = max_attempts
        self.retention = retention
        self.hooks = hooks

    def about(self, key: object) -> str:
        command_id = command_id_of(key)
        return self.label if command_id is None else f"{self.label}, command {command_id!r}"

    def relabel(self, error: Exception, key: object) -> Any:
        return super().relabel(BackendError(str(error)) if isinstance(error, Rejection) else error, key)

    def failure(self, command_id: str, record: CommandRecord) -> CommandFailed:
        kind, message = _codec.read_failure(record.outcome)
        text = f"it failed with {kind}: {message}" if message else f"it failed with {kind}"
        return self.error(CommandFailed, command_id, text, error_type=kind, error_message=message)

    def emit(self, event: Event[Any]) -> None:
        """Pass `event` to `on_event`. An event of the inner lock gets the command's id as its key."""
        if self.hooks:
            events.emit(self.hooks, replace(event, key=command_id_of(event.key)))

    def report(self, error: KeyedLockError, *, raised: BaseException | None = None) -> None:
        """Log an error that has no caller to go to, with the traceback of what a handler `raised`."""
        logger.log(logging.WARNING if raised is None else logging.ERROR, "%s", error, exc_info=raised)
        self.emit(Event("error", self.name, error.key, error=error))


class _LockKey(tuple[Hashable]):
    """The lock's key for a command that has a key. It is a tuple, so it never equals a command's id.

    `command_id` lets the lock's events and errors name the command.
    """

    command_id: str


def lock_key(command: Delivery) -> Hashable:
    """Return the key of the lock that the command runs under.

    Commands with one key share a lock, so the next one waits even for a cancelled handler to finish.
    """
    if command.key is None:
        return command.id
    key = _LockKey((_codec.key_of(command.key),))
    key.command_id = command.id
    return key


def command_id_of(key: object) -> object:
    """Return the id of the command behind a lock's key.

    It is `None` for a tuple that came from the backend, as when another process's hold is reaped.
    """
    return getattr(key, "command_id", None) if isinstance(key, tuple) else key


class CompletionWatcher:
    """Passes on the store's hints that a command may have ended. It watches only while it has callbacks."""

    def __init__(self, store: CommandStore) -> None:
        self._store = store
        self._callbacks: dict[str, dict[Callable[[], object], None]] = {}
        self._unwatch: Callable[[], None]

    @contextmanager
    def watching(self, command_id: str, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` whenever the command may have ended. Only reading the record tells for sure."""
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


@dataclass(frozen=True)
class QueueContext:
    """What all the runs of one queue on one event loop share."""

    settings: QueueSettings
    store: CommandStore
    lock: KeyedLock[Hashable]
    completions: CompletionWatcher
    # The backend and the name, which another object for the same queue has too.
    identity: tuple[object, str]
    log: BurstLog
