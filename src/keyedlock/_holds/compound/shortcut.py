"""The shortcut for a block whose keys are free at both levels, in memory. See `keyedlock._holds.shortcut`.

Two keys that are taken at once have no need of turns. If either is not free, the block is that of an ordinary
`CompoundRequest`, so `__aenter__` does not always return its own object.
"""

from asyncio import get_running_loop
from collections.abc import Awaitable
from types import TracebackType
from typing import Any

from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._holds.compound.request import CompoundRequest
from keyedlock._holds.open_blocks import OpenBlock, get_front, nest, set_front
from keyedlock._holds.request import DONE, GRANTED, HELD, NEW, Request, new_request
from keyedlock._holds.shortcut import NOBODY, QuickRequest
from keyedlock._kernel.tokens import tokens
from keyedlock._loop.per_loop import task_running_on


class QuickPair(QuickRequest[K]):
    """Holds its own key itself, and `_other` holds the outer's. Or it holds nothing, and `_other` both."""

    __slots__ = ("_other",)

    terms: Any  # `CompoundTerms`
    _other: Request[Any]

    async def __aenter__(self) -> Hold[K]:
        if self.state is not NEW:
            return await Request.__aenter__(self)
        key, loop = self.key, get_running_loop()
        states, outer_key, outer_terms = self.terms.outer[0]
        bound, outer_bound = self._states.bound, states.bound
        self.loop_state = here = bound.state if bound and bound.loop is loop else self._states.get()
        there = outer_bound.state if outer_bound and outer_bound.loop is loop else states.get()
        near, far = here.shortcut, there.shortcut
        if near is not None and far is not None and key not in here.queues and outer_key not in there.queues:
            self._other = other = new_request(QuickRequest, states, outer_key, outer_terms)
            other.loop_state = there
            self.granted_at = other.granted_at = here.clock()
            if near.may_take is None or near.may_take(self):
                here.queues[key], self._row = self, NOBODY
                if far.may_take is None or far.may_take(other):
                    there.queues[outer_key], other._row = other, NOBODY
                    self.fencing_token = other.fencing_token = next(tokens)
                    self.state = other.state = HELD
                    self.started = other.started = True
                    self._block, other._block = block, outer_block = OpenBlock(), OpenBlock()
                    block.request, outer_block.request = self, other
                    block.owner = outer_block.owner = task_running_on(loop)
                    block.cancelling = outer_block.cancelling = 0
                    front = get_front()
                    if front.request is None and front.outer is None:
                        block.outer, outer_block.outer = outer_block, None
                        set_front(block)
                    else:
                        nest(outer_block, front)
                        nest(block, get_front())
                    return self
                self.state = GRANTED
                self.local_queue()
                self.finish(None)  # It has not started, so it gets its cost back.
        self.state, self.started = DONE, False
        self._other = new_request(CompoundRequest, self._states, key, self.terms)
        return await self._other.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        other, block = self._other, self._block
        if not self.started:
            await other.__aexit__(kind, error, traceback)
        elif self._row is NOBODY and other._row is NOBODY and block and (outer_block := other._block):
            here, there = self.loop_state, other.loop_state
            block.outer = outer_block.outer  # Or the next block would have to unlink it.
            if here.engine_knows_holders or there.engine_knows_holders:
                other.finish(error)
                self.finish(error)
                return
            del here.queues[self.key], there.queues[other.key]
            self.state = other.state = DONE
            self._row = self._block = block.request = block.owner = None
            other._row = other._block = outer_block.request = outer_block.owner = None
        else:
            outer_loss = other.exit(error)[0]
            if (loss := self.exit(error)[0] or outer_loss) is not None:
                raise loss from error

    @property
    def lost(self) -> bool:
        return super().lost or self._other.lost

    async def release(self) -> None:
        await self._other.release()
        await super().release()

    def depart(self) -> Awaitable[None] | None:
        return self.loop_state.keyspace.leave(self)

    async def _correct(self, cost: int) -> None:
        await super()._correct(cost)
        await self._other.settle(cost)
