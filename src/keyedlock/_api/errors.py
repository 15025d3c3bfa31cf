"""The errors that keyedlock raises for anything but a bad argument."""

import contextlib
import dataclasses
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final, TypeVar

from keyedlock._api.rates import Rate


class MaxHoldPassed(str):
    """The reason that a backend gives `Ticket.lose` for a hold that outlasted its `max_hold`."""


# What every backend says in the same case.
LOOP_ENDED = "its process or event loop has ended, or its backend was closed or replaced"
MAX_HOLD_PASSED = MaxHoldPassed("it was held for longer than max_hold")
NEVER_FITS = (
    "its weight or cost can never fit, as the limits have fallen or a reservoir will not be refilled "
    "that far. Lower the weight or the cost"
)

_LONGEST_SHOWN = 24
_LITERAL = r"""(['"])((?:\\.|(?!\1).)*)\1"""  # A quote, the text, and the same quote.


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:8]}...{text[-4:]}"


class _KeyRepr(reprlib.Repr):
    def repr_str(self, text: str, level: int) -> str:
        return repr(_cut(text))

    def repr_int(self, number: int, level: int) -> str:
        try:
            return _cut(repr(number))
        except ValueError:  # Python refuses to write out a huge int.
            return "an int too long to show"

    def repr_instance(self, value: object, level: int) -> str:
        try:
            text = repr(value)
        except Exception:
            return f"<{type(value).__name__}>"
        text = re.sub(_LITERAL, lambda found: f"{found[1]}{_cut(found[2])}{found[1]}", text)
        return text if len(text) <= 120 else f"{text[:117]}..."


show_key = _KeyRepr().repr
"""Returns a key's `repr` with each long text in it cut, as a key may be a secret such as an API token."""


def describe(label: str, key: object) -> str:
    """Return the opening of a message about `key`."""
    return f"{label}, key {show_key(key)}"


def repr_with_key(record: Any) -> str:
    """Be the `__repr__` of a dataclass that has a `key`."""
    shown = (field.name for field in dataclasses.fields(record) if field.repr)
    parts = (f"{name}={(show_key if name == 'key' else repr)(getattr(record, name))}" for name in shown)
    return f"{type(record).__name__}({', '.join(parts)})"


def label_of(owner: object, name: str | None) -> str:
    """Return how messages refer to `owner`, such as `KeyedLock 'users'`."""
    kind = type(owner).__name__
    return kind if name is None else f"{kind} {name!r}"


class KeyedLockError(Exception):
    """The base of every keyedlock error. All of them can be pickled.

    Attributes:
        name: The name of the primitive, if it has one.
        key: The key concerned, if there is one. A key that cannot be pickled travels as its `repr`.
    """

    # The message without its opening, if a `Subject` wrote one.
    _unlabelled: str | None = None

    def __init__(self, message: str = "", *, name: str | None = None, key: Any = None) -> None:
        super().__init__(message)
        self.name = name
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {field: picklable(value) for field, value in vars(self).items()}


def picklable(value: object) -> object:
    """Return `value`, or its `repr` if it would not survive pickling."""
    import pickle  # Slow to import, and already loaded by whoever is pickling.

    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return repr(value)
    return value


class _HasRetryAfter(KeyedLockError):
    def __init__(
        self, message: str = "", *, name: str | None = None, key: Any = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message, name=name, key=key)
        self.retry_after = retry_after


class AcquireTimeout(_HasRetryAfter, TimeoutError):
    """The key was not granted within `timeout`.

    Attributes:
        retry_after: Seconds until a rate or a pause lets the next request in, or `None` if neither is why.
        rate: The rate that stood in the way, or `None` if it was not a rate. Of several, it is the slowest.
    """

    def __init__(
        self,
        message: str = "",
        *,
        name: str | None = None,
        key: Any = None,
        retry_after: float | None = None,
        rate: Rate | None = None,
    ) -> None:
        super().__init__(message, name=name, key=key, retry_after=retry_after)
        self.rate = rate


class QueueFull(_HasRetryAfter):
    """There is no room for one more waiter.

    Attributes:
        retry_after: Seconds until a rate or a pause lets the next request in, or `None` if neither is why.
    """


class NeverFits(KeyedLockError, ValueError):
    """The key's limits can never admit that weight or cost."""


