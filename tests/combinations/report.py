"""Cuts a failing program down, and writes it out so that a person can read it and run it again."""

from dataclasses import MISSING, fields, is_dataclass, replace

from tests.combinations.checker import check
from tests.combinations.runner import run

# Without these, a program could deadlock, or be no program at all.
_ESSENTIAL = {"reentrant", "slots"}


def report(seed, program, breach, *, eager=False, without=()):
    program = shrink(program, breach, eager=eager)
    history = run(program, eager=eager)
    flags = " --eager" * eager + "".join(f" --without {each}" for each in without)
    return "\n".join(
        [
            f"Seed {seed}. To replay it: python -m tests.combinations --seed {seed}{flags}",
            "This is its program, cut down. Save it to a file, and pass that to --file.",
            repr(program),
            *map(str, history.attempts),
            str(next((each for each in check(program, history) if each[:2] == breach[:2]), breach)),
        ]
    )


def shrink(program, breach, *, eager=False):
    """Return a program that breaks the same rule in the same way, from which nothing more can be taken."""

    def fails(candidate):
        try:
            return any(each[:2] == breach[:2] for each in check(candidate, run(candidate, eager=eager)))
        except (KeyError, TypeError, ValueError):  # It names something that was taken out.
            return False

    while True:
        before, position = program, 0
        while position < len(candidates := list(_simpler(program))):
            position = next((n for n in range(position, len(candidates)) if fails(candidates[n])), None)
            if position is None:
                break
            program = candidates[position]
        if program == before:
            return program


def _simpler(value):
    """Yield each copy of `value` that lacks one item, or has one field at its default."""
    if isinstance(value, tuple):
        for index in range(len(value)):
            yield value[:index] + value[index + 1 :]
        for index, item in enumerate(value):
            yield from ((*value[:index], each, *value[index + 1 :]) for each in _simpler(item))
    elif is_dataclass(value):
        for field in reversed(fields(value)):
            current = getattr(value, field.name)
            if field.default not in (MISSING, current) and field.name not in _ESSENTIAL:
                yield replace(value, **{field.name: field.default})
            yield from (replace(value, **{field.name: each}) for each in _simpler(current))
