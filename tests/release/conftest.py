import contextlib

import pytest

from tests.release import programs
from tests.support.children import Child
from tests.support.docs import ROOT
from tests.support.postgres_servers import PostgresServer
from tests.support.release import RELEASE, VERSION_0_1, unpack_release

only_on_redis = pytest.mark.parametrize("url", ["redis"], indirect=True)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Where to import each version from. All borrow this environment's dependencies."""
    commits = {"release": RELEASE, "0.1": VERSION_0_1}
    earlier = {name: unpack_release(tmp_path_factory.mktemp("source"), commits[name]) for name in commits}
    return earlier | {"ours": ROOT / "src"}


@pytest.fixture(scope="session")
def postgres_url():
    with PostgresServer() as server:
        yield server.url


@pytest.fixture(params=["redis", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def prefix(prefix):
    """One that will also do as a schema's name."""
    return prefix.replace("-", "_")


@pytest.fixture
def versions(folders, url, prefix):
    """A `Side` for each of "ours", "release" and "0.1", on one server."""
    with contextlib.ExitStack() as children:
        yield {name: Side(folder, url, prefix, children) for name, folder in folders.items()}


@pytest.fixture(params=[("release", "ours"), ("ours", "release")], ids="-then-".join)
def sides(request, versions):
    """The release's `Side` and ours. Each test runs twice, with the roles swapped."""
    return [versions[name] for name in request.param]


class Side:
    """Starts processes of one version of keyedlock."""

    def __init__(self, folder, url, prefix, children):
        self._folder = str(folder)
        self._url = url
        self._prefix = prefix
        self._children = children

    def start(self, program, *args, lease=15, url=None):
        """Run one of `programs` in a child, with a backend as its first argument."""
        where = url or self._url, self._prefix, lease
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(self._folder)  # A child is given our path.
            child = Child(programs.main, self._folder, *where, program.__name__, args)
        return self._children.enter_context(child)

    async def run(self, program, *args):
        return await self.start(program, *args).result()

    async def inspect(self, *arguments):
        """Return what the `keyedlock` command prints as JSON."""
        return await self.run(programs.inspect, *arguments, "--url", self._url, "--prefix", self._prefix)

    def puppet(self, kind, *args, **options):
        """Make a `kind` in a child. `await puppet.method(*arguments)` then calls that method there."""
        return Puppet(self.start(programs.obey, kind.__name__, *args, **options))


class Puppet:
    def __init__(self, child):
        self.child = child

    def __getattr__(self, method):
        async def call(*arguments, **options):
            self.child.send([method, arguments, options])
            return await self.child.receive()

        return call
