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
