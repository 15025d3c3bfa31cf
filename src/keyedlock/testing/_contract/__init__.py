"""The tests that every backend must pass.

They run on the real clock, on a machine that may stall at any moment. So a state is awaited and never
assumed, a refusal is shown with a period that outlasts the test, and time is only ever bounded from below.
"""

from collections.abc import AsyncIterator

import pytest

from keyedlock._api.protocols import Backend
from keyedlock.testing._contract.holds import HoldTests
from keyedlock.testing._contract.keys import JobTests, KeyTests
from keyedlock.testing._contract.queues import QueueTests
from keyedlock.testing._contract.rates import RateTests
from keyedlock.testing._contract.rig import Rig


@pytest.mark.anyio
class BackendContract(QueueTests, HoldTests, RateTests, JobTests, KeyTests):
    """The pytest suite for a backend: subclass it as `TestSomething`, and supply a fixture named `backend`.

    The fixture may be sync or async. Each test uses names of its own, so the store need not be empty.

    Attributes:
        patience: The seconds after which a test that still waits for the backend fails.
    """

    # As wide as can be, so that the author's async fixtures may have any scope.
    @pytest.fixture(scope="session")
    @classmethod
    def anyio_backend(cls) -> object:
        return "asyncio"

    @pytest.fixture
    async def rig(self, backend: Backend) -> AsyncIterator[Rig]:
        rig = Rig(backend)
        yield rig
        await rig.clean_up(self.patience)
