"""What a queue was constructed with, and how it words its errors and reports."""

import logging
from dataclasses import replace
from typing import Any

from keyedlock._api import events
from keyedlock._api.errors import BackendError, KeyedLockError, Subject
from keyedlock._api.events import Event, Hooks, logger
from keyedlock.commands import _values
from keyedlock.commands._command import CommandFailed
from keyedlock.commands._keys import command_id_of
from keyedlock.commands._store import CommandRecord, Rejection


class QueueSettings(Subject):
    """Its errors name a command where a primitive's name a key. An id of `None` names no command."""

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
        kind, message = _values.read_failure(record.outcome)
        text = f"it failed with {kind}: {message}" if message else f"it failed with {kind}"
        return self.error(CommandFailed, command_id, text, error_type=kind, error_message=message)

    def emit(self, event: Event[Any]) -> None:
        """Tell `on_event`, under a command's id even for its inner lock's events."""
        if self.hooks:
            events.emit(self.hooks, replace(event, key=command_id_of(event.key)))

    def report(self, error: KeyedLockError, *, raised: BaseException | None = None) -> None:
        """Log an error that has no caller to go to, with the traceback of what a handler `raised`."""
        logger.log(logging.WARNING if raised is None else logging.ERROR, "%s", error, exc_info=raised)
        self.emit(Event("error", self.name, error.key, error=error))
