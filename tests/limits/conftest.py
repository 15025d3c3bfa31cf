import functools

import pytest

from tests.support.remote import NO_RENEWAL


@pytest.fixture
def connect(connect):
    """With a lease so long that no renewal can bring what a test waits for."""
    return functools.partial(connect, lease=NO_RENEWAL)
