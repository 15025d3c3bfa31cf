"""Sending an object that lives on a backend to another process."""

import copy
from typing import Any, Self

_ADVICE = "Give it a name and a backend that every process can reach, such as RedisBackend(url)."


class PickledAsArguments:
    """Is pickled as its constructor's arguments, so the copy shares its keys and none of its requests."""

    def _remember(self, kind: type, label: str, /, *args: Any, **keywords: Any) -> None:
        """Note the arguments, at the end of `kind.__init__`. Attributes set later are pickled as they are."""
        self._construction = kind, label, args, keywords
        self._constructed = frozenset({*vars(self), "_constructed"})

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle  # Slow to import, and already loaded by whoever is pickling.

        _, label, args, keywords = self._construction
        if keywords["backend"] is None:
            raise TypeError(f"{label} cannot be pickled, as its keys exist only in this process. {_ADVICE}")
        for what, value in {"backend": None, "limits": args, **keywords}.items():
            try:
                pickle.dumps(value)
            except Exception as error:
                advice = (
                    _ADVICE if what == "backend" else "Use module-level functions, or make it in the worker."
                )
                raise TypeError(f"{label} cannot be pickled, as its {what} cannot. {advice}") from error
        return _rebuild, self._recipe(), self._added()

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone: Self = _rebuild(*copy.deepcopy(self._recipe(), memo))
        memo[id(self)] = clone
        vars(clone).update(copy.deepcopy(self._added(), memo))
        return clone

    def _recipe(self) -> tuple[Any, ...]:
        kind, _, args, keywords = self._construction
        return type(self), kind, args, keywords

    def _added(self) -> dict[str, Any]:
        return {field: value for field, value in vars(self).items() if field not in self._constructed}


class MadeAnew:
    """Wraps a fallback, whose state is local. It is unpickled as a new one, on no backend."""

    def __init__(self, original: PickledAsArguments) -> None:
        self._original = original

    def __reduce__(self) -> tuple[Any, ...]:
        subclass, kind, args, keywords = self._original._recipe()
        return _rebuild, (subclass, kind, args, {**keywords, "backend": None})


def _rebuild(subclass: type, kind: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    rebuilt: Any = object.__new__(subclass)
    kind.__init__(rebuilt, *args, **keywords)
    return rebuilt
