import subprocess
import sys

from tests.support.public_api import SNAPSHOT, describe


def test_the_public_api_matches_its_snapshot():
    """Whatever is in the snapshot is released. Lines may be added to it, and no program may be broken."""
    assert describe() == SNAPSHOT.read_text().splitlines(), "To add to it: python -m tests.support.public_api"


def test_importing_keyedlock_loads_no_extra():
    code = "import sys; before = set(sys.modules); import keyedlock; print(*set(sys.modules) - before)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert {name for name in packages if name[0] != "_"} == {"keyedlock"}


REQUESTS = """
import asyncio, sys
from keyedlock import Bucket, Limiter, Retry

async def fail():
    raise KeyError

async def main():
    before = set(sys.modules)
    limiter = Limiter(Bucket(1000, per=1), concurrency=1, max_hold=60)
    jobs = [limiter.submit("k", fail, priority=-number, retry=Retry(2)) for number in range(3)]
    print(*map(repr, await asyncio.gather(*jobs, return_exceptions=True)), *set(sys.modules) - before)

asyncio.run(main())
"""


def test_a_request_imports_nothing():
    """It would fail in a process that is out of file descriptors."""
    done = subprocess.run([sys.executable, "-c", REQUESTS], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["KeyError()"] * 3


def test_importing_keyedlock_leaves_out_what_only_servers_need():
    """`uuid`, which keys on a server need, would add a tenth to the time of the import."""
    code = "import sys, keyedlock; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"keyedlock._api.portable", "uuid"} & set(done.stdout.split())
