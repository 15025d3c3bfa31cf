"""Noticing that tasks, or threads, of this process wait for one another's keys in a circle.

Only a caller that waits while it is inside a block can be part of a circle, so no other wait is recorded.
"""

import asyncio
import itertools
import sys
import threading
from collections.abc import Iterator
from contextvars import Context
from types import FrameType
from typing import Any, Protocol
from weakref import WeakValueDictionary

from keyedlock._api.errors import Deadlock
from keyedlock._api.events import logger
from keyedlock._api.protocols import Ticket
from keyedlock._holds.local_queue import LocalRequest
from keyedlock._holds.loop_state import LoopState
from keyedlock._holds.open_blocks import ThreadBlocks

_PATIENCE = 1.0
_MOST_WAITS = 200  # To look at in one search. Each wait has a search, so a long chain would be quadratic.
_NOT_THE_USERS = ("keyedlock", "asyncio", "contextlib", "threading")

_numbers = itertools.count()


class Waiting(LocalRequest, Protocol):
    """What this file needs to know of a `Request`."""

    def obstacle(self) -> tuple[LoopState, Ticket] | None: ...

    def refuse(self, error: Exception) -> None: ...


class NestedWait:
    """A wait of a caller that holds something. After a second, it looks for a circle that it has closed."""

    def __init__(self, request: Waiting, owner: object) -> None:
        here: LoopState = request.loop_state
        self.request = request
        self.owner = owner
        self.number = next(_numbers)
        self._timer = here.loop.call_later(_PATIENCE, self._look, context=Context())
        _waits[id(owner)] = self

    def end(self) -> None:
        self._timer.cancel()
        if _waits.get(id(self.owner)) is self:
            del _waits[id(self.owner)]

    def _look(self) -> None:
        circle = _circle_through(self)
        if not circle or circle[-1] is not self:
            return  # If there is one, the wait that closed it reports it in its own time.
        text = "tasks wait for one another in a circle:" + "".join(f"\n  {_describe(w)}" for w in circle)
        willing = [wait for wait in circle if wait.request.loop_state.raises_on_deadlock]
        if willing:
            last = willing[-1]
            last.request.refuse(last.request.loop_state.subject.error(Deadlock, last.request.key, text))
        else:
            logger.warning("Deadlock: %s", text)


# By the id of the owner. The values are weak, so that a loop that was abandoned leaves nothing here.
_waits: WeakValueDictionary[int, NestedWait] = WeakValueDictionary()


def _circle_through(first: NestedWait) -> list[NestedWait]:
    """Return the waits that keep `first` waiting and that it keeps waiting, or none if it may yet end."""
    blockers: dict[NestedWait, dict[NestedWait, int]] = {}
    pending = [first]
    while pending and len(blockers) < _MOST_WAITS:
        if (wait := pending.pop()) not in blockers:
            blockers[wait] = _waiting_holders(wait)
            pending += blockers[wait]
    stuck = set(blockers)
    # With several slots, a circle is no deadlock while somebody outside it can still make room.
    while free := [
        w for w in stuck if not _lacks_room(w, sum(n for b, n in blockers[w].items() if b in stuck))
    ]:
        stuck.difference_update(free)
        if first not in stuck:
            return []
    circle: dict[NestedWait, None] = {}
    pending = [first]
    while pending:
        held_up = pending.pop()
        found = [
            wait for wait in blockers if wait in stuck and held_up in blockers[wait] and wait not in circle
        ]
        circle.update(dict.fromkeys(found))
        pending += found
    return sorted(circle, key=lambda wait: wait.number) if first in circle else []


def _waiting_holders(wait: NestedWait) -> dict[NestedWait, int]:
    """Return the waits of those who hold what `wait` is for, each with the weight that it holds."""
    weights: dict[NestedWait, int] = {}
    if (obstacle := wait.request.obstacle()) is not None:
        there, ticket = obstacle
        for holder in there.queue(ticket.key).holders:
            if (other := _waits.get(id(holder.owner))) is not None:
                weights[other] = weights.get(other, 0) + holder.terms.weight
    return weights


def _lacks_room(wait: NestedWait, taken_for_good: int) -> bool:
    if not taken_for_good or (obstacle := wait.request.obstacle()) is None:
        return False
    there, ticket = obstacle
    if (slots := ticket.terms.limits.slots) is None:
        return False
    room = slots - taken_for_good
    if ticket.terms.weight > room:
        return True
    for ahead in there.queue(ticket.key).waiters:
        if ahead is ticket or ahead is wait.request:
            break
        if ahead.terms.weight > room and ahead.terms.priority <= ticket.terms.priority:
            return True
    return False


def _describe(wait: NestedWait) -> str:
    there, ticket = wait.request.obstacle() or (wait.request.loop_state, wait.request)
    holders = " and ".join(_name(other.owner) for other in _waiting_holders(wait))
    frames = (
        f for f in _frames(wait.owner) if f.f_globals.get("__name__", "").split(".")[0] not in _NOT_THE_USERS
    )
    place = next((f" at {frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames), "")
    return (
        f"{_name(wait.owner)} waits{place} for {there.subject.about(ticket.key)}, which is held by {holders}"
    )


def _name(owner: object) -> str:
    if isinstance(owner, ThreadBlocks):
        names = (repr(thread.name) for thread in threading.enumerate() if thread.ident == owner.thread_id)
        return f"thread {next(names, owner.thread_id)}"
    return f"task {owner.get_name()!r}" if isinstance(owner, asyncio.Task) else repr(owner)


def _frames(owner: object) -> Iterator[FrameType]:
    """Yield the frames that a task or a thread is waiting in, innermost first."""
    if isinstance(owner, ThreadBlocks):
        frame = sys._current_frames().get(owner.thread_id)
        while frame is not None:
            yield frame
            frame = frame.f_back
    elif isinstance(owner, asyncio.Task):
        frames: list[FrameType] = []
        awaited: Any = owner.get_coro()
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            frames.append(frame)
            awaited = awaited.cr_await
        yield from reversed(frames)
