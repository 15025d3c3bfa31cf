"""Which holds the running code is inside of, itself or through the tasks that spawned it.

Each block that is entered goes on the front of a linked list in a context variable. A new task inherits the
list as it is at that moment, so it is inside the blocks that were open when it was spawned, and no others.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

from keyedlock._api.hold import Hold

# How many blocks are looked at on each entry. Looking at all would make holding many keys quadratic.
NEAREST_BLOCKS = 64
TURNS_TO_CLOSE = 16  # Two for each generator in a chain.

Owner: TypeAlias = "asyncio.Task[Any] | ThreadBlocks | None"
# Who waits for a key. A submitted job has no task until it is admitted, so its future stands for it.
Waiting: TypeAlias = "Owner | asyncio.Future[Any]"


class OpenBlock:
    """One `async with`, or one call under a hold. It has no `__init__`, which would add a tenth to a hold.

    Attributes:
        hold: `None` once the block has ended, so that the tasks that it spawned do not keep the key alive.
        owner: The task that is in the block, or the `ThreadBlocks` of the thread that is.
        cancelling: The task's count of cancel requests when the block began.
        outer: The next block in the list.
    """

    __slots__ = ("cancelling", "hold", "outer", "owner")

    hold: Hold[Any] | None
    owner: Owner
    cancelling: int
    outer: "OpenBlock | None"


def _empty_list() -> OpenBlock:
    block = OpenBlock()
    block.hold = block.owner = block.outer = None
    return block


_front: ContextVar[OpenBlock] = ContextVar("keyedlock.blocks", default=_empty_list())  # noqa: B039
# Bound once, as Python binds a method of an imported name anew for each call.
get_front, set_front = _front.get, _front.set


class ThreadBlocks(OpenBlock):
    """A thread's open blocks, for `keyedlock.blocking`, which enters and leaves them from other contexts.

    It stays at the front of the list, and the thread's blocks go in behind it.
    """

    __slots__ = ("thread_id",)

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.hold = None
        self.outer = _empty_list()

    def __bool__(self) -> bool:
        """Say whether the thread is in a block. Any thread may ask."""
        return next(open_from(self), None) is not None

    def act(self) -> None:
        """Have the running context act as this thread from now on."""
        set_front(self)


def open_block(hold: Hold[Any], task: asyncio.Task[Any] | None) -> OpenBlock:
    """Put a block of the running `task` on the list. To end it, clear its `hold` and its `owner`."""
    block = OpenBlock()
    block.hold = hold
    block.owner = task
    block.cancelling = 0 if task is None else task.cancelling()
    front = get_front()
    if front.hold is None and front.outer is None:
        block.outer = None
        set_front(block)
        return block
    block.outer = front
    # Blocks need not end in order, so unlink those that have ended, or the list would grow for ever.
    last, steps = block, NEAREST_BLOCKS
    while steps and (outer := last.outer) is not None:
        if outer.hold is None:
            last.outer = outer.outer
        else:
            last, steps = outer, steps - 1
    if type(front) is ThreadBlocks:
        block.owner = front
        front.outer = block
    else:
        set_front(block)
    return block


def is_in_own_block(task: asyncio.Task[Any] | None) -> bool:
    """Say whether the running `task` has a block open. Its own come before those that it inherited."""
    front = get_front()
    block: OpenBlock | None = front
    while block is not None and block.hold is None:
        block = block.outer
    return block is not None and (block.owner is task or block.owner is front)


def is_in_block() -> bool:
    """Say whether the running code is inside an open block, be it its own or one that it inherited."""
    block: OpenBlock | None = get_front()
    while block is not None and block.hold is None:
        block = block.outer
    return block is not None


async def still_deadlocked(is_deadlocked: Callable[[], object]) -> bool:
    """Say whether what looks like a deadlock is still there a few loop turns later.

    After a `break`, a task seems to be inside a dropped async generator's block until the loop closes it.
    """
    for _ in range(TURNS_TO_CLOSE):
        if not is_deadlocked():
            return False
        await asyncio.sleep(0)
    return bool(is_deadlocked())


def caller() -> Owner:
    """Return the `owner` of any block that the running code enters."""
    front = get_front()
    return front if type(front) is ThreadBlocks else asyncio.current_task()


def enclosing_blocks() -> Iterator[OpenBlock]:
    """Yield the open blocks around the running code, innermost first."""
    return open_from(get_front())


def open_from(block: OpenBlock | None) -> Iterator[OpenBlock]:
    """Yield the blocks of a list that are still open."""
    while block is not None:
        if block.hold is not None:
            yield block
        block = block.outer
