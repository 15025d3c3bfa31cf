"""Noticing that a task is about to wait for what only it could free."""

import asyncio
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

from keyedlock._core.terms import Terms
from keyedlock._primitives.actors import Actor, actor_of
from keyedlock._primitives.session import Line, Session

if TYPE_CHECKING:
    from keyedlock._primitives.ticket import Ticket

_FEW_HOLDS = 64
_TURNS_TO_CLOSE = 16  # Two for each generator in a chain.


async def lasts(is_stuck: Callable[[], bool]) -> bool:
    """Say whether what looks like a deadlock is still there a few loop turns later.

    After a `break`, a task seems to be inside a dropped async generator's block until the loop closes it.
    """
    for _ in range(_TURNS_TO_CLOSE):
        if not is_stuck():
            return False
        await asyncio.sleep(0)
    return is_stuck()


def waits_for_itself(session: Session, key: Hashable, terms: Terms, actor: Actor) -> bool:
    """Say whether a new request could be admitted only after `actor` leaves a block that it is in."""
    own = _own_weight(session, key, terms, actor)
    if own is None:
        return False
    line = session.line(key) or Line()
    return _is_stuck(terms, own, (t for t in line.waiters if t.terms.priority <= terms.priority))


def blocks_ticket(ticket: "Ticket[Any]") -> bool:
    """Say whether `ticket`, which is waiting, needs the running task to leave a block that it is in."""
    session, terms = ticket.session, ticket.terms
    own = _own_weight(session, ticket.key, terms, actor_of(asyncio.current_task()))
    line = session.line(ticket.key) if own is not None else None
    if own is None or line is None or ticket not in line.waiters:
        return False
    # The sort is stable, so this is the order of admission.
    queue = sorted(line.waiters, key=lambda waiter: waiter.terms.priority)
    return _is_stuck(terms, own, queue[: queue.index(ticket)])


def _own_weight(session: Session, key: Hashable, terms: Terms, actor: Actor) -> int | None:
    """Return the slots of `key` that the actor's blocks take, or `None` if they cannot matter."""
    if terms.limits.slots is None:
        return None
    candidates: Iterable[Ticket[Any]] = actor
    if len(actor) > _FEW_HOLDS:
        # Searching them all on each request would be quadratic. This misses only a twin primitive's holds.
        line = session.line(key)
        candidates = () if line is None else filter(actor.__contains__, line.holders)
    weights = (
        t.terms.weight for t in candidates if t.session.scope == session.scope and t.key == key and not t.lost
    )
    return sum(weights) or None


def _is_stuck(terms: Terms, own: int, ahead: Iterable["Ticket[Any]"]) -> bool:
    room = (terms.limits.slots or 0) - own
    return terms.weight > room or any(t.terms.weight > room and t.terms.timeout is None for t in ahead)
