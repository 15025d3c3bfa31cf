"""The order service shows what it says that it shows."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "orders.py"


def test_each_scene_makes_its_point(tmp_path):
    run = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert not run.stderr

    assert "without a lock: 45 of 50 orders lost" in run.stdout
    assert "with KeyedLock: 0 of 50 orders lost" in run.stdout
    assert "one key for all: 1 at a time" in run.stdout
    assert "a key per user: 5 at a time" in run.stdout
    assert "50 requests shared 1 refresh, and got token-1\n" in run.stdout
    assert "before wait_all(): 0 of 50 saved, 5 keys active" in run.stdout
    assert "after wait_all(): 50 of 50 saved, 0 keys active" in run.stdout

    # A busy machine can only make a call later.
    times = [float(time) for time in re.findall(r"went out at ([\d.]+) s", run.stdout)]
    assert len(times) == 5
    assert all(time >= 0.25 * window for window, time in enumerate(times))
