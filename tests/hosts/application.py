"""The application that each host runs. It is set up on import, as a real one is, and answers in files."""

import json
import os
import time
import traceback
from pathlib import Path

from keyedlock import Deadlock, Retry
from keyedlock.blocking import KeyedLock, Limiter, UniqueJobs
from tests.support.programs import backend_at

LEASE = 1.5

backend = backend_at(os.environ["APP_URL"], os.environ["APP_PREFIX"], lease=LEASE)
lock = KeyedLock(name="users", backend=backend)
api = Limiter(concurrency=1, name="api", backend=backend)
unique = UniqueJobs(name="reports", backend=backend)
in_memory = KeyedLock()


def use_everything():
    with lock(os.getpid()), in_memory("k"), unique.running(os.getpid(), "job"):
        return api.run("k", os.getpid, job_id=os.getpid(), retry=Retry(2))


def take_a_turn():
    with lock("k") as hold:
        return hold.fencing_token


def hold_for_good():
    with lock("k"):
        time.sleep(600)


def ask_twice():
    try:
        with lock("twice"), lock("twice"):
            return "admitted"
    except Deadlock:
        return "deadlock"


def hog_the_cpu():
    with lock("hog") as hold:
        until = time.monotonic() + 1.3 * LEASE
        while time.monotonic() < until:
            pass
        return {"lost": hold.lost, "holders": len(lock.status("hog").holders)}


def perform(action, number):
    try:
        answer = {"result": globals()[action]()}
    except Exception:
        answer = {"error": traceback.format_exc()}
    draft = Path(os.environ["APP_ANSWERS"], f"{number}.draft")
    draft.write_text(json.dumps(answer))
    draft.rename(draft.with_suffix(".json"))


def wsgi(environ, start_response):
    perform(*environ["PATH_INFO"].split("/")[1:])
    start_response("204 No Content", [])
    return []


use_everything()
