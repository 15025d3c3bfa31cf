"""A command queue for threads, which enqueue and follow commands. Async replicas run them."""

from collections.abc import AsyncIterator, Hashable, Iterator
from datetime import datetime
from typing import Any

from keyedlock import commands
from keyedlock._api.checks import Duration
from keyedlock._api.command_store import State
from keyedlock._api.protocols import Backend
from keyedlock.blocking._calls import ask
from keyedlock.blocking._face import Face, arguments, with_linked_docs
from keyedlock.commands import CommandInfo

_PAGE = 100


@with_linked_docs
class CommandQueue(Face[commands.CommandQueue]):
    """[keyedlock.commands.CommandQueue][] for threads. An async one of the same name serves it."""

    def __init__(
        self,
        *,
        name: str | None = None,
        backend: Backend | None = None,
        max_pending: int | None = None,
        retention: Duration = 86_400,
    ) -> None:
        super().__init__(commands.CommandQueue(**arguments(locals())))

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
    ) -> str:
        """As [keyedlock.commands.CommandQueue.enqueue][]. If interrupted, it may have added the command."""
        return ask(
            self._label,
            lambda: self._inner.enqueue(command_type, params, id=id, key=key, delay=delay, replace=replace),
        )

    def state(self, command_id: str) -> State:
        """As [keyedlock.commands.CommandQueue.state][]."""
        return ask(self._label, lambda: self._inner.state(command_id))

    def result(self, command_id: str, timeout: Duration | None = None) -> Any:
        """As [keyedlock.commands.CommandQueue.result][]."""
        return ask(self._label, lambda: self._inner.result(command_id, timeout))

    def cancel(self, command_id: str) -> bool:
        """As [keyedlock.commands.CommandQueue.cancel][]."""
        return ask(self._label, lambda: self._inner.cancel(command_id))

    def retry(self, command_id: str) -> bool:
        """As [keyedlock.commands.CommandQueue.retry][]."""
        return ask(self._label, lambda: self._inner.retry(command_id))

    def info(self, command_id: str) -> CommandInfo:
        """As [keyedlock.commands.CommandQueue.info][]."""
        return ask(self._label, lambda: self._inner.info(command_id))

    def find(
        self, *, state: State | None = None, type: str | None = None, key: Hashable = None
    ) -> Iterator[CommandInfo]:
        """As [keyedlock.commands.CommandQueue.find][], in a plain `for`."""
        return self._in_pages(self._inner.find(state=state, type=type, key=key))

    def _in_pages(self, found: AsyncIterator[CommandInfo]) -> Iterator[CommandInfo]:
        async def next_page() -> list[CommandInfo]:
            page: list[CommandInfo] = []
            while len(page) < _PAGE and (info := await anext(found, None)) is not None:
                page.append(info)
            return page

        while page := ask(self._label, next_page):
            yield from page
