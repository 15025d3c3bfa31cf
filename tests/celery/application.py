"""The tasks that the tests send and a real worker runs. Each run is noted in a file."""

import os
import time
from pathlib import Path

from celery import Celery, chain, signals

from keyedlock.blocking import UniqueJobs
from keyedlock.celery import UniqueTask
from keyedlock.redis import RedisBackend


def build(url, folder):
    app = Celery(broker=url, backend=url, set_as_current=False)
    app.conf.worker_lost_wait = 0.5
    app.jobs = UniqueJobs(name="jobs", backend=RedisBackend(url, lease=8))
    unique = {"base": UniqueTask, "unique": app.jobs, "unique_on": "account", "bind": True, "shared": False}

    def note(task, account):
        """Return the number of this run, once the test lets it go on."""
        with open(f"{folder}/{account}.runs", "a") as runs:
            runs.write(f"{os.getpid()} {task.request.id}\n")
        number = len(Path(folder, f"{account}.runs").read_text().splitlines())
        while Path(folder, f"{account}.stop-{number}").exists():
            time.sleep(0.01)
        return number

    def plain(self, account, detail=None):
        return note(self, account)

    app.task(name="plain", **unique)(plain)
    app.task(name="late", acks_late=True, reject_on_worker_lost=True, **unique)(plain)
    app.task(name="limited", time_limit=1, **unique)(plain)

    @app.task(name="retrying", **unique)
    def retrying(self, account, countdown=0, throw=True, then=None):
        number = note(self, account)
        if not self.request.retries:
            self.retry(args=[then or account], kwargs={}, countdown=countdown, throw=throw)
        return number

    @app.task(name="automatic", autoretry_for=(OSError,), max_retries=2, default_retry_delay=0.01, **unique)
    def automatic(self, account):
        note(self, account)
        raise OSError

    @app.task(name="slow-to-leave", **unique)
    def slow_to_leave(self, account):
        try:
            if not self.request.retries:
                self.retry(countdown=0)
            return self.request.retries
        finally:
            note(self, account)

    @app.task(name="step", shared=False)
    def step(fails=False):
        if fails:
            raise OSError

    @app.task(name="replaced", bind=True, shared=False)
    def replaced(self, by):
        return self.replace(app.signature(by))

    @app.task(name="self-replacing", **unique)
    def self_replacing(self, account, times):
        if note(self, account) == 1:
            return self.replace(chain([self.si(account, 0) for _ in range(times)]))
        return "done"

    def series(self, account, then="return", **options):
        """The first run enqueues the next, twice, before it can be held up."""
        if not Path(folder, f"{account}.next").exists():
            ids = [self.apply_async([account], **options).id for _ in range(2)]
            Path(folder, f"{account}.next").write_text(" ".join(ids))
        number = note(self, account)
        if number == 1 and then == "retry":
            self.retry(countdown=0)
        if number == 1 and then == "fail":
            raise OSError
        return number

    app.task(name="series", **unique)(series)
    app.task(name="late-series", acks_late=True, reject_on_worker_lost=True, **unique)(series)

    return app


if "APP_URL" in os.environ:
    app = build(os.environ["APP_URL"], os.environ["APP_FOLDER"])

    @signals.task_postrun.connect
    def note_ending(task_id, task, state, **rest):
        if label := (task.request.headers or {}).get("label"):
            Path(os.environ["APP_FOLDER"], f"{label}.label").write_text(task_id)
        with open(f"{os.environ['APP_FOLDER']}/{task_id}.endings", "a") as endings:
            endings.write(f"{state}\n")
