import uuid

from keyedlock import Duplicate
from tests.support.waiting import eventually_sync


def ending_of(job):
    eventually_sync(job.ready)
    return job.result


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

    def wait_until_put_off(self, job):
        """Wait until a worker next takes up the job, and check that it was put off."""
        (endings := self._folder / f"{job.id}.endings").touch()
        before = endings.read_text()
        eventually_sync(lambda: endings.read_text() != before)
        assert set(endings.read_text().split()) == {"IGNORED"}

    def delay(self, task, **kwargs):
        return self._app.tasks[task].delay(self.name, **kwargs)

    def is_free(self, task):
        try:
            self._app.jobs.claim((task, self.name), "probe")
        except Duplicate:
            return False
        self._app.jobs.release((task, self.name), "probe")
        return True
