"""The tasks that the tests send and a real worker runs. Each run is noted in a file."""

import os
import time
from pathlib import Path

import flask
import pydantic
from celery import Celery, Task, chain, signals, states
from celery.exceptions import Ignore, Reject

import keyedlock
from keyedlock.blocking import UniqueJobs
from keyedlock.celery import UniqueTask
from keyedlock.redis import RedisBackend
from tests.celery.helpers import is_free


class Order(pydantic.BaseModel):
    id: str


def build(url, proxy_url, folder):
    """The claims of the tasks named "distant…" are behind `proxy_url`. The broker never is."""
    app = Celery(broker=url, backend=url, set_as_current=False)
    app.conf.worker_lost_wait = 0.5
    app.jobs = UniqueJobs(name="jobs", backend=RedisBackend(url, lease=8))
    unique = {"base": UniqueTask, "unique": app.jobs, "unique_on": "account", "bind": True, "shared": False}

    # The same claims, for the tests that wait for a lease or an outage to be noticed.
    brief = UniqueJobs(name="jobs", backend=RedisBackend(url, lease=3))
    distant = UniqueJobs(name="jobs", backend=RedisBackend(proxy_url, unavailable_after=0.2))

    patient = UniqueJobs(name="jobs", backend=RedisBackend(proxy_url))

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
    late = unique | {"unique": brief, "acks_late": True, "reject_on_worker_lost": True}
    app.task(name="late", **late)(plain)
    app.task(name="brief", **unique | {"unique": brief})(plain)
    app.task(name="distant-patient", **unique | {"unique": patient})(plain)
    app.task(name="distant", **unique | {"unique": distant})(plain)
    app.task(name="revived", retry_on_worker_lost=True, default_retry_delay=0, **unique | {"unique": brief})(
        plain
    )

    def ordered(self, order: Order, retry_with=None):
        number = note(self, order.id)
        if retry_with is not None and not self.request.retries:
            self.retry(countdown=0, **retry_with)
        return number

    by_order = unique | {"unique_on": lambda order, **rest: order.id, "pydantic": True}
    app.task(name="ordered", **by_order)(ordered)
    # With `acks_late`, only the worker's main process frees a killed job's key.
    app.task(name="late-ordered", acks_late=True, **by_order)(ordered)
    app.task(name="limited-ordered", acks_late=True, time_limit=1, **by_order)(ordered)

    app.task(name="limited", time_limit=0.3, **unique)(plain)

    @app.task(name="bulk", **unique | {"unique_on": None})
    def bulk(self, account, ids):
        return note(self, account)

    @app.task(name="rejecting", **unique)
    def rejecting(self, account):
        note(self, account)
        raise Reject("no", requeue=True)

    def refuse(self, task_id, args, kwargs):
        note(self, args[0])
        raise {"fail": OSError, "ignore": Ignore}[kwargs["detail"]]

    app.task(name="refused", before_start=refuse, **unique)(plain)

    site = flask.Flask("site")

    class FlaskTask(Task):
        def __call__(self, *args, **kwargs):
            with site.app_context():
                return self.run(*args, **kwargs)

    def in_flask(self, account):
        note(self, account)
        if not self.request.retries:
            self.retry(countdown=0)
        return flask.current_app.name

    for name, bases in ("flask-first", (FlaskTask, UniqueTask)), ("flask-last", (UniqueTask, FlaskTask)):
        app.task(name=name, **unique | {"base": type("Base", bases, {})})(in_flask)

    def retrying(self, account, countdown=0, throw=True, then=None):
        number = note(self, account)
        if not self.request.retries:
            self.retry(args=[then or account], kwargs={}, countdown=countdown, throw=throw)
        return number

    app.task(name="retrying", **unique)(retrying)
    app.task(name="distant-retrying", **unique | {"unique": distant})(retrying)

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

    @app.task(name="send", shared=False)
    def send(job):
        """Enqueue from the worker, which may be of another release."""
        return app.signature(job).delay().id

    @app.task(name="source", shared=False)
    def source():
        return keyedlock.__file__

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

    def held_series(self, account):
        """The first run can be held up before it enqueues the next."""
        return self.delay(account).id if note(self, account) == 1 else "done"

    app.task(name="series", **unique)(series)
    app.task(name="distant-series", **unique | {"unique": distant})(held_series)
    app.task(name="late-series", **late)(series)

    return app


if "APP_URL" in os.environ:
    app = build(os.environ["APP_URL"], os.environ["APP_PROXY_URL"], os.environ["APP_FOLDER"])

    def note_claim(backend, task_id, result, state, *args, request=None, **options):
        """Note whether a job still had its claim as its failure was stored."""
        if state in states.PROPAGATE_STATES and (
            key := (getattr(request, "headers", None) or {}).get("keyedlock_key")
        ):
            with open(f"{os.environ['APP_FOLDER']}/{task_id}.claims", "a") as claims:
                claims.write("free\n" if is_free(app.jobs, decode_key(key)) else "taken\n")
        return store_result(backend, task_id, result, state, *args, request=request, **options)

    if "APP_NOTES_CLAIMS" in os.environ:
        from keyedlock._api.portable import decode_key  # The release's worker has no such module.

        store_result, type(app.backend).store_result = type(app.backend).store_result, note_claim

    @signals.task_postrun.connect
    def note_ending(task_id, task, state, **rest):
        if label := (task.request.headers or {}).get("label"):
            Path(os.environ["APP_FOLDER"], f"{label}.label").write_text(task_id)
        with open(f"{os.environ['APP_FOLDER']}/{task_id}.endings", "a") as endings:
            endings.write(f"{state}\n")
