"""Holding several keys at once."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any, Generic, TypeVar

from keyedlock._api.errors import HoldLost, show_key
from keyedlock._api.hold import Hold
from keyedlock._api.keys import K
from keyedlock._api.terms import Terms
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.request import Acquisition, Confirmation, LoopState, enclosing_requests
from keyedlock._layers.parts import ChainTerms, Step, follow_answers, has_max_hold, untimed_key

Key = TypeVar("Key")
H = TypeVar("H")


class HoldsByKey(Mapping[Key, H]):
    """A read-only mapping whose `repr` cuts long keys, as they may be secrets."""

    def __init__(self, holds: dict[Key, H]) -> None:
        self._holds = holds

    def __getitem__(self, key: Key) -> H:
        return self._holds[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._holds)

    def __len__(self) -> int:
        return len(self._holds)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{show_key(key)}: {hold!r}" for key, hold in self._holds.items()) + "}"


class Many(Generic[K]):
    """Takes its keys one at a time in the backend's one order, so no two callers can wait for each other."""

    def __init__(self, factory: RequestFactory[K], terms: dict[K, Terms], is_reentrant: bool) -> None:
        self._is_reentrant = is_reentrant
        self._factory = factory
        self._terms = terms
        self._holds: dict[K, Acquisition[K]] = {}
        self._entered = False

    async def __aenter__(self) -> Mapping[K, Hold[K]]:
        if self._entered:
            raise RuntimeError("A request can be entered once. Call many() again for each block.")
        self._entered = True
        here = self._factory.states.get()
        # Re-entered keys go first. The last key takes the outer, and a re-entered one would skip it.
        held = self._factory.keys_held_by_caller() if self._is_reentrant else ()
        in_order = {key: self._terms[key] for key in held if key in self._terms}
        ranks: list[object] = []  # A backend keeps to an order only while its ranks are in use.
        in_order |= _plan(here, {k: terms for k, terms in self._terms.items() if k not in in_order}, ranks)
        began, last = here.clock(), next(reversed(in_order), None)
        answers = self._factory.answers
        followed = [follow_answers(answers, key, terms) for key, terms in in_order.items()]
        try:
            for key, terms in in_order.items():
                if terms.timeout:
                    left = max(0.0, terms.timeout - (here.clock() - began))
                    terms = dataclasses.replace(terms, timeout=left, wait=left > 0)
                request = self._factory.request(key, answers.updated(key, terms))
                await request.acquire(check=self._check_none_is_lost if key is last else None)
                self._holds[key] = request
        except BaseException as error:
            # No confirmation is awaited, which in an outage would outlast the timeout.
            for loss, _ in self._exit_all(error):
                if loss is not None:
                    raise loss from error
            raise
        del followed  # Answers are kept only while something refers to them.
        if any(map(has_max_hold, self._terms.values())):
            for each in enclosing_requests(own=True):
                each.start_max_hold()
        return HoldsByKey({key: self._holds[key] for key in self._terms})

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

    def _check_none_is_lost(self) -> None:
        """Raise before the last key starts, as that spends what the outer charges for them all."""
        for key, request in self._holds.items():
            if request.lost:
                raise self._factory.subject.error(
                    HoldLost, key, "the hold was lost while other keys were awaited"
                )

    def _exit_all(self, error: BaseException | None) -> list[tuple[Exception | None, Confirmation]]:
        """Release every key before anything is awaited, so that a cancellation cannot leave some held."""
        return [request.exit(error) for request in reversed(self._holds.values())]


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
    keys = sorted(rank_of, key=rank_of.__getitem__)
    # The wait for the later keys must not count toward `max_hold`.
    plan = {key: wanted[key] if key is keys[-1] else untimed_key(wanted[key]) for key in keys}
    chained = {key: terms for key, terms in plan.items() if isinstance(terms, ChainTerms)}
    if steps := [step for terms in chained.values() for step in terms.outer]:
        factory = steps[0].factory
        beyond = _plan(factory.states.get(), {step.key: step.terms for step in steps}, ranks)
        outer = tuple(Step(factory, key, terms) for key, terms in beyond.items())
        for key, terms in reversed(chained.items()):
            plan[key], outer = dataclasses.replace(terms, outer=outer), ()
    return plan
