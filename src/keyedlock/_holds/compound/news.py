"""Passing on the live limits that a request brings, when it is held back before any backend hears of it."""

import contextlib
from collections.abc import Hashable
from contextvars import Context

from keyedlock._api.errors import KeyedLockError
from keyedlock._api.terms import Limits
from keyedlock._holds.compound.terms import Step, outer_steps
from keyedlock._holds.loop_state import LoopState


class LimitNews(dict[tuple[LoopState, Hashable], Limits]):
    """The limits last passed on for each key of each level. Only a change is worth a round trip."""

    __slots__ = ()

    def report(self, own: Step) -> None:
        for step in own, *outer_steps(own.terms):
            limits = step.terms.limits
            if limits.answered_at is not None:
                there = step.states.get()
                last = self.get((there, step.key))
                if last is None or last.slots != limits.slots or last.rates != limits.rates:
                    self[there, step.key] = limits
                    there.loop.create_task(_refresh(there, step.key, limits), context=Context())


async def _refresh(there: LoopState, key: Hashable, limits: Limits) -> None:
    # The request itself meets any such error when its turn comes.
    with contextlib.suppress(KeyedLockError, TypeError, ValueError):
        await there.refresh(key, limits)
