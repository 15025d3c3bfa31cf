"""Reading a key or a cost out of the arguments of a decorated function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from keyedlock._core import checks

Getter: TypeAlias = Callable[[Mapping[str, Any]], Any]


def signature_of(label: str, fn: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of a function that `guard` can hold a key for."""
    is_async = inspect.iscoroutinefunction(fn) or (
        callable(fn) and inspect.iscoroutinefunction(type(fn).__call__)
    )
    if not is_async:
        raise TypeError(
            f"{label}: guard needs an async function, and {fn!r} is not one. "
            "In a generator, use `async with` around the part that needs the key."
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
    getters = {option: _getter(f"{label}: {option}", source, signature) for option, source in sources.items()}

    def read(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return {**fixed, **{option: get(call.arguments) for option, get in getters.items()}}

    return read


def _getter(what: str, source: str | Callable[..., Any], signature: inspect.Signature) -> Getter:
    """Return a function from a call's arguments, by name, to the value that `source` stands for."""
    if isinstance(source, str):
        _check_known(what, source, signature)
        return lambda arguments: arguments[source]
    if not callable(source):
        raise TypeError(f"{what} must be a parameter's name or a function, not {type(source).__name__}.")
    checks.plain_function(what, source)
    by_position, by_name = [], []
    for name, parameter in inspect.signature(source).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{what} must name each parameter that it needs, and not take {parameter}.")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            _check_known(what, name, signature)
            by_position.append(name)
        elif name in signature.parameters or parameter.default is parameter.empty:
            _check_known(what, name, signature)
            by_name.append(name)
    return lambda arguments: source(
        *[arguments[n] for n in by_position], **{n: arguments[n] for n in by_name}
    )


def _check_known(what: str, name: str, signature: inspect.Signature) -> None:
    if name not in signature.parameters:
        known = ", ".join(signature.parameters) or "none"
        raise ValueError(
            f"{what} needs {name!r}, which is not a parameter of the function (it has: {known})."
        )
