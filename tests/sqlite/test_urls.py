"""`backend_from_url`. None of these backends connects."""

import subprocess
import sys

import pytest

from keyedlock import KeyedLock, backend_from_url
from keyedlock.sqlite import SQLiteBackend
from tests.support.calls import echo


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("memory://", "MemoryBackend"),
        ("sqlite:///locks.db", "SQLiteBackend"),
        ("redis://localhost", "RedisBackend"),
        ("rediss://:secret@localhost:6380/1", "RedisBackend"),
        ("unix:///nowhere/redis.sock", "RedisBackend"),
        *(
            (f"{scheme}://app@localhost/shop", "PostgresBackend")
            for scheme in ("postgresql", "postgres", "postgis", "postgresql+psycopg", "postgresql+asyncpg")
        ),
    ],
)
def test_the_scheme_picks_the_backend_and_every_one_takes_the_common_options(url, kind):
    if kind == "PostgresBackend":
        pytest.importorskip("psycopg")
    assert type(backend_from_url(url, lease=5, unavailable_after=1, confirm_release=False)).__name__ == kind
    with pytest.raises(TypeError, match="leese"):
        backend_from_url(url, leese=5)


def test_options_are_passed_on():
    assert repr(backend_from_url("redis://localhost", prefix="shop")) == "<RedisBackend prefix='shop'>"
    with pytest.raises(ValueError, match="SQLiteBackend: lease"):
        backend_from_url("sqlite:///locks.db", lease=0.01)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("sqlite:///locks.db", "{here}/locks.db"),
        ("sqlite:///var/locks.db", "{here}/var/locks.db"),
        ("sqlite:////var/locks.db", "/var/locks.db"),
        ("sqlite+aiosqlite:////my%20app/a b#1.db", "/my app/a b#1.db"),
        ("SQLITE:////locks.db", "/locks.db"),
    ],
)
def test_a_path_is_read_as_sqlalchemy_does(url, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert repr(backend_from_url(url)) == repr(SQLiteBackend(path.format(here=tmp_path)))


@pytest.mark.parametrize(
    "url",
    [
        *("", "locks.db", "memory://hunter2", "mysql://app:hunter2@localhost", "app:hunter2@localhost"),
        *("sqlite://", "sqlite:///", "sqlite:///:memory:", "sqlite://app:hunter2@localhost/locks.db"),
        *("sqlite:///locks.db?password=hunter2", "sqlite:///file:locks.db", "sqlite:///a%00b"),
    ],
)
def test_a_url_that_names_no_shared_place_is_refused_without_its_password(url):
    with pytest.raises(ValueError, match=r"cannot use that URL|needs the path of a file") as refusal:
        backend_from_url(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("make", [backend_from_url, SQLiteBackend])
@pytest.mark.parametrize(
    "url", ["sqlite:///a.db\n", "sqlite:///a.db ", " sqlite:///a.db", "sqlite:/// a.db", "sqlite:///a\tb.db"]
)
def test_a_stray_character_is_named(make, url):
    with pytest.raises(ValueError, match="a control character, or a space at one end: '"):
        make(url)


@pytest.mark.parametrize("make", [backend_from_url, SQLiteBackend])
def test_an_unset_variable_is_refused(make):
    with pytest.raises(TypeError, match="not NoneType"):
        make(None)


async def test_one_program_serves_for_memory_and_for_a_file(url):
    for each in "memory://", url:
        async with backend_from_url(each) as backend:
            assert await KeyedLock(name="n", backend=backend).run("k", echo, 7) == 7


def test_sqlite_loads_no_client_library():
    code = "import sys, keyedlock; keyedlock.backend_from_url('sqlite:///locks.db'); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"redis", "psycopg"} & set(done.stdout.split())
