"""Types survive the primitives, and wrong ones are caught."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_mypy_accepts_and_refuses_what_it_should(tmp_path):
    # Errors inside the library are for the lint session to report.
    flags = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    mypy = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "tests/typing"], cwd=ROOT, capture_output=True, text=True
    )
    assert mypy.returncode == 0, mypy.stdout + mypy.stderr
