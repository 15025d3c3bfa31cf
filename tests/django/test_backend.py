"""Where the keys are kept when no backend is given."""

import asyncio
import pickle

import pytest
from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

import keyedlock
from keyedlock import MemoryBackend, backend_from_url, blocking
from keyedlock.django import KeyedLock, UniqueJobs, database_backend
from keyedlock.testing import override_backend
from tests.django.helpers import is_held
from tests.django.support import new_database


def test_the_keys_are_in_the_database_or_beside_it(configure, database, server, monkeypatch):
    monkeypatch.setattr(mail, "outbox", [], raising=False)  # The locmem mailer sets this outside tests too.
    configure(other=dict(database))
    name = database["NAME"]
    backend = backend_from_url(
        f"{server.url.rpartition('/')[0]}/{name}" if server else f"sqlite:///{name}.keyedlock"
    )
    try:
        with pickle.loads(pickle.dumps(KeyedLock(name="lock", using="other")))("k"):
            assert is_held(blocking.KeyedLock(name="lock", backend=backend))
    finally:
        blocking.close(backend)


def test_async_code_and_unique_jobs_use_it_too(db):
    async def holders():
        return (await keyedlock.KeyedLock(name="lock", backend=database_backend()).status("k")).holders

    with KeyedLock(name="lock")("k"):
        assert len(asyncio.run(holders())) == 1
    jobs = UniqueJobs(name="jobs")
    jobs.claim("k", "a")
    with pytest.raises(keyedlock.Duplicate):
        jobs.claim("k", "b")


def test_a_test_can_replace_it(db):
    lock = KeyedLock(name="lock")
    with override_backend(database_backend(), MemoryBackend()):
        lock.acquire("k")
        assert is_held(lock)
    assert not is_held(lock)


def test_sqlite_named_by_a_uri_has_the_same_file(configure, tmp_path):
    plain = new_database(tmp_path)
    configure(default=plain, other={**plain, "NAME": f"file:{plain['NAME']}?mode=rwc"})
    with KeyedLock(name="lock")("k"):
        assert is_held(KeyedLock(name="lock", using="other"))


@pytest.mark.postgres
def test_postgres_options_that_are_djangos_own_are_understood(configure, postgres, tmp_path, schema):
    database, role = new_database(tmp_path, postgres), f"{schema} owner"
    postgres.sql(f'CREATE ROLE "{role}"; ALTER DATABASE {database["NAME"]} OWNER TO "{role}"')
    options = {
        "assume_role": role,
        "isolation_level": 2,
        "prepare_threshold": 5,
        "options": "-c lock_timeout=9s",
    }
    configure(default={**database, "PASSWORD": "a b&c=%/@'", "OPTIONS": options})
    with KeyedLock(name="lock")("k"), connections["default"].cursor() as cursor:
        cursor.execute("SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = 'keyedlock'")
        assert cursor.fetchall() == [(role,)]


def test_another_engine_needs_a_backend(configure):
    configure(default={"ENGINE": "django.db.backends.dummy"})
    with pytest.raises(ImproperlyConfigured, match="backend="), KeyedLock(name="lock")("k"):
        pass
    with KeyedLock(name="lock", backend=MemoryBackend())("k") as hold:
        assert hold.key == "k"
