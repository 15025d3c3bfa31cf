"""Replacing a backend for the length of a test."""

from collections.abc import Iterator
from contextlib import contextmanager

from keyedlock._api.construction import check_backend
from keyedlock._api.portable import PortableBackend
from keyedlock._api.protocols import Backend
from keyedlock._loop.overrides import overridden


@contextmanager
def override_backend(backend: Backend, replacement: Backend) -> Iterator[None]:
    """Have everything that was built on `backend` use `replacement` for the length of the block.

    Keys follow Redis's rules, so a test refuses what production would. This needs no event loop, applies to
    the whole process, and can be nested. On entry and on exit, waiters get `Closed` and holds are lost.
    """
    for given in (backend, replacement):
        if given is None:
            raise TypeError("override_backend needs two backends, not None.")
        check_backend("override_backend", given)
    with overridden(backend, PortableBackend(replacement)):
        yield
