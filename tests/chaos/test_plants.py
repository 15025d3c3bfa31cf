"""The checker catches bugs that are planted in real workers, and passes the same workers without them."""

import asyncio

import pytest

from tests.chaos.rules import LEASE
from tests.chaos.run import run


def breaches(folder, plant, *, operations=600, seconds=0):
    figures = asyncio.run(run("single", 1, operations, 0, folder / "run", plant, seconds))
    assert figures["operations"] >= operations
    return [f"{check}: {text}" for check, text in figures["breaches"]]


@pytest.mark.parametrize(
    ("plant", "size", "expected"),
    [
        ("unowned_release", {"seconds": 1.5}, "exclusion: more holders than slots"),
        ("missed_renewal", {"seconds": 1.6 * LEASE}, "exclusion: more holders than slots"),
        ("double_charge", {"operations": 1_500}, "charges: a reservoir was charged too much"),
    ],
)
def test_a_planted_bug_is_caught(tmp_path, plant, size, expected):
    found = breaches(tmp_path, plant, **size)
    assert any(breach.startswith(expected) for breach in found), found


def test_nothing_is_found_where_nothing_was_planted(tmp_path):
    assert breaches(tmp_path, "nothing", seconds=1.6 * LEASE) == []
