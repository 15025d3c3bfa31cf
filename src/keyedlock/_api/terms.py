"""What a request asks for, from its options to its terms, and the limits that it is judged by."""

import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import NeverFits
from keyedlock._api.rates import Rate, largest_cost

OnLost: TypeAlias = Literal["cancel", "continue"]
T = TypeVar("T", bound="Terms")


OnDeadlock: TypeAlias = Literal["log", "raise"]

_LONGEST_LABEL = 200


@dataclass(frozen=True, slots=True, eq=False)
class Limits:
    """The limits on one key. Each request brings its own, so two requests for a key may disagree.

    Attributes:
        slots: The most weight that may be held at once, or `None` for no limit.
        rates: The rates, by the id of the state that each keeps. Rates with one id share that state.
        max_hold: Seconds after its grant at which the backend takes a hold away, or `None`. It is later than
            the primitive's `max_hold`, which the ticket sees to itself unless its process has stalled.
        answered_at: `time.monotonic()` when a function of the key gave them, which makes them *live*: the
            newest answer for a key judges all its waiters whose limits are live. Fixed limits have `None`.
    """

    slots: int | None
    rates: Mapping[str, Rate]
    max_hold: float | None
    answered_at: float | None = None


# Not frozen, as that would make each request with an option of its own a microsecond slower.
@dataclass(slots=True, eq=False)
class Terms:
    """One request's options. Requests share these objects, so never change one.

    Attributes:
        limits: The limits that the request is judged by.
        weight: How many slots it takes.
        cost: What it draws from each rate that is not `per_call`.
        priority: Lower goes first, and arrival order decides among equals.
        wait: Whether to queue it if it cannot be admitted at once.
        timeout: How long it waits. The ticket sees to this itself.
        on_lost: What a loss does to the work, or `None` to go by the limits. The ticket sees to this itself.
        label: The caller's own short text about the request, for `Holder.label`.
    """

    limits: Limits
    weight: int = 1
    cost: int = 1
    priority: float = 0
    wait: bool = True
    timeout: float | None = None
    on_lost: OnLost | None = "cancel"
    label: str | None = None

    @property
    def only_spends(self) -> bool:
        """Whether its hold has no slot and no `max_hold`, and so nothing to protect or to give back."""
        return self.limits.slots is None and self.limits.max_hold is None

    @property
    def cancels_on_loss(self) -> bool:
        return not self.only_spends if self.on_lost is None else self.on_lost == "cancel"


def untimed(terms: T) -> T:
    """Return `terms` for a key that may be granted long before its work starts."""
    if terms.limits.max_hold is None:
        return terms
    return replace(terms, limits=replace(terms.limits, max_hold=None))


def misfit(terms: Terms) -> str | None:
    """Return why the limits could never admit the request, if that is so."""
    limits = terms.limits
    if limits.slots is not None and terms.weight > limits.slots:
        return f"weight {terms.weight} can never fit in {limits.slots} slots. Lower the weight or add slots"
    for rate in limits.rates.values():
        if (largest := largest_cost(rate)) is not None and terms.cost > largest:
            return f"cost {terms.cost} can never fit in {rate}. Lower the cost or raise the limit"
    return None


def are_alike(one: Limits, other: Limits) -> bool:
    """Say whether two answers for a key admit the same."""
    return one.slots == other.slots and one.rates == other.rates


# A job's id is a slot too. The job does not wait for that answer, so a backend must never put it off.
JOB_ID_TERMS = Terms(Limits(1, {}, None), wait=False)


class Options(TypedDict, total=False):
    """What every method that asks for a key accepts.

    Attributes:
        timeout: How long to wait for the key. `0` means now or never. The default is no limit.
        priority: Lower goes first, and arrival order decides among equals. The default is 0.
        weight: How many slots to take, on a `Semaphore` or `Limiter`. The default is 1.
        cost: What to draw from the rates, on a `Limiter`. The default is 1.
        on_lost: Overrides the primitive's `on_lost`.
        outer_key: Which key to take of the primitive that this one is `within`.
        label: A text such as a request id, for `Holder.label` and the inspector. It is cut to 200 characters.
    """

    timeout: Duration | None
    priority: float
    weight: int
    cost: int
    on_lost: OnLost | None
    outer_key: Hashable | None
    label: str | None


def check_on_lost(what: str, value: Any) -> OnLost:
    return "cancel" if is_first_choice(what, value, "cancel", "continue") else "continue"


def is_first_choice(what: str, value: object, first: str, second: str) -> bool:
    """Refuse a value that is neither of two words, and say whether it is the first."""
    if value not in (first, second):
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{what} must be {first!r} or {second!r}, not {value!r}.")
    return value == first


def _check_label(label: object) -> str | None:
    if label is not None and not isinstance(label, str):
        raise TypeError(f"label must be a str, not {type(label).__name__}.")
    # It often comes from a header, and one that is too long is no reason to refuse the request.
    return label[:_LONGEST_LABEL] if label else None


def check_per_key(what: str, source: object) -> None:
    """Refuse a function from a key to its limits that would have to be awaited."""
    if inspect.iscoroutinefunction(source):
        raise TypeError(f"{what} must come from a plain function, not an async one.")


def apply_options(terms: Terms, options: Options, accepted: frozenset[str]) -> Terms:
    """Fill in new terms from `options`. The caller adds the primitive and the key to any error."""
    if not options.keys() <= accepted:
        unknown = min(options.keys() - accepted)
        hint = (
            "" if unknown in Options.__annotations__ else " Give a function keywords with functools.partial."
        )
        raise TypeError(f"there is no option {unknown!r} here.{hint}")
    if "timeout" in options:
        terms.timeout = checks.timeout_seconds("timeout", options["timeout"])
        terms.wait = terms.timeout != 0
    if "priority" in options:
        terms.priority = checks.priority("priority", options["priority"])
    if "weight" in options:
        terms.weight = checks.count("weight", options["weight"])
    if "cost" in options:
        terms.cost = checks.count("cost", options["cost"], minimum=0)
    if "label" in options:
        terms.label = _check_label(options["label"])
    if options.get("on_lost") is not None:
        terms.on_lost = check_on_lost("on_lost", options["on_lost"])

    if (terms.weight != 1 or terms.cost > 1) and (reason := misfit(terms)):
        raise NeverFits(reason)
    return terms
