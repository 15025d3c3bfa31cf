"""The parts of a compound request: its ticket for its own key, and its requests to other primitives."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from keyedlock._api.keys import K
from keyedlock._api.terms import Terms
from keyedlock._holds.request import GRANTED, WAITING, Request


class Whole(Protocol):
    """Hears what becomes of its parts, among them some that it has since given up."""

    def part_granted(self, part: Any) -> None: ...

    def part_blocked(self, part: Any) -> None: ...

    def part_lost(self, part: Any, reason: str) -> None: ...

    def part_failed(self, part: Any, error: Exception) -> None: ...

    def part_outlasts(self, part: Any, error: Exception) -> bool: ...


class OwnTicket:
    """One attempt at the request's own key. Each has a new ticket, so that a late answer harms nothing."""

    __slots__ = ("_whole", "expired", "fencing_token", "granted_at", "key", "receipt", "started", "terms")

    def __init__(self, whole: Whole, key: Hashable, terms: Terms) -> None:
        if terms.limits.max_hold is not None:
            # The backend would count the wait at the outer against it, so the request keeps the time.
            terms = dataclasses.replace(terms, limits=dataclasses.replace(terms.limits, max_hold=None))
        self._whole = whole
        self.key: Any = key
        self.terms = terms
        self.started = False
        self.fencing_token = 0
        self.granted_at = 0.0
        self.receipt: Any = None
        self.expired: Callable[[], bool] | None = None

    def grant(self, fencing_token: int, expired: Callable[[], bool] | None = None) -> None:
        self.fencing_token = fencing_token
        self.expired = expired
        self._whole.part_granted(self)

    def blocked(self) -> None:
        if not self.fencing_token:
            self._whole.part_blocked(self)

    def lose(self, reason: str) -> None:
        self._whole.part_lost(self, reason)

    def fail(self, error: Exception) -> None:
        self._whole.part_failed(self, error)

    def outlast(self, error: Exception) -> bool:
        return self._whole.part_outlasts(self, error)


class Leg(Request[K]):
    """An ordinary request, but for telling the `whole` that it is part of, if any, what becomes of it."""

    __slots__ = ("whole",)

    def __init__(self) -> None:
        self.whole: Whole | None = None

    def grant(self, fencing_token: int, expired: Callable[[], bool] | None = None) -> None:
        if self.state is WAITING:
            Request.grant(self, fencing_token, expired)
            if self.whole is not None:
                self.whole.part_granted(self)

    def blocked(self) -> None:
        Request.blocked(self)
        if self.state is WAITING and self.whole is not None:
            self.whole.part_blocked(self)

    def refuse(self, error: Exception) -> None:
        if self.state is WAITING or self.state is GRANTED:
            Request.refuse(self, error)
            if self.whole is not None:
                self.whole.part_failed(self, error)

    def lose(self, reason: str) -> None:
        if self.whole is not None and self.state is GRANTED and not self.loop_state.is_gone:
            self.whole.part_lost(self, reason)
        else:
            Request.lose(self, reason)

    def outlast(self, error: Exception) -> bool:
        return Request.outlast(self, error) if self.whole is None else self.whole.part_outlasts(self, error)

    def _interrupts_on_loss(self) -> bool:
        return self.whole is None and Request._interrupts_on_loss(self)  # Else the whole sees to it.

    def _record_loss(self, reason: str) -> None:
        Request._record_loss(self, reason)
        if self.whole is not None:
            self.whole.part_lost(self, reason)
