"""`keyedlock.django` beside `select_for_update`: a view that increments one hot row, under gunicorn."""

import functools
import itertools
import time

import pytest

from tests.django.support import new_database, serving
from tests.support.postgres_servers import PostgresServer

REQUESTS = 200


@pytest.mark.parametrize(
    ("connections", "max_age"), [("a connection for each request", 0), ("persistent connections", None)]
)
def test_one_hot_row(compare, tmp_path, connections, max_age):
    rows = itertools.count(1)

    def time_of(view):
        site.get(f"/value/{(row := next(rows))}")
        started = time.perf_counter()
        site.get_many(f"/{view}/{row}", REQUESTS)
        seconds = time.perf_counter() - started
        assert site.get(f"/value/{row}") == (200, str(REQUESTS))
        return seconds / REQUESTS * 1000

    with (
        PostgresServer(fsync="on") as postgres,
        serving({**new_database(tmp_path, postgres), "CONN_MAX_AGE": max_age}, tmp_path) as site,
    ):
        views = {view: functools.partial(time_of, view) for view in ("guarded", "bare", "for_update")}
        for warm_up in views.values():  # Every worker connects.
            warm_up()
        times = compare.run(3, **views)
    work = f"Django, 4 workers on one row, {connections}"
    compare.ratio(work, times["guarded"], times["for_update"], unit="ms a request", at_most=1.5)
    compare.ratio(
        f"{work}, if the lock were a bare queue", times["bare"], times["for_update"], unit="ms a request"
    )
