"""The `keyedlock` command on SQLite."""

import asyncio
import os

import pytest

from keyedlock import KeyedLock, Limiter, UniqueJobs, Window
from tests.cli.conftest import cli  # noqa: F401
from tests.sqlite import programs
from tests.support.calls import echo
from tests.support.remote import soon, until_waiting


@pytest.fixture
def environment(url, monkeypatch):
    monkeypatch.setenv("KEYEDLOCK_URL", url)


@pytest.fixture
def run(request):
    return request.getfixturevalue("cli")


async def test_ls_and_show(run, backend):
    limiter = Limiter(Window(10, per=600), concurrency=1, name="api", backend=backend)
    unique = UniqueJobs(name="reports", backend=backend)
    jobs = [limiter.submit(("a", 1), asyncio.Event().wait, cost=3) for _ in range(3)]
    await asyncio.gather(until_waiting(limiter, 2, ("a", 1)), unique.claim("k", "job"))
    listing = (await run("ls", "--json")).json
    assert listing["names"] == [{"name": "api", "key_count": 1, "holder_count": 1, "waiter_count": 2}]
    assert [each["job_id"] for each in listing["claims"]] == ["'job'"]
    assert (await run("ls", "reports", "--json")).json["keys"] == []
    shown = (await run("show", "api", "('a',1)", "--json")).json
    assert ([each["pid"] for each in shown["holders"]], shown["rates"][0]["remaining"]) == ([os.getpid()], 7)
    for job in jobs:
        job.cancel()


async def test_release_ends_a_hold_and_frees_a_claim(run, connect, backend):
    lock, unique = KeyedLock(name="n", backend=backend), UniqueJobs(name="u", backend=backend)
    hold = await KeyedLock(name="n", backend=connect(lease=3)).acquire("k")
    heir = lock.submit("k", echo)
    await until_waiting(lock, 1)
    assert (await run("release", "n", "k", "--fencing-token", hold.fencing_token)).status == 0
    await soon(heir)
    assert hold.lost
    await unique.claim("k", "job")
    assert (await run("release", "u", "k", "--job-id", "job")).status == 0
    await unique.claim("k", "next")


async def test_a_killed_holder_is_shown_as_lapsed_and_looking_changes_nothing(run, spawn, store, path):
    child = spawn(programs.hold, str(path))
    await child.receive()
    child.kill()
    before = store.sql("SELECT * FROM clock, sessions")
    [holder] = (await run("show", "n", "k", "--json")).json["holders"]
    assert (holder["pid"], holder["lapsed"]) == (child.pid, "lease")
    assert store.sql("SELECT * FROM clock, sessions") == before


async def test_mistakes_get_one_line_and_make_no_file(run, path, new_lock):
    assert "there is no such file" in (await run("ls")).complaint(1)
    assert "there is no such file" in (await run("release", "n", "k", "--job-id", "job")).complaint(1)
    assert not os.listdir(path.parent)
    assert "only on Redis" in (await run("commands", "ls")).complaint(2)
    assert "no host" in (await run("ls", "--url", "sqlite://locks.db")).complaint(2)
    assert "their own process" in (await run("ls", "--url", "memory://")).complaint(2)
    await new_lock().status("k")
    assert (await run("ls")).out == f"Nothing to list in the SQLite file {path}.\n"
