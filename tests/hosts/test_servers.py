"""One application under each server and worker. It uses keyedlock on import, before a fork if one follows."""

import os
import signal

import pytest

from keyedlock.blocking import KeyedLock
from tests.hosts.running import CeleryWorker, WebServer
from tests.support.threads import until_waiting
from tests.support.waiting import eventually_sync

GUNICORN = "gunicorn tests.hosts.application:wsgi --bind {address} --no-control-socket"
UWSGI = "uwsgi --module tests.hosts.application:wsgi --http-socket {address} --die-on-term"
CELERY = "celery -A tests.hosts.celery_application worker --without-mingle --without-gossip"

# The command, and how many requests it serves at once.
HOSTS = {
    "gunicorn-sync": (f"{GUNICORN} --workers 2", 2),
    "gunicorn-sync-preload": (f"{GUNICORN} --workers 2 --preload", 2),
    "gunicorn-gthread": (f"{GUNICORN} --threads 5", 5),
    "gunicorn-gthread-preload": (f"{GUNICORN} --threads 5 --workers 2 --preload", 5),
    "gunicorn-gevent": (f"{GUNICORN} --worker-class gevent", 8),
    "gunicorn-gevent-preload": (f"{GUNICORN} --worker-class gevent --workers 2 --preload", 8),
    "uwsgi": (f"{UWSGI} --processes 2", 2),
    "uwsgi-master": (f"{UWSGI} --processes 2 --master", 2),
    "uwsgi-master-threads": (f"{UWSGI} --processes 2 --threads 2 --master", 4),
    "uwsgi-lazy": (f"{UWSGI} --processes 2 --master --lazy-apps", 2),
    "celery-prefork": (f"{CELERY} --concurrency 2", 2),
    "celery-gevent": (f"{CELERY} --pool gevent --concurrency 8", 8),
}
CASES = [(name, "redis") for name in HOSTS]
CASES += [(name, "sqlite") for name in HOSTS if not name.startswith("celery")]  # Its broker is at that URL.


@pytest.mark.parametrize(("name", "store_kind"), CASES)
def test_requests_queue_in_order_and_keep_their_holds(name, store, url, prefix, tmp_path):
    command, at_once = HOSTS[name]
    kind = CeleryWorker if name.startswith("celery") else WebServer
    lock = KeyedLock(name="users", backend=store.backend())
    by_name = url.replace("127.0.0.1", "localhost")  # So that a host has to be looked up.

    with kind(command, by_name, prefix, tmp_path) as host:
        assert host.call("use_everything")
        assert host.call("ask_twice") == "deadlock"

        turns = []
        with lock("k"):
            for _ in range(at_once):
                turns.append(host.begin("take_a_turn"))
                until_waiting(lock, "k", len(turns))
        tokens = [turn() for turn in turns]
        assert tokens == sorted(set(tokens))

        assert host.call("hog_the_cpu") == {"lost": False, "holders": 1}

        host.process.terminate()
        eventually_sync(lambda: not host.process.alive)


@pytest.mark.parametrize("store_kind", ["sqlite"])
@pytest.mark.parametrize("name", ["gunicorn-sync-preload", "uwsgi-master"])
def test_a_killed_worker_frees_its_key_at_once_and_is_replaced(name, store, url, prefix, tmp_path):
    lock = KeyedLock(name="users", backend=store.backend())
    with WebServer(HOSTS[name][0], url, prefix, tmp_path) as host:
        for _ in range(3):  # There are two workers, so the last is one that was forked later.
            host.begin("hold_for_good")
            [holder] = eventually_sync(lambda: lock.status("k").holders)
            os.kill(int(holder.owner.rpartition(":")[2]), signal.SIGKILL)
            with lock("k", timeout=0.9):  # Less than what is left of any lease.
                pass
