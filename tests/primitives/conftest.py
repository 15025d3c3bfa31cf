import pytest


@pytest.fixture(autouse=True)
def _no_errors_logged(no_errors_logged):
    pass
