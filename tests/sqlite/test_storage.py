"""What is in the file. `format_v1.sql` is a dump of a real one, and must never be edited.

The process that made it died holding one key and waiting for it, with its wall clock set to the year 2100.
"""

import asyncio
import contextlib
import re
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import pytest

from keyedlock import (
    BackendError,
    Bucket,
    Duplicate,
    KeyedLock,
    Limiter,
    Quota,
    Reservoir,
    UniqueJobs,
    Window,
)
from keyedlock.sqlite._connection import SQLiteConnection
from tests.support.calls import echo
from tests.support.remote import hand_over, kinds
from tests.support.stored_learning import check_that_it_is_read, check_that_it_is_written

YEARS = 90 * 365 * 86_400
YEAR_2100 = 4_102_444_800 * 10**6


def primitives(backend, on_event=None):
    return SimpleNamespace(
        credit=Limiter(Reservoir(10), name="credit", backend=backend),
        refilled=Limiter(Reservoir(5, refill=9, every=YEARS), name="refilled", backend=backend),
        window=Limiter(Window(100, per=YEARS), name="window", backend=backend),
        bucket=Limiter(Bucket(1, per=YEARS, burst=6), name="bucket", backend=backend),
        quota=Limiter(Quota(7, "month", "Europe/Paris"), name="quota", backend=backend),
        lock=KeyedLock(name="lock", backend=backend, on_event=on_event),
        unique=UniqueJobs(name="unique", backend=backend),
    )


def restore_version_1(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(Path(__file__).with_name("format_v1.sql").read_text())


async def test_what_version_1_stored_still_opens(backend, path):
    restore_version_1(path)
    events = []
    stored = primitives(backend, events.append)
    left = {"credit": 7, "refilled": 2, "window": 20, "bucket": 3, "quota": 4}
    assert {name: (await getattr(stored, name).usage("k")).rates[0].remaining for name in left} == left
    with pytest.raises(TimeoutError):
        await stored.window.acquire("k", cost=70, timeout=0)
    with pytest.raises(Duplicate):
        await stored.unique.claim(("k", 1), "another")
    assert (await stored.lock.acquire("k", timeout=20)).fencing_token > YEAR_2100
    assert "reaped" in kinds(events)


@pytest.mark.parametrize("check", [check_that_it_is_read, check_that_it_is_written])
async def test_what_a_key_has_learnt_keeps_its_format(backend, store, check):
    await check(backend, store.sql, "")


async def test_a_new_file_has_the_tables_of_version_1(new_lock, store, path):
    restore_version_1(stored := path.with_name("stored.db"))
    await new_lock().status("k")
    described = "SELECT sql, a.*, v.* FROM sqlite_master, pragma_application_id a, pragma_user_version v"
    assert sorted(store.sql(described)) == sorted(type(store)(stored).sql(described))


async def test_a_later_version_is_refused(new_lock, store, path):
    restore_version_1(path)
    store.sql("PRAGMA user_version = 2")
    with pytest.raises(BackendError, match=r"has version 2.* Upgrade keyedlock"):
        await new_lock().acquire("k")


@pytest.mark.parametrize("is_analysed", [False, True])
async def test_no_statement_reads_through_a_table(connect, store, monkeypatch, is_analysed):
    """Even with statistics that were taken while the tables had one row."""
    statements, real = set(), SQLiteConnection._open
    await KeyedLock(name="n", backend=connect()).acquire("other")
    if is_analysed:
        store.sql("ANALYZE")

    def traced(self):
        real(self)
        self._database.connection.set_trace_callback(lambda text: statements.add(text.replace("-Inf", "-1")))

    monkeypatch.setattr(SQLiteConnection, "_open", traced)
    ours, theirs = primitives(connect()), primitives(connect())
    await hand_over(ours.lock, theirs.lock)
    await asyncio.gather(*(ours.lock.run(key, echo) for key in range(200)))
    await asyncio.gather(*(ours.unique.claim(key, "job") for key in range(20)))
    for _ in range(90):
        await ours.window.run("k", echo)
    plans = {(row[3], each[:60]) for each in statements for row in store.sql(f"EXPLAIN QUERY PLAN {each}")}
    assert any(step.startswith("SEARCH tickets") for step, _ in plans)
    assert not [each for each in plans if re.match("SCAN (?!clock|.*CONSTANT|.*VALUES)", each[0])]
