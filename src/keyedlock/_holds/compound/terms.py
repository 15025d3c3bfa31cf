"""What a request asks of other primitives."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from keyedlock._api.terms import Terms
from keyedlock._holds.loop_state import LoopState
from keyedlock._loop.per_loop import PerLoop


class Step(NamedTuple):
    """A key of another primitive, and the terms on which to ask for it."""

    states: PerLoop[LoopState]
    key: Hashable
    terms: Terms


@dataclass(slots=True, eq=False)
class CompoundTerms(Terms):
    """Everything is worked out beforehand, as no user code may run inside a backend's callback.

    Attributes:
        outer: What to take after the request's own key, in order. Only `many` has more than one.
        share: How many of the key's requests may wait at the outer, or 0 if they do not take turns.
        fallback: What to take in place of its own key in an outage, or why that could never be had.
    """

    outer: tuple[Step, ...] = ()
    share: int = 0
    fallback: Step | Exception | None = None


def outer_steps(terms: Terms) -> Iterator[Step]:
    """Yield the steps at every level beyond the request's own."""
    for step in terms.outer if isinstance(terms, CompoundTerms) else ():
        yield step
        yield from outer_steps(step.terms)
