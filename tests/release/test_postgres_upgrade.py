"""A database that the release made gets our functions while the release's processes work on it."""

import json

import pytest

from keyedlock import KeyedLock
from keyedlock.postgres import PostgresBackend
from keyedlock.postgres._schema import EDITION, STORED_EDITION, schema_sql
from tests.postgres.helpers import until_kept
from tests.release import programs
from tests.support.calls import echo
from tests.support.children import run_together, start_together
from tests.support.postgres_servers import PostgresServer
from tests.support.waiting import eventually

TURNS = 60


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def url(server):
    return server.url


@pytest.mark.parametrize("is_owner", [True, False], ids=["by the backend", "by the owner's SQL"])
async def test_it_is_upgraded_under_load(versions, server, prefix, tmp_path, caplog, is_owner):
    def edition():
        with server.connect() as connection:
            connection.execute(f"SET search_path = {prefix}")
            return connection.execute(STORED_EDITION).fetchone()[0]

    file, url = tmp_path / "count", server.url
    file.write_text(json.dumps({"count": 0, "token": 0}))
    workers = [versions["release"].start(programs.count_in_a_file, str(file), TURNS) for _ in range(2)]
    await start_together(*workers)
    await eventually(lambda: '"count": 0' not in (file.read_text() or '"count": 0'))
    assert edition() < EDITION
    if not is_owner:
        server.sql(
            f"CREATE ROLE {prefix} LOGIN; GRANT USAGE ON SCHEMA {prefix} TO {prefix}; "
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {prefix} TO {prefix}"
        )
        url = url.replace("//postgres@", f"//{prefix}@")

    async with PostgresBackend(url, schema=prefix) as backend:
        lock = KeyedLock(name="n", backend=backend)
        await lock.status("k")
        assert ("`keyedlock schema`" in caplog.text) == (not is_owner)
        if not is_owner:
            server.sql(schema_sql(prefix))
        assert edition() == EDITION
        async with lock("k"):
            assert json.loads(file.read_text())["count"] < 2 * 3 * TURNS

    for worker in workers:
        await worker.result()
    assert json.loads(file.read_text())["count"] == 2 * 3 * TURNS
    assert await versions["release"].run(programs.try_weights, 1, [1]) == [True]  # It can still start.


async def test_the_release_takes_turns_with_us_on_a_kept_key(versions, server, prefix, tmp_path):
    async with PostgresBackend(server.url, schema=prefix) as backend:
        await until_kept(server, prefix, lambda: KeyedLock(name="n", backend=backend).run("k", echo))
    file = tmp_path / "count"
    file.write_text(json.dumps({"count": 0, "token": 0}))
    workers = [versions[name].start(programs.count_in_a_file, str(file), 10) for name in ("release", "ours")]
    await run_together(*workers)
    assert json.loads(file.read_text())["count"] == 2 * 3 * 10
    assert server.sql(f"SELECT holders, waiters FROM {prefix}.keyedlock_keys") == [(0, 0)]
