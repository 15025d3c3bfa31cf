"""The inside of a primitive: keys and options in, requests out."""

import asyncio
import dataclasses
from collections import ChainMap
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic

from keyedlock._api import checks
from keyedlock._api.capabilities import adding_once, serves_many_loops
from keyedlock._api.errors import NO_KEY, AcquireTimeout, TimeoutInOutage
from keyedlock._api.hold import Hold
from keyedlock._api.key_forms import KeyForms
from keyedlock._api.keys import K, check_key
from keyedlock._api.protocols import Backend
from keyedlock._api.rates import Reservoir
from keyedlock._api.status import Status
from keyedlock._api.terms import Limits, OnLost, Options, Terms, apply_options
from keyedlock._api.usage import Usage
from keyedlock._kernel.answers import Answers
from keyedlock._kernel.deadlock import detector_of
from keyedlock._kernel.droppable import DroppableHold
from keyedlock._kernel.long_waits import watch_rates
from keyedlock._kernel.request import Acquisition, LoopState, Settings, enclosing_requests, request_maker
from keyedlock._loop import overrides
from keyedlock._loop.per_loop import USE_A_SERVER_OR_BLOCKING, PerLoop

_LAST_PRIORITY = 2**53
_NO_LIMITS = Limits(None, {}, None)


