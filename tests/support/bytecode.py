"""A pytest plugin that lets the processes of a run share their bytecode.

Where PYTHONDONTWRITEBYTECODE is set, each of them would otherwise compile keyedlock and a server's client
anew, which takes longer than most tests.
"""

import sys
import tempfile

import pytest


def pytest_configure(config):
    if not sys.dont_write_bytecode:  # xdist's workers return here too, and use the folder of their run.
        return
    folder = tempfile.TemporaryDirectory(prefix="keyedlock-bytecode-", ignore_cleanup_errors=True)
    patch = pytest.MonkeyPatch()
    patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    patch.setenv("PYTHONPYCACHEPREFIX", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
