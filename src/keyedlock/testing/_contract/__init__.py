"""The tests that every backend must pass.

They run on the real clock, on a machine that may stall at any moment. So a test waits for a state instead
of assuming it. It shows a refusal with a rate whose period is longer than the test. And it asserts that
something took at least so long, but never at most.
"""

from collections.abc import AsyncIterator

import pytest

from keyedlock._api.protocols import Backend
from keyedlock.testing._contract.holds import HoldTests
from keyedlock.testing._contract.keys import JobTests, KeyTests
from keyedlock.testing._contract.optional import ClaimTests, DetailTests, LimitTests
from keyedlock.testing._contract.queues import QueueTests
from keyedlock.testing._contract.rates import RateTests
from keyedlock.testing._contract.rig import Rig
from keyedlock.testing._contract.stores import StoreTests


@pytest.mark.anyio
class BackendContract(
    QueueTests, HoldTests, RateTests, JobTests, KeyTests, DetailTests, LimitTests, ClaimTests, StoreTests
):
    """The pytest suite for a backend: subclass it as `TestSomething`, and supply a fixture named `backend`.

    The fixture may be sync or async. Each test uses names of its own, so the store need not be empty.

    Attributes:
        patience: The seconds after which a test that still waits for the backend fails.
    """

    # Session scope, so that the backend author's async fixtures may have any scope.
    @pytest.fixture(scope="session")
    @classmethod
    def anyio_backend(cls) -> object:
        return "asyncio"

    @pytest.fixture
    async def rig(self, backend: Backend) -> AsyncIterator[Rig]:
        rig = Rig(backend)
        yield rig
        await rig.clean_up(self.patience)
