import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.redis_fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    """The default loop, unless a test asks for `on_every_loop` or `on_virtual_clock`."""
    return "asyncio"
