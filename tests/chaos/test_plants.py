"""The checker catches bugs that are planted in real workers, and passes the same workers without them."""

import asyncio
import re

import pytest

from tests.chaos.rules import LEASE
from tests.chaos.run import run

SECOND_HOLDER = "exclusion: more holders than slots"
# A second holder shows only if it starts before the first ends, and a starved worker can be too late.
CALM = {"is_calm": True, "operations": 150}


def breaches(folder, plant, *, on="single", operations=600, faults=(), seconds=0, is_calm=False):
    figures = asyncio.run(run(on, 1, operations, faults, folder / "run", plant, seconds, is_calm))
    assert figures["operations"] >= operations
    return [f"{check}: {text}" for check, text in figures["breaches"]]


@pytest.mark.parametrize(
    ("plant", "setting", "expected"),
    [
        ("unowned_release", CALM, SECOND_HOLDER),
        ("missed_renewal", {**CALM, "seconds": 2 * LEASE}, SECOND_HOLDER),
        ("no_pause", {**CALM, "faults": ["restart_empty"]}, SECOND_HOLDER),
        ("double_charge", {"seconds": LEASE}, "charges: a reservoir was charged too much"),
        ("forgotten_reservoir", {"seconds": LEASE}, "charges: a reservoir was charged too little"),
        ("lookup_on_the_executor", {"seconds": 2 * LEASE}, "answers: a request got BackendUnavailable"),
        (
            "sweep_that_fails_half_way",
            {"on": "cluster", "faults": ["sweep_all_in_open_moves"]},
            "answers: a request ended in an error.*access a non local key",
        ),
    ],
)
def test_a_planted_bug_is_caught(tmp_path, plant, setting, expected):
    found = breaches(tmp_path, plant, **setting)
    assert any(re.match(expected, breach) for breach in found), found


def test_nothing_is_found_where_nothing_was_planted(tmp_path):
    assert breaches(tmp_path, "nothing", seconds=1.6 * LEASE) == []
