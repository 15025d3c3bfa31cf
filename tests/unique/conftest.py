import pytest

from keyedlock import UniqueJobs
from tests.support.backends import EVERY_KIND


@pytest.fixture(params=[*EVERY_KIND, "cluster"])
def store_kind(request):
    return request.param


@pytest.fixture
def events():
    return []


@pytest.fixture
def unique(backend, events):
    return UniqueJobs(name="reports", backend=backend, on_event=events.append)
