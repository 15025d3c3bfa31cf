"""The tests of one process share a worker."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.celery.application import build
from tests.celery.helpers import Account, ending_of
from tests.support.children import Process
from tests.support.docs import ROOT
from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisServer

WORKER = "-m celery -A tests.celery.application worker --without-mingle --without-gossip --concurrency 2"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="session")
def broker():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def claims_proxy(broker):
    with Proxy(broker.port) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def worker(broker, claims_proxy, folder):
    """`with worker(queue):` runs a worker, and kills all of its processes at the end."""

    @contextlib.contextmanager
    def run(queue, *arguments, **env):
        env |= {"APP_URL": broker.url, "APP_PROXY_URL": claims_proxy.url, "APP_FOLDER": str(folder)}
        command = [sys.executable, *WORKER.split(), "--queues", queue, "--hostname", queue, *arguments]
        process = Process(command, cwd=ROOT, env=os.environ | env, stdin=subprocess.DEVNULL)
        try:
            yield
        finally:
            process.kill()

    return run


@pytest.fixture(scope="session")
def app(broker, claims_proxy, folder, worker):
    with build(broker.url, claims_proxy.url, folder) as app, worker("celery"):
        ending_of(app.tasks["plain"].delay("first"))
        yield app
        # A result object that is freed later would try to unsubscribe, and the server will be gone.
        app.backend.remove_pending_result = lambda result: result


@pytest.fixture(autouse=True)
def no_run_stays_held_up(folder):
    """Or one failed test would fill the worker for the rest."""
    yield
    for stop in folder.glob("*.stop-*"):
        stop.unlink()


@pytest.fixture
def account(app, folder):
    return Account(app, folder)


@pytest.fixture
def outage(claims_proxy):
    """`with outage():` puts the claims of the "distant" tasks out of reach."""

    @contextlib.contextmanager
    def last():
        claims_proxy.refuse()
        claims_proxy.cut()
        try:
            yield
        finally:
            claims_proxy.heal()

    return last
