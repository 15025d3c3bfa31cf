"""Prints what the benchmarks measured as one table."""

import pytest

from benchmarks.harness import Comparison, render

pytest_plugins = ["tests.support.backends", "tests.support.redis_fixtures"]

_ROWS = pytest.StashKey[list]()


@pytest.fixture
def compare(request, benchmark):
    return Comparison(benchmark, request.config.stash.setdefault(_ROWS, []))


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(_ROWS, None):
        terminalreporter.write_line("\n" + render(rows))
