"""Naming the extra that an import needs."""

from collections.abc import Iterator
from contextlib import contextmanager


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
