"""Holding several keys at once."""

import dataclasses
from collections.abc import Awaitable, Mapping
from types import MappingProxyType, TracebackType
from typing import Generic

from keyedlock._core.errors import HoldLost
from keyedlock._core.keys import K
from keyedlock._core.loops import PerLoop
from keyedlock._core.terms import Terms
from keyedlock._primitives.hold import Hold
from keyedlock._primitives.request import Request, new_request
from keyedlock._primitives.session import Session


class Many(Generic[K]):
    """Takes its keys one at a time in the backend's one order, so no two callers can wait for each other."""

    def __init__(self, sessions: PerLoop[Session], terms: dict[K, Terms]) -> None:
        self._sessions = sessions
        self._terms = terms
        self._tickets: dict[K, Request[K]] = {}
        self._entered = False

    async def __aenter__(self) -> Mapping[K, Hold[K]]:
        if self._entered:
            raise RuntimeError("A request can be entered once. Call many() again for each block.")
        self._entered = True
        session = self._sessions.get()
        ranks = {key: session.rank(key) for key in self._terms}
        began = session.clock()
        try:
            for key in sorted(ranks, key=ranks.__getitem__):
                terms = self._terms[key]
                if terms.timeout:
                    left = max(0.0, terms.timeout - (session.clock() - began))
                    terms = dataclasses.replace(terms, timeout=left, wait=left > 0)
                ticket = new_request(self._sessions, key, terms)
                await ticket.__aenter__()
                self._tickets[key] = ticket
            for key, ticket in self._tickets.items():
                if ticket.lost:
                    raise session.error(HoldLost, key, "the hold was lost while other keys were awaited")
        except BaseException as error:
            # No confirmation is awaited, which in an outage would outlast the timeout.
            for loss, _ in self._exit_all(error):
                if loss is not None:
                    raise loss from error
            raise
        return MappingProxyType({key: self._tickets[key] for key in self._terms})

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        exits = self._exit_all(error)
        for _, confirmation in exits:
            if confirmation is not None and (error is None or isinstance(error, Exception)):
                await confirmation
        for loss, _ in exits:
            if loss is not None:
                raise loss from error

    def _exit_all(self, error: BaseException | None) -> list[tuple[Exception | None, Awaitable[None] | None]]:
        """Release every key before anything is awaited, so that a cancellation cannot leave some held."""
        return [ticket.exit(error) for ticket in reversed(self._tickets.values())]
