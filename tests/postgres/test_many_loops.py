"""One backend on several event loops at once."""

import pytest

from keyedlock.postgres import PostgresBackend
from tests.redis.test_many_loops import TestOnAnyServer, loops

__all__ = ["TestOnAnyServer", "loops"]


@pytest.fixture
def backend(proxied_url, schema):
    return PostgresBackend(proxied_url, schema=schema)
