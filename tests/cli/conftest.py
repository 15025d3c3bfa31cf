import asyncio
import contextlib
import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest
from redis.asyncio import RedisCluster

from keyedlock.cli import main
from keyedlock.redis import RedisBackend
from tests.support.children import Process


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert (self.status, self.err) == (0, "")
        return json.loads(self.out)

    def complaint(self, status):
        assert (self.status, self.out) == (status, "")
        [line] = self.err.splitlines()
        assert line.startswith("keyedlock: ")
        return line


@pytest.fixture
def server(request):
    """The test's Redis: the shared one, or the fixture that the parameter names."""
    return request.getfixturevalue(getattr(request, "param", "redis_server"))


@pytest.fixture
async def connect(server, prefix):
    async with contextlib.AsyncExitStack() as stack:

        def connect(**options):
            target = server.url
            if hasattr(server, "nodes"):
                target = RedisCluster.from_url(server.url)
                stack.push_async_callback(target.aclose)
            backend = RedisBackend(target, prefix=prefix, **options)
            stack.push_async_callback(backend.aclose)
            return backend

        yield connect


@pytest.fixture
def backend(connect):
    """With a lease so long that nothing is renewed during a test."""
    return connect(lease=600)


@pytest.fixture
def start(connect, start):
    """`start(coroutine)` gives a task that ends before the backends do."""
    return start


@pytest.fixture
def environment(server, prefix, monkeypatch):
    monkeypatch.setenv("KEYEDLOCK_URL", server.url)
    monkeypatch.setenv("KEYEDLOCK_PREFIX", prefix)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "LINES", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def cli(environment, monkeypatch, capsys):
    """`await cli(*arguments)` runs the command on a thread, which spares a start of Python."""

    def run():
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code

    async def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["keyedlock", *map(str, arguments)])
        return Outcome(await asyncio.to_thread(run), *capsys.readouterr())

    return cli


@pytest.fixture
def launch(environment):
    """`launch(*arguments, **options)` gives the `Popen` of the command in a process of its own."""
    with contextlib.ExitStack() as stack:

        def launch(*arguments, program=("-m", "keyedlock.cli"), **options):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
            env = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
            process = Process([sys.executable, *program, *arguments], env=env, **options)
            stack.enter_context(process.popen)
            stack.callback(process.kill)
            return process.popen

        yield launch
