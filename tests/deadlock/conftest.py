import pytest


@pytest.fixture(autouse=True)
def _no_errors_are_logged(no_errors_logged):
    pass
