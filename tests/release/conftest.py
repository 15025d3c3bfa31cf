import contextlib
import subprocess
import sys

import pytest

from tests.release import programs
from tests.support.children import Child
from tests.support.docs import ROOT
from tests.support.release import RELEASE


@pytest.fixture(scope="session")
def release_folder(tmp_path_factory):
    """A folder in which the release is installed. It borrows this environment's dependencies."""
    folder = tmp_path_factory.mktemp("release")
    archive = ["--prefix", "keyedlock/", "--output", folder / "release.tar.gz"]
    subprocess.run(["git", "archive", *archive, RELEASE], cwd=ROOT, check=True)
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, "release.tar.gz"], cwd=folder, check=True)
    return folder / "site"


@pytest.fixture(params=["release-then-ours", "ours-then-release"])
def sides(request, release_folder, redis_url, prefix):
    """Two `Side`s on one Redis. Each test runs twice, with the roles swapped."""
    with contextlib.ExitStack() as children:
        both = [Side(folder, redis_url, prefix, children) for folder in (release_folder, ROOT / "src")]
        yield both if request.param == "release-then-ours" else both[::-1]


class Side:
    """Starts processes of one version of keyedlock."""

    def __init__(self, folder, url, prefix, children):
        self._folder = str(folder)
        self._url = url
        self._prefix = prefix
        self._children = children

    def start(self, program, *args, lease=15):
        """Run one of `programs` in a child, with a backend as its first argument."""
        where = {"url": self._url, "prefix": self._prefix, "lease": lease}
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(self._folder)  # A child is given our path.
            child = Child(programs.main, self._folder, where, program.__name__, args)
        return self._children.enter_context(child)

    async def run(self, program, *args):
        return await self.start(program, *args).result()

    async def inspect(self, *arguments):
        """Return what the `keyedlock` command prints as JSON."""
        return await self.run(programs.inspect, *arguments, "--url", self._url, "--prefix", self._prefix)
