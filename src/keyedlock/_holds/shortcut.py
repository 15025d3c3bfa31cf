"""The shortcut for the two commonest blocks in memory: one on a free key, and one that waits for a lock.

The life cycle in `request.py` is complete without this file, which only makes those blocks twice as quick. A
request on the shortcut goes through the same states, but it has no `LocalQueue`. The holder stands for its
key, and a lock's waiters are parked in a row behind it. The engine hears of the holder only if it has to, in
order to share the key with other primitives or to enforce `max_hold`.

The way in is `__aenter__`, here or in `compound/shortcut.py`. The one way out, short of ending the block, is
`local_queue`: whoever needs more of the key calls it, and the holder and its row become ordinary requests, in
the same order.
"""

from asyncio import Future, get_running_loop
from collections import OrderedDict
from collections.abc import Awaitable
from types import TracebackType
from typing import Any

from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._api.terms import Terms
from keyedlock._holds.local_queue import LocalQueue
from keyedlock._holds.loop_state import Settings
from keyedlock._holds.open_blocks import OpenBlock, get_front, is_in_own_block, nest, set_front
from keyedlock._holds.request import DONE, GRANTED, HELD, NEW, WAITING, Request
from keyedlock._kernel.engine import Engine
from keyedlock._kernel.tokens import tokens
from keyedlock._loop.per_loop import task_running_on

NOBODY = ()  # The row behind a holder until somebody is parked.


class Shortcut:
    """How one primitive's requests take the shortcut on one loop.

    Attributes:
        may_take: Asks the engine about a key that has no other request of this primitive, if need be.
        parkable_terms: The terms of the requests that may be parked, if any may.
    """

    __slots__ = ("engine", "may_take", "parkable_terms")

    def __init__(self, engine: Engine, settings: Settings, plain_terms: Terms | None) -> None:
        self.engine = engine
        self.may_take = None
        if settings.engine_knows_holders:
            self.may_take = engine.take_if_free
        elif settings.has_rates:
            self.may_take = engine.charge
        is_lock = plain_terms is not None and plain_terms.limits.slots == 1
        may_park = is_lock and self.may_take is None and settings.max_waiters is None
        self.parkable_terms = plain_terms if may_park else None


class QuickRequest(Request[K]):
    """A request of a primitive in memory with no `on_event`.

    While it is on the shortcut, `_row` is not `None`. It is the row that it is in, or holds the key ahead of.
    """

    __slots__ = ()

    async def __aenter__(self) -> Hold[K]:
        bound, loop = self._states.bound, get_running_loop()
        here = bound.state if bound is not None and bound.loop is loop else self._states.get()
        shortcut: Shortcut | None = here.shortcut
        if shortcut is None or self.state is not NEW:
            return await Request.__aenter__(self)
        self.loop_state = here
        task = task_running_on(loop)
        front = get_front()
        is_outermost = front.request is None and front.outer is None
        holder: Any = here.queues.setdefault(self.key, self)
        if holder is self:
            clock = here.clock
            self.granted_at = clock()
            if (may_take := shortcut.may_take) is not None:
                if not may_take(self):
                    del here.queues[self.key]
                    return await Request.__aenter__(self)
                if (max_hold := self.terms.limits.max_hold) is not None:
                    self._expired = shortcut.engine.expire_after(max_hold, self)
            self.fencing_token = next(tokens)
            self._row = NOBODY
        elif (
            self.terms is shortcut.parkable_terms
            and (row := getattr(holder, "_row", None)) is not None
            and (is_outermost or not is_in_own_block(task))
        ):
            if row is NOBODY:
                row = holder._row = OrderedDict()
            row[self] = None
            self._row = row
            self.state = WAITING
            self.receipt = here.clock()  # For `Status.longest_wait`.
            waker: Future[None] = Future()
            self._waker = waker
            try:
                await waker
                if self._row is None:
                    self.start(task)
                    return self
            except BaseException as error:
                self.finish(error)
                raise
        else:
            return await Request.__aenter__(self)

        # This is `start`, less what cannot apply.
        self.state = HELD
        self.started = True
        self._block = block = OpenBlock()
        block.request = self
        block.owner = task
        block.cancelling = 0 if self._expired is None or task is None else task.cancelling()
        if is_outermost:
            block.outer = None
            set_front(block)
        else:
            nest(block, front)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block, here = self._block, self.loop_state
        if self._row is NOBODY and block is not None and not here.engine_knows_holders:
            del here.queues[self.key]
            self.state = DONE
            self._row = self._block = block.request = block.owner = None
        elif self._row is not None:
            self.finish(error)
        else:
            await Request.__aexit__(self, kind, error, traceback)

    def finish(self, error: BaseException | None) -> Awaitable[None] | None:
        if self._expired is not None and self._row is not None and self._expired():
            self.local_queue()
        row, state = self._row, self.state
        if row is None:
            return Request.finish(self, error)
        self.state = DONE
        self._row = self._waker = None
        if state is WAITING:
            del row[self]
            return None
        if (block := self._block) is not None:
            self._block = block.request = block.owner = None
        here = self.loop_state
        if not row:
            del here.queues[self.key]
            if here.engine_knows_holders and not here.loop.is_closed():
                here.keyspace.leave(self)
        elif not here.loop.is_closed():
            heir = here.queues[self.key] = row.popitem(False)[0]
            heir.state = GRANTED
            heir.fencing_token = next(tokens)
            heir.granted_at = here.clock()
            waker, heir._waker = heir._waker, None
            if not waker.done():
                waker.set_result(None)
        return None

    def lose(self, reason: str) -> None:
        if self._row is not None:
            self.local_queue()
        super().lose(reason)

    def local_queue(self) -> LocalQueue:
        queue, here = super().local_queue(), self.loop_state
        row = self._row
        if row is not None and isinstance(here.keyspace, Engine) and not here.is_gone:
            self._row = None
            if not here.engine_knows_holders:
                here.keyspace.adopt(self)
            for parked in row:
                parked._row = None
                parked.enter(parked._waker, here)
        return queue
