"""What a queue was constructed with, and how it words its errors and reports."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from keyedlock._core import events
from keyedlock._core.command_store import Record, Rejection
from keyedlock._core.errors import BackendError, KeyedLockError
from keyedlock._core.events import Event, logger
from keyedlock.commands import _values
from keyedlock.commands._command import CommandFailed

E = TypeVar("E", bound=KeyedLockError)


@dataclass(frozen=True)
class Settings:
    label: str
    name: str | None
    max_pending: int | None
    max_attempts: int
    retention: float
    on_event: Callable[[Event[Any]], object] | None

    def about(self, command_id: str | None) -> str:
        return self.label if command_id is None else f"{self.label}, command {command_id!r}"

    def error(self, kind: type[E], command_id: str | None, text: str, **details: Any) -> E:
        message = f"{self.about(command_id)}: {text.removesuffix('.')}."
        return kind(message, name=self.name, key=command_id, **details)

    def relabel(self, error: KeyedLockError, command_id: str | None) -> KeyedLockError:
        """Return a store's error as a new one that names the queue and the command."""
        kind = BackendError if isinstance(error, Rejection) else type(error)
        labelled = self.error(kind, command_id, str(error))
        labelled.__cause__ = error.__cause__
        return labelled

    def failure(self, command_id: str, record: Record) -> CommandFailed:
        kind, message = _values.read_failure(record)
        text = f"it failed with {kind}: {message}" if message else f"it failed with {kind}"
        return self.error(CommandFailed, command_id, text, error_type=kind, error_message=message)

    def emit(self, event: Event[Any]) -> None:
        """Tell `on_event`, under the queue's own name even if the event is its inner lock's."""
        if self.on_event is not None:
            events.emit(self.on_event, replace(event, name=self.name))

    def report(self, error: KeyedLockError, *, raised: BaseException | None = None) -> None:
        """Log an error that has no caller to go to, with the traceback of what a handler `raised`."""
        logger.log(logging.WARNING if raised is None else logging.ERROR, "%s", error, exc_info=raised)
        self.emit(Event("error", self.name, error.key, error=error))
