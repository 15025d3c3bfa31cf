"""Noticing that a task is about to wait for what only it could free."""

import asyncio
from collections.abc import Callable, Hashable, Iterable
from itertools import islice

from keyedlock._api.terms import Terms
from keyedlock._holds.compound.terms import CompoundTerms, outer_steps
from keyedlock._holds.local_queue import LocalRequest
from keyedlock._holds.loop_state import LoopState
from keyedlock._holds.open_blocks import NEAREST_BLOCKS, caller, enclosing_requests

_TURNS_TO_CLOSE = 16  # Two for each generator in a chain.


async def still_deadlocked(is_deadlocked: Callable[[], bool]) -> bool:
    """Say whether what looks like a deadlock is still there a few loop turns later.

    After a `break`, a task seems to be inside a dropped async generator's block until the loop closes it.
    """
    for _ in range(_TURNS_TO_CLOSE):
        if not is_deadlocked():
            return False
        await asyncio.sleep(0)
    return is_deadlocked()


def would_wait_for_caller(loop_state: LoopState, key: Hashable, terms: Terms) -> bool:
    """Say whether a new request could be admitted only after the caller leaves a block that it is in."""
    if terms.wait and isinstance(terms, CompoundTerms) and _caller_fills_an_outer(terms):
        return True
    own = _own_weight(loop_state, key, terms) if terms.wait else 0
    return own > 0 and _is_stuck(
        terms, own, (w for w in loop_state.queue(key).waiters if w.terms.priority <= terms.priority)
    )


def waits_for_caller(request: LocalRequest) -> bool:
    """Say whether `request`, which is waiting, needs the caller to leave a block that it is in."""
    if _caller_fills_an_outer(request.terms):
        return True
    own = _own_weight(request.loop_state, request.key, request.terms)
    if not own:
        return False
    # The sort is stable, so this is the order of admission.
    queue = sorted(request.loop_state.queue(request.key).waiters, key=lambda waiter: waiter.terms.priority)
    return _is_stuck(request.terms, own, queue[: queue.index(request)])


def _caller_fills_an_outer(terms: Terms) -> bool:
    weights = ((step, _own_weight(step.states.get(), step.key, step.terms)) for step in outer_steps(terms))
    return any(own > 0 and _is_stuck(step.terms, own, ()) for step, own in weights)


def _own_weight(loop_state: LoopState, key: Hashable, terms: Terms) -> int:
    """Return how many of the slots of `key` the caller's own blocks take."""
    if terms.limits.slots is None:
        return 0
    return sum(request.terms.weight for request in own_holds(loop_state, key) if not request.lost)


def own_holds(loop_state: LoopState, key: Hashable) -> list[LocalRequest]:
    """Return the requests of the caller's own blocks on `key`."""
    candidates = list(islice(enclosing_requests(), NEAREST_BLOCKS + 1))
    if len(candidates) > NEAREST_BLOCKS:
        # This misses only the holds that are lost, or were taken through another primitive of the same name.
        candidates = list(loop_state.queue(key).holders)
    on_key = [r for r in candidates if r.loop_state.scope == loop_state.scope and r.key == key]
    return [request for request in on_key if request.owner is caller()]


def _is_stuck(terms: Terms, own: int, ahead: Iterable[LocalRequest]) -> bool:
    room = (terms.limits.slots or 0) - own
    return terms.weight > room or any(w.terms.weight > room and w.terms.timeout is None for w in ahead)
