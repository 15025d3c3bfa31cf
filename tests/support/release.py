"""Earlier releases, from git history."""

import subprocess

from tests.support.docs import ROOT

# The last release, whose processes must work beside ours.
RELEASE = "cbfde551b03b"
# Only what it stored must still open.
VERSION_0_1 = "df17cd864941"


def unpack_release(folder, commit=RELEASE):
    """Put a release's source under `folder`, and return the path from which to import it."""
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"
