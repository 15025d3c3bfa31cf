"""A real project under gunicorn with 4 workers, and under uvicorn."""

import contextlib
from collections import Counter
from http.client import HTTPConnection

import pytest

from tests.django.support import HOST, UVICORN, new_database, serving
from tests.support.waiting import eventually_sync


@pytest.fixture(scope="module")
def site(database, tmp_path_factory):
    with serving(database, tmp_path_factory.mktemp("home")) as site:
        yield site


@pytest.mark.parametrize(("pk", "view"), list(enumerate(["inside", "guarded", "around", "queued"], 1)))
def test_100_increments_give_100(site, pk, view):
    assert site.get(f"/value/{pk}") == (200, "0")
    statuses, workers = zip(*site.get_many(f"/{view}/{pk}", 100), strict=True)
    assert set(statuses) == {200}
    assert len(set(workers)) > 1
    assert site.get(f"/value/{pk}") == (200, "100")


def test_the_blocking_class_loses_some(site):
    """So the test above can tell the difference."""
    site.get("/value/9")
    site.get_many("/plain/9", 100)
    assert int(site.get("/value/9")[1]) < 100


@pytest.mark.parametrize("path", ["/login/1", "/login_async/2"])
def test_a_limit_of_5_admits_5(site, path):
    assert Counter(status for status, _ in site.get_many(path, 40)) == {200: 5, 429: 35}


def test_under_asgi(server, tmp_path):
    with serving(new_database(tmp_path, server), tmp_path, UVICORN) as site:
        site.get("/value/1")
        assert {status for status, _ in site.get_many("/guarded/1", 30)} == {200}
        assert site.get("/value/1") == (200, "30")
        assert Counter(status for status, _ in site.get_many("/login_async/1", 20)) == {200: 5, 429: 15}

        @contextlib.contextmanager
        def stream():
            with contextlib.closing(HTTPConnection(HOST, site.port)) as connection:
                connection.request("GET", "/endless/1")
                with connection.getresponse() as response:
                    yield response.status

        def is_admitted():
            with stream() as status:
                return status == 200

        with stream() as status:
            assert (status, is_admitted()) == (200, False)
        eventually_sync(is_admitted)
