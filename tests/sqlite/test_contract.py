import time

import pytest

from keyedlock.sqlite._connection import SQLiteConnection
from keyedlock.testing import BackendContract
from keyedlock.testing._contract.rig import Rig


class TestSQLite(BackendContract):
    @pytest.fixture
    def backend(self, connect):
        return connect()


async def test_the_contract_fails_a_store_without_isolation(backend, monkeypatch):
    real = SQLiteConnection.transact

    def transact(self, transaction):
        decided = []
        real(self, transaction._replace(decide=lambda *read: decided.append(transaction.decide(*read))))
        if decided[0] is not None:
            time.sleep(0.002)
            real(self, transaction._replace(decide=lambda *read: decided[0]))

    monkeypatch.setattr(SQLiteConnection, "transact", transact)
    check = BackendContract().test_no_transaction_commits_between_anothers_read_and_its_commit
    with pytest.raises(AssertionError, match="overwrote"):
        await check(rig=Rig(backend))
