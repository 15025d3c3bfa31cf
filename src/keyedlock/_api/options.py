"""The options of a request, and how they become its terms."""

import inspect
from collections.abc import Hashable
from typing import Any, Literal, TypeAlias, TypedDict

from keyedlock._api import checks
from keyedlock._api.checks import Duration
from keyedlock._api.errors import NeverFits
from keyedlock._api.terms import OnLost, Terms, misfit

OnDeadlock: TypeAlias = Literal["log", "raise"]

_LONGEST_LABEL = 200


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
