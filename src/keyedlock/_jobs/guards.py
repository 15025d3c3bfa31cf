"""Reading a key or a cost out of the arguments of a decorated function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from keyedlock._api import checks
from keyedlock._api.checks import name_of_function

Getter: TypeAlias = Callable[[tuple[Any, ...], Mapping[str, Any]], Any]

_MOST_SHAPES = 256  # A function that takes `**kwargs` can be called in any number of shapes.


def signature_of(label: str, fn: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of a function that `guard` can hold a key for."""
    is_async = inspect.iscoroutinefunction(fn) or (
        callable(fn) and inspect.iscoroutinefunction(type(fn).__call__)
    )
    if not is_async:
        raise TypeError(
            f"{label}: guard needs an async function, and {name_of_function(fn)} is not one. "
            "For a plain one, use the class from keyedlock.blocking. In a generator, use `async with` "
            "around the part that needs the key."
        )
    return inspect.signature(fn)


def limiter_sources(
    key: str | Callable[..., Any] | None, cost: int | str | Callable[..., int], options: Any
) -> dict[str, Any]:
    """Return those of `key` and `cost` that are read from each call. A fixed cost goes into `options`."""
    sources: dict[str, Any] = {} if key is None else {"key": key}
    if isinstance(cost, str) or callable(cost):
        sources["cost"] = cost
    else:
        options["cost"] = cost
    return sources


def options_reader(
    label: str, signature: inspect.Signature, sources: Mapping[str, Any], fixed: Mapping[str, Any]
) -> Callable[[tuple[Any, ...], Mapping[str, Any]], dict[str, Any]]:
    """Return a function from a call's arguments to `fixed`, with `sources` read from the call over them."""
    getters = {option: getter(f"{label}: {option}", source, signature) for option, source in sources.items()}
    shapes = CallShapes(signature)

    def read(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        shapes.check(args, kwargs)
        return {**fixed, **{option: get(args, kwargs) for option, get in getters.items()}}

    return read


class CallShapes:
    """Refuses a call that does not fit a signature, before the call waits for a key or spends anything.

    Binding costs more than a hold, and depends only on how many arguments there are and on the keywords.

    Attributes:
        valid: The shapes that are known to fit. A call with no keywords has its number of arguments as shape.
    """

    def __init__(self, signature: inspect.Signature) -> None:
        self._signature = signature
        self.valid: set[object] = set()

    def check(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape not in self.valid:
            self._signature.bind(*args, **kwargs)
            if len(self.valid) < _MOST_SHAPES:
                self.valid.add(shape)


def getter(what: str, source: str | Callable[..., Any], signature: inspect.Signature) -> Getter:
    """Return a function from a valid call's arguments to the value that `source` stands for."""
    if isinstance(source, str):
        return _argument(what, source, signature)
    if not callable(source):
        raise TypeError(f"{what} must be a parameter's name or a function, not {type(source).__name__}.")
    checks.plain_function(what, source)
    by_position, by_name = [], {}
    for name, parameter in inspect.signature(source).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{what} must name each parameter that it needs, and not take {parameter}.")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            by_position.append(_argument(what, name, signature))
        elif name in signature.parameters or parameter.default is parameter.empty:
            by_name[name] = _argument(what, name, signature)
    return lambda args, kwargs: source(
        *[get(args, kwargs) for get in by_position],
        **{name: get(args, kwargs) for name, get in by_name.items()},
    )


def _argument(what: str, name: str, signature: inspect.Signature) -> Getter:
    if name not in signature.parameters:
        known = ", ".join(signature.parameters) or "none"
        raise ValueError(
            f"{what} needs {name!r}, which is not a parameter of the function (it has: {known})."
        )
    parameter, index = signature.parameters[name], list(signature.parameters).index(name)
    default = parameter.default
    match parameter.kind:
        case parameter.POSITIONAL_OR_KEYWORD:
            return lambda args, kwargs: args[index] if index < len(args) else kwargs.get(name, default)
        case parameter.POSITIONAL_ONLY:
            return lambda args, kwargs: args[index] if index < len(args) else default
        case parameter.KEYWORD_ONLY:
            return lambda args, kwargs: kwargs.get(name, default)
        case parameter.VAR_POSITIONAL:
            return lambda args, kwargs: args[index:]
        case _:
            return lambda args, kwargs: signature.bind(*args, **kwargs).arguments.get(name, {})
