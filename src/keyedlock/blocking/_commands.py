"""A command queue for threads, which enqueue and follow commands. Async replicas run them."""

from collections.abc import AsyncIterator, Hashable, Iterator
from datetime import datetime
from typing import Any

from keyedlock import commands
from keyedlock._api.checks import Duration
from keyedlock._api.protocols import Backend
from keyedlock.blocking._calls import call
from keyedlock.blocking._wrapper import SyncWrapper, async_arguments
from keyedlock.commands import CommandInfo
from keyedlock.commands._store import State

_PAGE = 100


class CommandQueue(SyncWrapper[commands.CommandQueue]):
    """Enqueues commands and reads their results. An async queue of the same name runs them.

    See [keyedlock.commands.CommandQueue][].
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_pending: int | None = None,
        retention: Duration = 86_400,
    ) -> None:
        super().__init__(commands.CommandQueue(**async_arguments(locals())))

    def __repr__(self) -> str:
        return f"<blocking {self._label}>"

    def enqueue(
        self,
        command_type: str,
        params: object = None,
        *,
        id: str | None = None,
        key: Hashable = None,
        delay: Duration | datetime | None = None,
        replace: bool = False,
        max_delay: Duration | None = None,
    ) -> str:
        """Add a command and return its id. If it is interrupted, it may have added the command.

        See [keyedlock.commands.CommandQueue.enqueue][].
        """
        return call(
            self._label,
            lambda: self._inner.enqueue(
                command_type, params, id=id, key=key, delay=delay, replace=replace, max_delay=max_delay
            ),
        )

    def state(self, command_id: str) -> State:
        """Return `"queued"`, `"running"`, `"succeeded"`, `"failed"` or `"cancelled"`.

        See [keyedlock.commands.CommandQueue.state][].
        """
        return call(self._label, lambda: self._inner.state(command_id))

    def result(self, command_id: str, timeout: Duration | None = None) -> Any:
        """Wait for the command to end, and return its result or raise `CommandFailed`.

        See [keyedlock.commands.CommandQueue.result][].
        """
        return call(self._label, lambda: self._inner.result(command_id, timeout))

    def cancel(self, command_id: str) -> bool:
        """Cancel the command, and return `False` if it had already succeeded or failed.

        See [keyedlock.commands.CommandQueue.cancel][].
        """
        return call(self._label, lambda: self._inner.cancel(command_id))

    def retry(self, command_id: str) -> bool:
        """Queue a failed or cancelled command again. Return `False` if it is unfinished, or has succeeded.

        See [keyedlock.commands.CommandQueue.retry][].
        """
        return call(self._label, lambda: self._inner.retry(command_id))

    def info(self, command_id: str) -> CommandInfo:
        """Return what is on record about the command.

        See [keyedlock.commands.CommandQueue.info][].
        """
        return call(self._label, lambda: self._inner.info(command_id))

    def find(
        self, *, state: State | None = None, type: str | None = None, key: Hashable = None
    ) -> Iterator[CommandInfo]:
        """Iterate over the commands on record that match all that is given, oldest first.

        See [keyedlock.commands.CommandQueue.find][].
        """
        return self._in_pages(self._inner.find(state=state, type=type, key=key))

    def _in_pages(self, found: AsyncIterator[CommandInfo]) -> Iterator[CommandInfo]:
        async def next_page() -> list[CommandInfo]:
            page: list[CommandInfo] = []
            while len(page) < _PAGE and (info := await anext(found, None)) is not None:
                page.append(info)
            return page

        while page := call(self._label, next_page):
            yield from page
