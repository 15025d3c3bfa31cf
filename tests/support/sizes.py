"""A quick size of a test for CI, and a slow one beside it."""

import os

import pytest


def quick_and_slow(name, quick, slow, variable):
    """Run the test with each value as `name`. If the environment has `variable`, run it with that alone."""
    if chosen := os.environ.get(variable):
        return pytest.mark.parametrize(name, [int(chosen)])
    return pytest.mark.parametrize(name, [quick, pytest.param(slow, marks=pytest.mark.slow)])
