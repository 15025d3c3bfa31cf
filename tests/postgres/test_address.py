"""The URLs that frameworks keep, and the settings that libpq finds elsewhere."""

import psycopg
import pytest

from keyedlock import BackendError
from keyedlock.postgres import PostgresBackend
from tests.support.calls import echo
from tests.support.remote import all_text_of

SECRET = "hunter2"
OPTIONS = "connect_timeout", "target_session_attrs"


@pytest.mark.parametrize(
    "scheme", ["postgres", "postgresql+psycopg", "postgresql+asyncpg", "postgres+psycopg2_cffi", "postgis"]
)
async def test_a_frameworks_scheme_works(new_lock, postgres, scheme):
    await new_lock(postgres.url.replace("postgresql", scheme, 1)).run("k", echo)


async def test_a_scheme_has_no_case(new_lock, postgres):
    await new_lock(postgres.url.replace("postgresql", "POSTGRESQL", 1)).run("k", echo)


@pytest.mark.parametrize("form", ["{}\n", "  {} \r\n"])
async def test_white_space_around_a_url_is_not_part_of_it(new_lock, postgres, form):
    await new_lock(form.format(postgres.url), unavailable_after=1).run("k", echo)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        (f"postgresql://u:{SECRET}@127.0.0.1/db?sslmode=require&pool_size=5", "option 'pool_size'"),
        (f"postgresql+asyncpg://u:{SECRET}@127.0.0.1/db?ssl=require", "option 'ssl'"),
        (f"host=127.0.0.1 database=db password={SECRET}", "option 'database'"),
        (f"host=127.0.0.1 password=a {SECRET}=b", "option after its password"),
        (f"postgresql://127.0.0.1/db?password=a&{SECRET}=b", "option after its password"),
        (f"mysql://u:{SECRET}@127.0.0.1/db", "scheme 'mysql'"),
        (f"mysql://u:{SECRET}@127.0.0.1/db?a=b", "scheme 'mysql'"),
        (f"postgis://u:a@{SECRET}@127.0.0.1/db", "'@' or '/'"),
        (f"postgresql://u:{SECRET}", "port is not"),
        (f"u:{SECRET}@127.0.0.1/db?a=b", "key=value"),
    ],
)
def test_a_bad_url_is_told_its_own_fault_and_no_password(url, reason):
    with pytest.raises(ValueError, match=reason) as caught:
        PostgresBackend(url)
    assert SECRET not in all_text_of(caught.value)


@pytest.fixture
def services(postgres, tmp_path, monkeypatch):
    where = f"host=127.0.0.1\nport={postgres.port}\nuser=postgres\n"
    file = tmp_path / "services"
    file.write_text(f"[plain]\n{where}[tuned]\n{where}connect_timeout=20\ntarget_session_attrs=primary\n")
    monkeypatch.setenv("PGSERVICEFILE", str(file))


@pytest.mark.usefixtures("services")
@pytest.mark.parametrize(
    ("url", "variables", "expected"),
    [
        ("service=plain", {}, ["3", "read-write"]),
        ("service=plain", {"PGCONNECT_TIMEOUT": "9", "PGTARGETSESSIONATTRS": "any"}, ["9", "any"]),
        ("service=tuned", {"PGCONNECT_TIMEOUT": "9"}, ["20", "primary"]),
        ("dbname=postgres", {"PGSERVICE": "tuned"}, ["20", "primary"]),
        ("service=tuned connect_timeout=7", {}, ["7", "primary"]),
    ],
)
async def test_the_users_settings_stand(new_lock, monkeypatch, url, variables, expected):
    connect, used = psycopg.connect, []

    def note(**parameters):
        used.append([parameters.get(name) for name in OPTIONS])  # psycopg itself reads no service file.
        return connect(**parameters)

    monkeypatch.setattr(psycopg, "connect", note)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    await new_lock(url).run("k", echo)
    assert used == [expected]


@pytest.mark.usefixtures("services")
async def test_a_missing_service_is_named(new_lock):
    with pytest.raises(BackendError, match='service "missing" not found'):
        await new_lock("service=missing").acquire("k")
