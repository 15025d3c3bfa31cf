"""Databases for Django, and running the project in `project/` on one."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.support.children import Process
from tests.support.redis_servers import HOST, reserved_port
from tests.support.waiting import PATIENCE, eventually_sync

PROJECT = Path(__file__).with_name("project")
ENGINES = ["sqlite3", pytest.param("postgresql", marks=pytest.mark.postgres)]


def new_database(folder, postgres=None):
    """Return an entry for `DATABASES`: a new database on `postgres`, or else a file in `folder`."""
    if postgres is None:
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(folder / "shop.sqlite3")}
    postgres.sql(f"CREATE DATABASE {(name := 'shop_' + secrets.token_hex(4))}")
    address = {"HOST": HOST, "PORT": postgres.port, "USER": "postgres"}
    return {"ENGINE": "django.db.backends.postgresql", "NAME": name, **address}


def environment(database, **more):
    return {**os.environ, "DJANGO_SETTINGS_MODULE": "shop.settings", "DATABASE": json.dumps(database), **more}


def python(database, *arguments, **variables):
    """Run Python in the project's folder, and return what it printed."""
    env = environment(database, **variables)
    done = subprocess.run([sys.executable, *arguments], cwd=PROJECT, env=env, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    return output


class Site:
    def __init__(self, port):
        self.port = port

    def get(self, path):
        with contextlib.closing(HTTPConnection(HOST, self.port, timeout=PATIENCE)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_many(self, path, count):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self.get, [path] * count))

    def is_up(self):
        with contextlib.suppress(ConnectionRefusedError):
            return self.get("/")


GUNICORN = "gunicorn --workers=4 --preload --bind={host}:{port} django.core.wsgi:get_wsgi_application()"
UVICORN = "uvicorn --factory --host={host} --port={port} django.core.asgi:get_asgi_application"


@contextlib.contextmanager
def serving(database, home, command=GUNICORN):
    python(database, "manage.py", "migrate", "--run-syncdb")
    with reserved_port() as port:
        arguments = command.format(host=HOST, port=port).split()
        env = environment(database, HOME=str(home))
        server = Process([sys.executable, "-m", *arguments], cwd=PROJECT, env=env)
        try:
            eventually_sync((site := Site(port)).is_up)
            yield site
        finally:
            server.kill()
