"""What became of each item of a batch or a stream."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from keyedlock._api.errors import KeyedLockError, Subject, picklable

Item_co = TypeVar("Item_co", covariant=True)
Value_co = TypeVar("Value_co", covariant=True)


@dataclass(frozen=True)
class Done(Generic[Item_co, Value_co]):
    """The handler returned `value` for `item`."""

    item: Item_co
    value: Value_co
    ok: Literal[True] = field(default=True, init=False, repr=False)


@dataclass(frozen=True)
class Failed(Generic[Item_co]):
    """The handler raised `error` for `item`, or was not run, in which case `error` is a `Skipped`."""

    item: Item_co
    error: Exception
    ok: Literal[False] = field(default=False, init=False, repr=False)


class Skipped(KeyedLockError):
    """The item was not run, because an earlier one with its key failed. That failure is the `__cause__`."""


async def raise_skipped(subject: Subject, key: Hashable, failure: Exception) -> None:
    """Raise `Skipped`. This runs in place of the item's handler."""
    raise subject.error(Skipped, key, "not run, as an earlier item with this key failed") from failure


class BatchFailed(KeyedLockError):
    """Some items of a batch failed. The first failure is the `__cause__`.

    Attributes:
        outcomes: A `Done` or a `Failed` for every item, in input order. An item, value or error that cannot
            be pickled travels as its `repr`.
    """

    def __init__(
        self,
        message: str = "",
        *,
        name: str | None = None,
        key: Any = None,
        outcomes: Sequence[Done[Any, Any] | Failed[Any]] = (),
    ) -> None:
        super().__init__(message, name=name, key=key)
        self.outcomes = list(outcomes)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: picklable(value) for name, value in vars(self).items() if name != "outcomes"}
        return (
            type(self),
            self.args,
            {**state, "outcomes": [_picklable_outcome(each) for each in self.outcomes]},
        )


def _picklable_outcome(outcome: Done[Any, Any] | Failed[Any]) -> Done[Any, Any] | Failed[Any]:
    if outcome.ok:
        return Done(picklable(outcome.item), picklable(outcome.value))
    error = picklable(outcome.error)
    return Failed(picklable(outcome.item), error if isinstance(error, Exception) else Exception(error))
