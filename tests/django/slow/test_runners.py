"""The project's own tests leave its real database alone, and leave nothing behind."""

import pytest

from tests.django.support import new_database, python

PYTEST = "-m pytest -c /dev/null --rootdir=. --confcutdir=. -p no:cacheprovider shop/tests.py"
RUNS = {
    "manage.py": ("manage.py test --noinput", "fork"),
    "parallel": ("manage.py test --noinput --parallel=2", "fork"),
    "parallel, spawned": ("manage.py test --noinput --parallel=2", "spawn"),
    "no test database": ("manage.py test --noinput shop.tests.WithNoDatabase", "fork"),
    "pytest": (PYTEST, "fork"),
    "xdist": (f"{PYTEST} -n2", "fork"),
    "pytest, no test database": (f"{PYTEST} -k WithNoDatabase", "fork"),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_run_passes_and_leaves_no_trace(server, tmp_path, run):
    database, (command, start_method) = new_database(tmp_path, server), RUNS[run]
    output = python(database, *command.split(), START_METHOD=start_method, TMPDIR=str(tmp_path))
    assert not any(word in output for word in ("Traceback", "Error", "Warning")), output
    assert [path.name for path in tmp_path.iterdir() if "keyedlock" in path.name] == []
    if server:
        name = database["NAME"]
        assert server.sql("SELECT datname FROM pg_database WHERE datname LIKE %s", f"%{name}%") == [(name,)]
        assert server.value("SELECT sessions FROM pg_stat_database WHERE datname = %s", name) == 0
