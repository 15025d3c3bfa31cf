"""Entering a key again from the task, or thread, that holds it.

The first hold is the *root*, and the only one that the backend hears of. It stays held until it and all its
inner holds have ended, in any order.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any

from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._holds.deadlock import own_holds
from keyedlock._holds.open_blocks import is_in_own_block
from keyedlock._holds.request import DONE, HELD, NEW, Request
from keyedlock._loop.cancellation import Interruption


class Reentrant(Request[K]):
    """A root, or an inner hold of one."""

    may_reenter = True
    _root: "Reentrant[K] | None" = None
    _inner: "dict[Reentrant[K], None] | None" = None
    _entered_by: tuple[asyncio.Task[Any], int] | None = None  # With its count of cancel requests.
    _is_detached = False
    _has_ended = False  # As far as its own caller knows.

    async def __aenter__(self) -> Hold[K]:
        task = asyncio.current_task()
        root = self._find_root() if self.may_reenter and self.state is NEW and is_in_own_block(task) else None
        if root is None:
            return await super().__aenter__()
        if root.lost:
            raise root._loss("the caller lost it before entering it again")
        self.state, self.started, self._root = HELD, True, root
        self.fencing_token, self.granted_at = root.fencing_token, root.granted_at
        self._entered_by = None if task is None else (task, task.cancelling())
        if root._inner is None:
            root._inner = {}
        root._inner[self] = None
        return self

    @property
    def lost(self) -> bool:
        if self._root is None:
            return super().lost
        return self.error is not None or (self.state is HELD and self._root.lost)

    @property
    def is_fallback(self) -> bool:
        return super().is_fallback if self._root is None else self._root.is_fallback

    def detach(self) -> None:
        """Keep the block, by which the task is known when it asks again, but let a loss interrupt nobody."""
        self._is_detached = True

    def exit(self, error: BaseException | None) -> tuple[Exception | None, Awaitable[None] | None]:
        if self._root is not None and self.state is HELD:
            self.error = self._root.error
        return super().exit(error)

    def finish(self, error: BaseException | None) -> Awaitable[None] | None:
        root = self._root
        if root is None:
            self._has_ended = True
            return None if self._inner else super().finish(error)
        if self.state is DONE or root._inner is None:
            return None
        del root._inner[self]
        confirmation = root.finish(error) if root._has_ended else None
        self.state, self.error, self._entered_by = DONE, root.error, None
        return confirmation

    def lose(self, reason: str) -> None:
        was_held = self.state is HELD and self.error is None
        super().lose(reason)
        if not was_held or self.error is None:
            return
        inner = list(self._inner or ())
        outermost = next((hold for hold in inner if hold._interrupts_on_loss()), None)
        if self._interruption is None and outermost is not None and outermost._entered_by is not None:
            outermost._interruption = Interruption(*outermost._entered_by)
        for hold in *inner, self:
            if hold._is_detached:
                hold.finish(self.error)  # Nobody has to release a hold that is lost.

    async def _correct(self, cost: int) -> None:
        await (super()._correct(cost) if self._root is None else self._root.settle(cost))

    def _interrupts_on_loss(self) -> bool:
        return not self._is_detached and not self._has_ended and super()._interrupts_on_loss()

    def _find_root(self) -> "Reentrant[K] | None":
        self.loop_state = here = self._states.get()
        for held in own_holds(here, self.key):
            # A reader of a ReadWriteLock weighs less than a writer, and cannot stand for one.
            if isinstance(held, Reentrant) and held.terms.weight >= self.terms.weight:
                return held
        return None