class RequestFactory(Generic[K]):
    """What the public classes, `blocking` and the pool all ask for keys through.

    Attributes:
        states: The primitive's state on the running loop.
        plain_terms: The terms of a request with no options, unless they depend on the key.
        request: Returns a new acquisition of a key, on terms from `terms`. It needs no running loop.
    """

    def __init__(
        self, settings: Settings, backend: Backend, on_lost: OnLost | None, accepted: frozenset[str]
    ) -> None:
        self.subject = settings.subject
        self.backend = backend
        self.on_lost = on_lost
        self.states: PerLoop[LoopState] = PerLoop(
            self.subject.label,
            self._start,
            LoopState.end,
            is_shared=self._is_shared,
            remedy=USE_A_SERVER_OR_BLOCKING,
        )
        self.plain_terms: Terms | None = None
        self.request: Callable[[K, Terms], Acquisition[K]] = request_maker(self.states)
        self.key_forms = KeyForms(self.subject.label, lambda: self.active_keys().copy())
        self.settings = settings
        self.accepted = accepted
        self.answers = Answers(self.subject)
        self._limits_of: Callable[[K], Limits] = lambda key: _NO_LIMITS
        # The last `timeout` that was a request's only option, and its terms. Most callers pass a constant.
        self.timed: tuple[object, Terms] = object(), Terms(_NO_LIMITS)

    def set_limits(self, limits: Limits | Callable[[K], Limits]) -> None:
        """Say what the limits of every key are, or how to work out a key's."""
        if isinstance(limits, Limits):
            self.plain_terms = Terms(limits, on_lost=self.on_lost)
        else:
            self._limits_of = partial(self.answers.ask, limits)

    def limits(self, key: K) -> Limits:
        return self._limits_of(key) if self.plain_terms is None else self.plain_terms.limits

    def terms(self, key: K, options: Options) -> Terms:
        """Check a request, and return its terms. This calls the user's functions of the key."""
        if type(key) not in self.key_forms.unchecked or not key:
            check_key(self.subject.label, key)
            self.key_forms.note(key)
        plain = self.plain_terms
        if plain is None:
            return self._read(key, options, self._limits_of(key))
        if "timeout" not in options or len(options) > 1:
            return self._read(key, options, plain.limits) if options else plain
        timed = self.timed
        if timed[0] is not options["timeout"]:
            timed = self.timed = options["timeout"], self._read(key, options, plain.limits)
        return timed[1]

    def check_options(self, options: Options) -> Terms | None:
        """Refuse a guard's bad options before its first call. Return its terms if no key changes them."""
        if self.plain_terms is not None:
            return self._read(NO_KEY, options, self.plain_terms.limits) if options else self.plain_terms
        self._read(NO_KEY, options, _NO_LIMITS)
        return None

    async def acquire(self, key: K, terms: Terms) -> Hold[K]:
        request = self.request(key, terms)
        await request.__aenter__()
        request.detach()
        return DroppableHold(request)

    async def try_acquire(self, key: K, terms: Terms) -> Hold[K] | None:
        try:
            return await self.acquire(key, dataclasses.replace(terms, wait=False, priority=_LAST_PRIORITY))
        except TimeoutInOutage:
            raise
        except AcquireTimeout:
            return None

    async def add(self, key: K, limits: Limits, n: int, id: Hashable | None) -> None:
        about = self.subject.about(key)
        n = checks.count(f"{about}: n", n, minimum=0)
        if not any(isinstance(rate, Reservoir) for rate in limits.rates.values()):
            raise ValueError(f"{about}: add() refills a Reservoir, and this key has none.")
        here = self.states.get()
        if id is None:
            await here.ask(key, here.keyspace.add(key, limits, n))
            return
        check_key(about, id, what="top-up's id")
        with self.subject.labelling(key, TypeError, ValueError):
            await adding_once(here.keyspace).add_once(key, limits, n, id)

    async def refresh(self, key: K, limits: Limits) -> None:
        if limits.answered_at is not None:
            await self.states.get().refresh(key, limits)

    async def usage(self, key: K, limits: Limits) -> Usage:
        here = self.states.get()
        if not (limits.rates or here.knows_limits):
            return Usage(())
        return await here.ask(key, here.knowing_limits(key, "usage").usage(key, limits))

    async def status(self, key: K) -> Status:
        here = self.states.get()
        return await here.ask(key, here.keyspace.status(key))

    async def pause(self, key: K, seconds: float) -> None:
        here = self.states.get()
        await here.ask(key, here.keyspace.pause(key, seconds))

    async def resume(self, key: K) -> None:
        here = self.states.get()
        await here.ask(key, here.knowing_limits(key, "resume").resume(key))

    async def reset(self, key: K, limits: Limits) -> None:
        here = self.states.get()
        await here.ask(key, here.knowing_limits(key, "reset").reset(key, list(limits.rates)))

    async def flush(self) -> None:
        """Wait, for a bounded time, until the releases so far have taken effect."""
        await self.states.get().keyspace.flush()

    def active_keys(self) -> dict[Any, Any] | ChainMap[Any, Any]:
        """Return a live view of the keys that are held or awaited on any loop. To iterate, `copy` it."""
        tables = [state.queues for state in self.states.all()]
        return tables[0] if len(tables) == 1 else ChainMap(*tables)

    def shares_keys_with(self, other: "RequestFactory[Any]") -> bool:
        is_same_name = self.settings.name_on_backend == other.settings.name_on_backend
        return is_same_name and self.backend is other.backend

    def keys_held_by_caller(self) -> list[Hashable]:
        """Return the keys of the caller's own open blocks, through any primitive of this name and backend."""
        scope = self.states.get().scope
        return [r.key for r in enclosing_requests(own=True) if r.loop_state.scope == scope and not r.lost]

    def _read(self, key: object, options: Options, limits: Limits) -> Terms:
        try:
            return apply_options(Terms(limits, on_lost=self.on_lost), options, self.accepted)
        except (TypeError, ValueError) as error:
            raise self.subject.relabel(error, key) from None

    def _start(self, loop: asyncio.AbstractEventLoop) -> LoopState:
        detector = detector_of(loop)
        backend = overrides.resolve(self.backend, self.states)
        state = LoopState(self.states, self.settings, backend, loop, detector.watch, watch_rates)
        detector.add(state)
        return state

    def _is_shared(self, state: LoopState) -> bool:
        return serves_many_loops(state.keyspace)
