import pytest

from keyedlock.testing import BackendContract


class TestSQLite(BackendContract):
    @pytest.fixture
    def backend(self, connect):
        return connect()
