"""A wait that is watched, and what can be said about it."""

import asyncio
import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from keyedlock._kernel.awaits import frames_of
from keyedlock._kernel.blocks import ThreadBlocks, Waiting, get_front, is_in_block
from keyedlock._kernel.request import Acquisition, Observer, Request
from keyedlock._loop.timers import Deadline

_NOT_THE_USERS = ("keyedlock", "asyncio", "anyio", "contextlib", "threading")
_NAMES_SHOWN = 4

_numbers = itertools.count()


class NestedWait:
    """A wait that was made inside a block, be that the caller's own or one that it inherited.

    Attributes:
        blocks: The front of the list of those blocks. It is `None` for the one wait that is watched outside
            any: that for a re-entrant hold whose task has ended.
        age: How old it was when it last fell due.
        is_reported: Whether it was logged as part of a circle.
        is_warned_of: Whether it was old enough for a warning.
    """

    __slots__ = (
        "acquisition",
        "age",
        "began",
        "blocks",
        "is_reported",
        "is_warned_of",
        "number",
        "owner",
        "timer",
    )

    timer: Deadline | None  # `None` once the wait is over.

    def __init__(self, acquisition: Acquisition[Any], owner: Waiting, began: float) -> None:
        self.acquisition = acquisition
        self.owner = owner
        self.began = began
        self.blocks = get_front() if is_in_block() else None
        self.number = next(_numbers)
        self.age = 0.0
        self.is_reported = self.is_warned_of = False


def observers_of(request: Request[Any]) -> Iterator[Observer]:
    """Yield the layers above a request, and then whoever asked for it."""
    observer = request.observer
    while observer is not None:
        yield observer
        observer = getattr(observer, "observer", None)


def layer_of(request: Request[Any]) -> Acquisition[Any] | None:
    """Return the layer that answers `request` in place of a backend, if one does."""
    layer = request.observer
    return layer if isinstance(layer, Acquisition) and layer.request is request else None


def whole_of(request: Request[Any]) -> Acquisition[Any]:
    """Return what the caller asked for, of which `request` may be one level."""
    whole: Acquisition[Any] = request
    for observer in observers_of(request):
        if isinstance(observer, Acquisition):
            whole = observer
    return whole


def name_of(owner: Waiting) -> str:
    if isinstance(owner, ThreadBlocks):
        names = (repr(thread.name) for thread in threading.enumerate() if thread.ident == owner.thread_id)
        return f"thread {next(names, owner.thread_id)}"
    if isinstance(owner, asyncio.Task):
        return f"task {owner.get_name()!r}"
    return "a callback" if owner is None else "a submitted job"


def names_of(owners: Sequence[Waiting]) -> str:
    return listed([name_of(owner) for owner in owners[:_NAMES_SHOWN]], len(owners))


def listed(names: Sequence[str], count: int) -> str:
    """Join the first few of `count` names."""
    more = [f"{count - _NAMES_SHOWN} more"] if count > _NAMES_SHOWN else []
    return " and ".join([*names[:_NAMES_SHOWN], *more])


def place_of(owner: Waiting) -> str:
    """Return " at file:line" for the user's code in which a task or a thread waits, if there is any."""
    for frame in _frames(owner):
        if frame.f_globals.get("__name__", "").split(".")[0] not in _NOT_THE_USERS:
            return f" at {frame.f_code.co_filename}:{frame.f_lineno}"
    return ""


def _frames(owner: Waiting) -> Iterator[FrameType]:
    if isinstance(owner, ThreadBlocks):
        frame = sys._current_frames().get(owner.thread_id)
        while frame is not None:
            yield frame
            frame = frame.f_back
    elif isinstance(owner, asyncio.Task):
        yield from reversed(frames_of(owner))