class HoldLost(KeyedLockError):
    """The hold ended before the work did, so someone else may have the key.

    Attributes:
        max_hold: The `max_hold` that the hold outlasted, or `None` if that is not known to be the cause.
    """

    max_hold: float | None = None


class Deadlock(KeyedLockError):
    """A task would wait for ever: for what only it could free, or in a circle with others."""


class Closed(KeyedLockError):
    """The object was closed, or the event loop that the request belonged to has ended."""


class Duplicate(KeyedLockError):
    """That id or key is taken.

    Attributes:
        job_id: The id of the job that has it.
    """

    def __init__(
        self, message: str = "", *, name: str | None = None, key: Any = None, job_id: Any = None
    ) -> None:
        super().__init__(message, name=name, key=key)
        self.job_id = job_id


class ExecutionCancelled(KeyedLockError):
    """The work that the caller was waiting for was cancelled. The caller itself was not."""


class BackendUnavailable(KeyedLockError):
    """The backend could not be reached in time."""

    _is_unsent = False


class TimeoutInOutage(BackendUnavailable, AcquireTimeout):
    """The timeout ended while the backend could not be reached.

    `BackendUnavailable` comes first, because web frameworks choose a handler by the order of the bases.
    """


class BackendError(KeyedLockError):
    """The backend was reached and refused."""


E = TypeVar("E", bound=KeyedLockError)

NO_KEY: Final = object()


def copy_of(error: Exception) -> Exception:
    """Return a copy for one of several callers, as raising an error adds to its traceback."""
    # Not through the constructor, as a backend's own subclass may take other arguments.
    copy = type(error).__new__(type(error), *error.args)
    copy.args, copy.__cause__ = error.args, error.__cause__
    vars(copy).update(vars(error))
    return copy


def unsent(outage: KeyedLockError) -> Exception:
    """Return a copy of an outage's error, for a request that was refused without being sent."""
    error = copy_of(outage)
    vars(error).update(_is_unsent=True)
    return error


def may_have_arrived(error: BackendUnavailable) -> bool:
    """Say whether the request that failed may have taken effect all the same."""
    return not error._is_unsent


class Subject:
    """The object that errors are about. It labels those of backends and stores, which name nothing.

    Attributes:
        label: How messages refer to the object, such as `KeyedLock 'users'`.
        name: The name that it was given, if any.
    """

    __slots__ = ("label", "name")

    def __init__(self, label: str, name: str | None) -> None:
        self.label = label
        self.name = name

    def about(self, key: object) -> str:
        """Return the opening of a message about `key`, which may be `NO_KEY`."""
        return self.label if key is NO_KEY else describe(self.label, key)

    def error(self, kind: type[E], key: object, text: str, **details: Any) -> E:
        error = kind(self._message(key, text), name=self.name, key=None if key is NO_KEY else key, **details)
        error._unlabelled = text
        return error

    def relabel(self, error: Exception, key: object) -> Exception:
        """Return a copy of `error` that names this subject and `key`, in place of whatever it named.

        An error of a kind that is not ours comes back as it is.
        """
        if isinstance(error, KeyedLockError):
            labelled: Exception = copy_of(error)
            text = error._unlabelled or str(error)
            labelled.args = (self._message(key, text),)
            vars(labelled).update(name=self.name, key=None if key is NO_KEY else key, _unlabelled=text)
        elif type(error) in (TypeError, ValueError):
            labelled = type(error)(self._message(key, str(error)))
            labelled.__cause__ = error.__cause__
        else:
            return error
        return labelled

    @contextlib.contextmanager
    def labelling(self, key: object, *others: type[Exception]) -> Iterator[None]:
        """Relabel any `KeyedLockError`, or error of the `others` kinds, that the block raises."""
        kinds: tuple[type[Exception], ...] = (KeyedLockError, *others)
        try:
            yield
        except kinds as error:
            raise self.relabel(error, key) from error.__cause__

    def _message(self, key: object, text: str) -> str:
        return f"{self.about(key)}: {text.removesuffix('.')}."


@contextmanager
def needs_extra(extra: str, *packages: str) -> Iterator[None]:
    """Turn a failed import of one of `packages` inside the block into an error that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        raise ModuleNotFoundError(
            f'This part of keyedlock needs the extra "{extra}". '
            f'In a checkout of keyedlock, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
