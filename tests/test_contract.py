"""The backend contract on the in-process backends, and as an outside author meets it."""

import os
import subprocess
import sys

import pytest

from keyedlock import MemoryBackend
from keyedlock.testing import BackendContract, override_backend
from tests.support.distant import DistantBackend
from tests.support.loops import on_every_loop


@on_every_loop
class TestMemory(BackendContract):
    @pytest.fixture
    def backend(self):
        return MemoryBackend()


class TestOverridden(BackendContract):
    @pytest.fixture
    def backend(self):
        class Unreachable:
            def keyspace(self, name, on_reaped):
                raise AssertionError("The overridden backend was used.")

        with override_backend(backend := Unreachable(), MemoryBackend()):
            yield backend


class TestDistant(BackendContract):
    @pytest.fixture
    async def backend(self):
        return DistantBackend(0.001)


OUTSIDE_SUITE = """
import pytest
from keyedlock import MemoryBackend
from keyedlock.testing import BackendContract

class Forgetful(MemoryBackend):
    def keyspace(self, name, on_reaped):
        return MemoryBackend().keyspace(name, on_reaped)

class TestSound(BackendContract):
    @pytest.fixture(scope="module")
    async def backend(self):
        yield MemoryBackend()

class TestForgetful(BackendContract):
    patience = 0.2

    @pytest.fixture
    def backend(self):
        return Forgetful()
"""


def run_python(*arguments, cwd=None):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_the_contract_needs_no_configuration_and_explains_its_failures(tmp_path):
    (tmp_path / "test_mine.py").write_text(OUTSIDE_SUITE)
    chosen = "(costs_add_up and window) or add_admits_waiters"
    output = run_python(
        "-m", "pytest", "-p", "anyio.pytest_plugin", "-Werror", "--tb=short", "-k", chosen, cwd=tmp_path
    )
    assert "2 failed, 2 passed" in output, output
    assert "assert 5 == 2" in output
    assert "Still waiting after 0.2 s" in output


@pytest.mark.parametrize("package", ["anyio", "pytest"])
def test_only_the_contract_needs_the_extra(package):
    output = run_python(
        "-c",
        f"import sys; sys.modules['{package}'] = None\n"
        "from keyedlock.testing import override_backend; print('imported')\n"
        "from keyedlock.testing import BackendContract",
    )
    assert output.startswith("imported")
    assert 'needs the extra "testing"' in output
