"""Holding several keys at once."""

import dataclasses
from collections.abc import Awaitable, Mapping
from types import MappingProxyType, TracebackType
from typing import Any, Generic

from keyedlock._api.errors import HoldLost
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._api.terms import Terms
from keyedlock._holds.compound.terms import CompoundTerms, Step
from keyedlock._holds.gate import Gate
from keyedlock._holds.loop_state import LoopState
from keyedlock._holds.reentrant import Reentrant
from keyedlock._holds.request import Request


class Many(Generic[K]):
    """Takes its keys one at a time in the backend's one order, so no two callers can wait for each other."""

    def __init__(self, gate: Gate[K], terms: dict[K, Terms]) -> None:
        self._gate = gate
        self._terms = terms
        self._requests: dict[K, Request[K]] = {}
        self._entered = False

    async def __aenter__(self) -> Mapping[K, Hold[K]]:
        if self._entered:
            raise RuntimeError("A request can be entered once. Call many() again for each block.")
        self._entered = True
        here = self._gate.states.get()
        # A key that is entered again takes nothing at any level, so it cannot take the outer for the others.
        held = self._gate.keys_held_by_caller() if issubclass(self._gate.request_type, Reentrant) else ()
        in_order = {key: self._terms[key] for key in held if key in self._terms}
        ranks: list[object] = []  # A backend keeps to an order only while its ranks are in use.
        in_order |= _plan(here, {k: terms for k, terms in self._terms.items() if k not in in_order}, ranks)
        began = here.clock()
        try:
            for key, terms in in_order.items():
                if terms.timeout:
                    left = max(0.0, terms.timeout - (here.clock() - began))
                    terms = dataclasses.replace(terms, timeout=left, wait=left > 0)
                request = self._gate.request(key, terms)
                await request.__aenter__()
                self._requests[key] = request
            for key, request in self._requests.items():
                if request.lost:
                    raise here.subject.error(HoldLost, key, "the hold was lost while other keys were awaited")
        except BaseException as error:
            # No confirmation is awaited, which in an outage would outlast the timeout.
            for loss, _ in self._exit_all(error):
                if loss is not None:
                    raise loss from error
            raise
        return MappingProxyType({key: self._requests[key] for key in self._terms})

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        exits = self._exit_all(error)
        for _, confirmation in exits:
            if confirmation is not None and (error is None or isinstance(error, Exception)):
                await confirmation
        for loss, _ in exits:
            if loss is not None:
                raise loss from error

    def _exit_all(self, error: BaseException | None) -> list[tuple[Exception | None, Awaitable[None] | None]]:
        """Release every key before anything is awaited, so that a cancellation cannot leave some held."""
        return [request.exit(error) for request in reversed(self._requests.values())]


def _plan(there: LoopState, wanted: dict[Any, Terms], ranks: list[object]) -> dict[Any, Terms]:
    """Put one level's keys in order, and have the last of them take each key of the next level once.

    Two callers that each took an outer slot with their first key could wait for each other's for ever.
    """
    rank_of: dict[Any, Any] = {}
    ranks.append(rank_of)
    try:
        for key in wanted:
            rank_of[key] = there.keyspace.rank(key)
    except (TypeError, ValueError) as error:
        raise there.subject.relabel(error, key) from None
    plan = {key: wanted[key] for key in sorted(rank_of, key=rank_of.__getitem__)}
    compound = {key: terms for key, terms in plan.items() if isinstance(terms, CompoundTerms)}
    if steps := [step for terms in compound.values() for step in terms.outer]:
        states = steps[0].states
        beyond = _plan(states.get(), {step.key: step.terms for step in steps}, ranks)
        outer = tuple(Step(states, key, terms) for key, terms in beyond.items())
        for key, terms in reversed(compound.items()):
            plan[key], outer = dataclasses.replace(terms, outer=outer), ()
    return plan
