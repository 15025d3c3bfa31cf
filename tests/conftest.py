import asyncio
import signal
import sys
import sysconfig

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.support.backends",
    "tests.support.bytecode",
    "tests.support.primitive_fixtures",
    "tests.support.redis_fixtures",
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the children that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "slow":
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def gil_stays_off():
    """On a free-threaded Python, one import that is not fit for it would turn the GIL on for all tests."""
    yield
    assert not (sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled())


@pytest.fixture
def anyio_backend():
    """The default loop, unless a test asks for `on_every_loop` or `on_virtual_clock`."""
    return "asyncio"


@pytest.fixture
async def start():
    """`start(coroutine)` gives a task that does not outlive the test."""
    tasks = []

    def start(coroutine):
        tasks.append(asyncio.create_task(coroutine))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
