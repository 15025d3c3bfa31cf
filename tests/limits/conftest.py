import functools

import pytest

from tests.support.remote import NO_RENEWAL


@pytest.fixture
def connect(connect, store):
    """With a lease so long that no renewal can bring what a test waits for."""
    # It names `store`, as pytest 8 does not look for what an overridden fixture needs.
    return functools.partial(connect, lease=NO_RENEWAL)
