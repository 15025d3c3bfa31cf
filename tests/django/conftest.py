import django
import pytest
from django.conf import settings
from django.db import connections

from keyedlock import blocking
from keyedlock.django import database_backend
from tests.django.support import ENGINES, new_database


@pytest.fixture(scope="module", params=ENGINES)
def server(request):
    """PostgreSQL, or `None` for SQLite."""
    return request.getfixturevalue("postgres") if request.param == "postgresql" else None


@pytest.fixture(scope="module")
def database(server, tmp_path_factory):
    return new_database(tmp_path_factory.mktemp("django"), server)


@pytest.fixture(scope="session")
def configured():
    settings.configure(ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None)
    django.setup()


@pytest.fixture
def configure(configured):
    """`configure(alias=entry)` sets this process's `DATABASES` for one test."""
    aliases = set()

    def configure(**databases):
        aliases.update(databases)
        connections.settings.update(connections.configure_settings({"default": {}, **databases}))

    yield configure
    for connection in connections.all(initialized_only=True):
        connection.close()
        del connections[connection.alias]
    for alias in aliases:
        blocking.close(database_backend(alias))


@pytest.fixture
def db(configure, database):
    """The default connection, with an empty table `notes`."""
    configure(default=dict(database))
    with connections["default"].cursor() as cursor:
        cursor.execute("DROP TABLE IF EXISTS notes")
        cursor.execute("CREATE TABLE notes (n integer UNIQUE)")
    return connections["default"]
