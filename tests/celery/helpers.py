import uuid

from keyedlock import Duplicate
from tests.support.waiting import eventually_sync


def ending_of(job):
    eventually_sync(job.ready)
    return job.result


def is_free(jobs, key):
    try:
        jobs.claim(key, "probe")
    except Duplicate:
        return False
    jobs.release(key, "probe")
    return True


class Account:
    """A key of one test's own, whose runs can be held up."""

    def __init__(self, app, folder):
        self.name = uuid.uuid4().hex
        self._app = app
        self._folder = folder

    def stop(self, run):
        (file := self._folder / f"{self.name}.stop-{run}").touch()
        return file.unlink

    def runs(self, at_least=0):
        file = self._folder / f"{self.name}.runs"
        file.touch()
        eventually_sync(lambda: len(file.read_text().splitlines()) >= at_least)
        return [line.split() for line in file.read_text().splitlines()]

    def next_run(self):
        """Return the job that the first run of a series enqueued."""
        self.runs(1)
        first, second = (self._folder / f"{self.name}.next").read_text().split()
        assert first == second
        return self._app.AsyncResult(first)

    def labelled(self, task):
        """Return a signature whose job `found` can find, as Celery makes up the id of a link."""
        return self._app.tasks[task].si(self.name).set(headers={"label": self.name})

    def found(self):
        label = self._folder / f"{self.name}.label"
        return self._app.AsyncResult(eventually_sync(lambda: label.exists() and label.read_text()))

    def endings(self, job):
        """Wait until a worker has been through with the job, and return how each time ended."""
        file = self._folder / f"{job.id}.endings"
        return eventually_sync(lambda: file.exists() and file.read_text().split())

    def wait_until_put_off(self, job):
        """Wait until a worker next takes up the job, and check that it was put off."""
        (endings := self._folder / f"{job.id}.endings").touch()
        before = endings.read_text()
        eventually_sync(lambda: endings.read_text() != before)
        assert set(endings.read_text().split()) == {"IGNORED"}

    def delay(self, task, **kwargs):
        return self._app.tasks[task].delay(self.name, **kwargs)

    def is_free(self, task):
        return is_free(self._app.jobs, (task, self.name))
