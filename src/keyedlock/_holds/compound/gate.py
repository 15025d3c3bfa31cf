"""The gate of a primitive that is `within` another, or has a `fallback`."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from keyedlock._api import checks
from keyedlock._api.errors import NO_KEY, NeverFits
from keyedlock._api.keys import GLOBAL, K, check_key
from keyedlock._api.options import Options, apply_options
from keyedlock._api.protocols import Backend
from keyedlock._api.terms import Limits, OnLost, Terms
from keyedlock._holds.compound.request import CompoundEntrance, CompoundRequest
from keyedlock._holds.compound.shortcut import QuickPair
from keyedlock._holds.compound.terms import CompoundTerms, Step
from keyedlock._holds.gate import Gate
from keyedlock._holds.loop_state import LoopState, Settings
from keyedlock._holds.reentrant import Reentrant
from keyedlock._holds.request import Request, new_request
from keyedlock._holds.shortcut import QuickRequest

_PASSED_ON = frozenset({"priority", "weight", "cost", "label"})


class Links(NamedTuple):
    """The other primitives, and how to ask the outer one."""

    outer: Gate[Any] | None
    outer_key: Callable[[Any], Hashable] | None
    share: int | Callable[[Any], int]
    fallback: Gate[Any] | None


class ReentrantCompound(Reentrant[K], CompoundRequest[K]):
    """A re-entrant hold of a lock that is `within` another primitive. Inner holds take no more of that."""


class CompoundGate(Gate[K]):
    """Makes `CompoundTerms`, and requests that follow them."""

    def __init__(
        self, settings: Settings, backend: Backend, on_lost: OnLost, accepted: frozenset[str], links: Links
    ) -> None:
        super().__init__(settings, backend, on_lost, accepted)
        is_simple = links.fallback is None and all(
            gate is not None and gate.request_type is QuickRequest and not gate.settings.has_max_hold
            for gate in (self, links.outer)
        )
        self.request_type = QuickPair if is_simple else CompoundRequest
        self.job_request_type = CompoundRequest
        self.fallback = links.fallback
        self._links = links
        if links.outer is not None:
            self.outer_gates = (links.outer, *links.outer.outer_gates)
            self.accepted = accepted | (links.outer.accepted & _PASSED_ON) | {"outer_key"}
        self._outer_options = self.accepted - accepted

    def set_limits(self, limits: Limits | Callable[[K], Limits]) -> None:
        outer, outer_key, share, fallback = self._links
        self._limits_of = (lambda key: limits) if isinstance(limits, Limits) else limits
        others_are_fixed = all(gate is None or gate.plain_terms is not None for gate in (outer, fallback))
        if isinstance(limits, Limits) and others_are_fixed and outer_key is None and not callable(share):
            self.plain_terms = self._read(GLOBAL, {}, limits)

    def make_reentrant(self) -> None:
        self.request_type = self.job_request_type = ReentrantCompound

    def held_back(self, key: K) -> int:
        entrance: Any = self.states.get().entrance
        turnstile = entrance.turnstiles.get(key)
        return 0 if turnstile is None else len(turnstile.behind)

    def request(self, key: K, terms: Terms) -> Request[K]:
        return new_request(self.job_request_type, self.states, key, terms)

    def _read(self, key: object, options: Options, limits: Limits) -> Terms:
        outer = self._links.outer
        terms = CompoundTerms(limits)
        terms.on_lost = self.on_lost
        if options:
            own: Any = options
            if not self._outer_options.isdisjoint(options):
                own = {name: value for name, value in options.items() if name not in self._outer_options}
            try:
                apply_options(terms, own, self.accepted)
            except (TypeError, ValueError) as error:
                raise self.subject.relabel(error, key) from None
        if key is not NO_KEY or self.plain_terms is not None:
            self._link(terms, GLOBAL if key is NO_KEY else key, options)
        elif outer is not None:
            outer.check_options(_passed_to(outer, options))
        return terms

    def _link(self, terms: CompoundTerms, key: Hashable, options: Options) -> None:
        outer, outer_key_of, share, fallback = self._links
        if outer is not None:
            outer_key = options.get("outer_key")
            if outer_key is None:
                outer_key = GLOBAL if outer_key_of is None else outer_key_of(key)
            if outer_key is not GLOBAL:
                check_key(self.subject.label, outer_key, what="key of the outer primitive")
            terms.outer = (_step(outer, outer_key, options),)
            terms.share = self._checked_share(key, share(key)) if callable(share) else share
        if fallback is not None:
            try:
                terms.fallback = _step(fallback, key, options)
            except NeverFits as error:
                # Too much for the fallback is no reason to refuse it now.
                terms.fallback = error.with_traceback(None)

    def _checked_share(self, key: Hashable, share: object) -> int:
        if type(share) is int and share > 0:
            return share
        return checks.count(f"{self.subject.about(key)}: share", share)

    def _start(self, loop: asyncio.AbstractEventLoop) -> LoopState:
        state, gates = super()._start(loop), self.outer_gates
        state.entrance = CompoundEntrance(state, lambda: [s for gate in gates if (s := gate.states.peek())])
        return state


def _passed_to(gate: Gate[Any], options: Options) -> Any:
    if _PASSED_ON.issuperset(options) and gate.accepted.issuperset(options):
        return options
    return {name: value for name, value in options.items() if name in _PASSED_ON and name in gate.accepted}


def _step(gate: Gate[Any], key: Hashable, options: Options) -> Step:
    terms = gate.terms(key, _passed_to(gate, options) if options else options)
    return tuple.__new__(Step, (gate.states, key, terms))  # A third of the time of `Step(...)`.
