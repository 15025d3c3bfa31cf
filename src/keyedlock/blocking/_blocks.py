"""An async context manager as a plain one."""

import asyncio
import functools
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, TypeVar

from keyedlock.blocking._calls import Call, portal_for
from keyedlock.blocking._portal import Portal

T = TypeVar("T")
W = TypeVar("W")


class Block(Generic[T, W]):
    """`wrap` turns what the async block gives into what the thread gets. Any thread may exit it."""

    __slots__ = ("_label", "_portal", "_request", "_wrap")

    def __init__(
        self, label: str, request: AbstractAsyncContextManager[T, None], wrap: Callable[[str, Portal, T], W]
    ) -> None:
        self._label = label
        self._request = request
        self._wrap = wrap
        self._portal: Portal | None = None

    def __enter__(self) -> W:
        self._portal = portal = portal_for(self._label)
        return Call(portal, self._enter, self._undo).ask(self._label)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._portal is not None:
            Call(self._portal, functools.partial(self._request.__aexit__, kind, error, traceback)).finish()

    async def _enter(self) -> W:
        # Wrapped here, so that the thread has nothing left to do in which it could be interrupted.
        assert self._portal is not None
        return self._wrap(self._label, self._portal, await self._request.__aenter__())

    async def _undo(self, entered: W) -> None:
        await self._request.__aexit__(asyncio.CancelledError, asyncio.CancelledError(), None)
