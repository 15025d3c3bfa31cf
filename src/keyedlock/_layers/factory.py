"""The inside of a primitive that is `within` another, or has a `fallback`."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from keyedlock._api import checks
from keyedlock._api.errors import NO_KEY, NeverFits
from keyedlock._api.keys import GLOBAL, K, check_key
from keyedlock._api.protocols import Backend
from keyedlock._api.status import Status
from keyedlock._api.terms import Limits, OnLost, Options, Terms, apply_options
from keyedlock._kernel.factory import RequestFactory
from keyedlock._kernel.request import LoopState, Settings, request_maker
from keyedlock._layers.chain import Chain, FairShareQueues
from keyedlock._layers.parts import ChainTerms, Step

_PASSED_ON = frozenset({"priority", "weight", "cost", "label"})


class Links(NamedTuple):
    """The other primitives, and how to ask the outer one."""

    outer: RequestFactory[Any] | None
    outer_key: Callable[[Any], Hashable] | None
    share: int | Callable[[Any], int]
    fallback: RequestFactory[Any] | None


class ChainFactory(RequestFactory[K]):
    """Makes `ChainTerms`, and chains that follow them."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        on_lost: OnLost | None,
        accepted: frozenset[str],
        links: Links,
    ) -> None:
        super().__init__(settings, backend, on_lost, accepted)
        self._new_request = request_maker(self.states)
        self.request = self._new_chain
        self.links = links
        if links.outer is not None:
            self.accepted = accepted | (links.outer.accepted & _PASSED_ON) | {"outer_key"}
        self._outer_options = self.accepted - accepted

    def set_limits(self, limits: Limits | Callable[[K], Limits]) -> None:
        outer, outer_key, share, fallback = self.links
        if not isinstance(limits, Limits):
            super().set_limits(limits)
            return
        self._limits_of = lambda key: limits
        others_are_fixed = all(
            factory is None or factory.plain_terms is not None for factory in (outer, fallback)
        )
        if others_are_fixed and outer_key is None and not callable(share):
            self.plain_terms = self._read(GLOBAL, {}, limits)

    async def status(self, key: K) -> Status:
        status = await super().status(key)
        if (queue := self.states.get().extension(FairShareQueues).get(key)) is None:
            return status
        return dataclasses.replace(status, waiting=status.waiting + len(queue.backlog))

    async def pause(self, key: K, seconds: float) -> None:
        if (fallback := self._fallback_limiter()) is not None:
            await fallback.pause(key, seconds)
        await super().pause(key, seconds)

    async def resume(self, key: K) -> None:
        if (fallback := self._fallback_limiter()) is not None:
            await fallback.resume(key)
        await super().resume(key)

    async def reset(self, key: K, limits: Limits) -> None:
        if (fallback := self._fallback_limiter()) is not None:
            await fallback.reset(key, limits)
        await super().reset(key, limits)

    async def flush(self) -> None:
        await super().flush()
        if (outer := self.links.outer) is not None and outer.states.peek() is not None:
            await outer.flush()

    def _fallback_limiter(self) -> RequestFactory[Any] | None:
        fallback = self.links.fallback
        return fallback if fallback is not None and "cost" in fallback.accepted else None

    def _is_shared(self, state: LoopState) -> bool:
        # A fallback is in memory. Refuse a second loop now, rather than in the middle of an outage.
        return self.links.fallback is None and super()._is_shared(state)

    def _new_chain(self, key: K, terms: Terms) -> Chain[K]:
        assert type(terms) is ChainTerms
        return Chain(self._new_request(key, terms), terms, self.answers)

    def _read(self, key: object, options: Options, limits: Limits) -> Terms:
        outer = self.links.outer
        terms = ChainTerms(limits)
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

    def _link(self, terms: ChainTerms, key: Hashable, options: Options) -> None:
        outer, outer_key_of, share, fallback = self.links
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
                text = f"its backend cannot be reached, and it is too much for the fallback ({error})"
                terms.fallback = self.subject.error(NeverFits, key, text)

    def _checked_share(self, key: Hashable, share: object) -> int:
        if type(share) is int and share > 0:
            return share
        return checks.count(f"{self.subject.about(key)}: share", share)


def levels_of(factory: RequestFactory[Any]) -> list[RequestFactory[Any]]:
    """Return `factory`, and then those of the primitives that it is within, the nearest first."""
    outer = factory.links.outer if isinstance(factory, ChainFactory) else None
    return [factory] if outer is None else [factory, *levels_of(outer)]


def outer_key_of(factory: RequestFactory[Any]) -> Callable[[Any], Hashable] | None:
    return factory.links.outer_key if isinstance(factory, ChainFactory) else None


def fallback_of(factory: RequestFactory[Any]) -> RequestFactory[Any] | None:
    return factory.links.fallback if isinstance(factory, ChainFactory) else None


def _passed_to(factory: RequestFactory[Any], options: Options) -> Any:
    if _PASSED_ON.issuperset(options) and factory.accepted.issuperset(options):
        return options
    return {name: value for name, value in options.items() if name in _PASSED_ON and name in factory.accepted}


def _step(factory: RequestFactory[Any], key: Hashable, options: Options) -> Step:
    terms = factory.terms(key, _passed_to(factory, options) if options else options)
    return tuple.__new__(Step, (factory, key, terms))  # A third of the time of `Step(...)`.
