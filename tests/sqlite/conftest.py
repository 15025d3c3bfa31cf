import pytest


@pytest.fixture
def store_kind():
    return "sqlite"


@pytest.fixture
def path(store):
    return store.path
