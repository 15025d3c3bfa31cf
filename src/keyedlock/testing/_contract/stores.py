"""What a `Store` must do that one event loop cannot show."""

import asyncio
import time
from typing import Any

import pytest

from keyedlock._api.rates import Reservoir
from keyedlock._primitives.limiter import Limiter
from keyedlock._remote.server.backend import StoreBackend
from keyedlock._remote.server.store import Changes, ConnectionOptions, Row, Transaction
from keyedlock.testing._contract.rig import KEY, ContractTests, Rig


class _Dawdling:
    """A store, or a connection of one, whose transactions leave time for another to commit."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def connection(self, options: ConnectionOptions) -> Any:
        return _Dawdling(self._inner.connection(options))

    def transact(self, transaction: Transaction) -> None:
        def decide(now: int, rows: list[list[Row]]) -> Changes | None:
            changes = transaction.decide(now, rows)
            time.sleep(0.005)
            return changes

        self._inner.transact(transaction._replace(decide=decide))


class StoreTests(ContractTests):
    async def test_no_transaction_commits_between_anothers_read_and_its_commit(self, rig: Rig) -> None:
        """Two event loops have a connection each, and add to one balance."""
        if not isinstance(rig.backend, StoreBackend):
            pytest.skip("Only a StoreBackend has transactions.")
        backend, turns = StoreBackend(_Dawdling(rig.backend.store)), 15

        async def add() -> None:
            credit: Limiter[str] = Limiter(Reservoir(0), name=rig.name, backend=backend)
            async with asyncio.timeout(self.patience):
                for _ in range(turns):
                    await credit.add(KEY, 1)

        await asyncio.gather(*(asyncio.to_thread(asyncio.run, add()) for _ in range(2)))
        [balance] = (await rig.limiter(Reservoir(0)).usage(KEY)).rates
        assert balance.remaining == 2 * turns, "One transaction overwrote what another had committed."
