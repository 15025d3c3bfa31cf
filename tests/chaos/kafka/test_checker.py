"""The checker, on made-up histories."""

import subprocess
import sys

import pytest

from tests.chaos.kafka.checker import Record, check

# Key "a" has the offsets 0, 1 and 2, of which 1 is bad. Key "b" has 3 and 4.
RECORDS = [Record(0, offset, key, is_bad=offset == 1) for offset, key in enumerate("aaabb")]
KINDS = {"+": ["assigned"], "s": ["start"], "d": ["done"], "p": ["parked"], "w": ["start", "done"]}


def judge(text):
    """Each word is a member, a letter of `KINDS`, and a digit for each offset."""
    history = []
    for member, letter, *offsets in text.split():
        details = {"partitions": [0], "partition": 0, "offsets": [*map(int, offsets)]}
        history += [[kind, len(history), member, details] for kind in KINDS[letter]]
    return check(RECORDS, history)


@pytest.mark.parametrize(
    "history",
    [
        pytest.param("A+ Aw0 As1 Ap1 Aw2 Aw3 Aw4", id="plain"),
        pytest.param("A+ As0 As3 As0 Ad3 Aw4 Ad0 Ap1 Aw2", id="keys overlap, and one is retried"),
        pytest.param("A+ As012 Aw0 As12 As1 Ap1 Aw2 Aw34", id="a batch is split"),
        pytest.param("A+ Aw0 Ap1 Aw3 B+ Bw0 Bp1 Bw2 Bw4", id="the next owner repeats"),
        pytest.param("A+ As3 B+ Bw3 Bw4 Ad3 Bw0 Bp1 Bw2", id="a running handler ends late"),
        pytest.param("A+ B+ Aw0 Bw0 Bp1 Bw2 Bw34", id="the next owner has not started yet"),
        pytest.param("A+ Aw0 B+ Bp1 A+ Aw0 Ap1 Aw2 Aw34", id="the partition comes back"),
    ],
)
def test_what_is_allowed_passes(history):
    assert judge(history).breaches == []


@pytest.mark.parametrize(
    ("history", "checks"),
    [
        pytest.param("A+ Aw0 Ap1 Aw2 Aw3 As4", ["lost"], id="started but not done"),
        pytest.param("A+ Aw0 Ap1 Aw2", ["lost", "lost"], id="a key is never started"),
        pytest.param("A+ Aw0 Ap1 Aw2 Aw3 As4 Ap4", ["parking"], id="a good record is parked"),
        pytest.param("A+ Aw0 Ap1 Aw2 As3 As4 Ad3 Ad4", ["order"], id="two of a key at once"),
        pytest.param("A+ Aw0 Aw2 Ap1 Aw34", ["order", "order"], id="a bad record is overtaken"),
        pytest.param("A+ Aw0 Ap1 Aw2 Aw3 Aw3 Aw4", ["order"], id="an owner goes back"),
        pytest.param("A+ Aw0 Ap1 Aw2 Aw34 B+ Bw0 Bw2", ["order"], id="a repeat skips"),
        pytest.param("A+ Aw0 Ap1 Aw23 Aw4", ["order", "final"], id="a batch of two keys"),
        pytest.param("A+ Aw0 Ap1 Aw2 As3 B+ Bw4 Ad3", ["order"], id="the next owner skips"),
        pytest.param("A+ Aw0 Ap1 Aw2 Aw34 B+ Bw3", ["final"], id="a repeat stops half way"),
        pytest.param("A+ Aw0 B+ Bp1 Bw2 Aw3 Bw34", ["ownership"], id="a stale start, on another key"),
        pytest.param("A+ As3 B+ Bw0 As3 Bp1 Bw2 Bw34", ["ownership"], id="a stale retry"),
        pytest.param("A+ B+ Bw0 Bp1 Bw2 Bw34 Aw3", ["ownership", "final"], id="a stale first start"),
        pytest.param("A+ Aw0 Ap1 Aw2 Aw34 Bs0", ["ownership"], id="no assignment"),
    ],
)
def test_what_is_not_is_reported(history, checks):
    assert [name for name, _ in judge(history).breaches] == checks


def test_the_evidence_is_counted():
    judged = judge("A+ Aw0 Ap1 B+ Bw0 Bp1 Bw2 Bw34").judged
    expected = {"lost": 5, "parking": 2, "order": 6, "final": 2, "ownership": 4, "handovers": 1, "repeats": 1}
    assert judged == expected


def test_it_loads_none_of_the_library():
    code = "import sys, tests.chaos.kafka.checker; sys.exit('keyedlock' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
