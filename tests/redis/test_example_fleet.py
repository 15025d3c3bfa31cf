"""The fleet example shows what it says that it shows."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "fleet.py"


def run_example(*arguments):
    return subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE, *arguments], capture_output=True, text=True
    )


def test_the_survivors_share_the_lock_and_the_rate(redis_url):
    run = run_example(redis_url)
    assert run.returncode == 0, run.stderr
    (warning,) = run.stderr.splitlines()
    assert f"freed a hold of {run.stdout.split()[0]}, which has died" in warning

    assert "holds the lock, and 3 processes wait" in run.stdout
    assert "30 holds, of which 0 overlapped" in run.stdout
    assert "the fencing token rose at 30 of 30 handovers" in run.stdout
    assert "left on the lock: 0 holders, 0 waiters" in run.stdout
    turns = re.search(r"first turns: (.+)", run.stdout)[1].split(", ")
    assert sorted(turns[:3]) == ["ash", "birch", "cedar"]

    # A busy machine can only make a call later.
    times = [float(time) for time in re.findall(r"went out at ([\d.]+) s", run.stdout)]
    assert len(times) == 3
    assert all(time >= 0.5 * window for window, time in enumerate(times))


def test_it_asks_for_a_url():
    run = run_example()
    assert run.returncode == 1
    assert "usage: python fleet.py REDIS_URL" in run.stderr
