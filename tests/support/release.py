"""The last release, from git history."""

import subprocess

from tests.support.docs import ROOT

RELEASE = "df17cd864941"


def unpack_release(folder):
    """Put the release's source under `folder`, and return the path from which to import it."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"
