import pytest


@pytest.fixture
def store_kind():
    return "redis"
