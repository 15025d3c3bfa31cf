"""Jobs that are killed or revoked on a real prefork worker."""

import os
import signal

import pytest
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError

from tests.celery.application import Order
from tests.celery.helpers import ending_of
from tests.support.waiting import eventually_sync


def test_a_job_with_acks_late_outlives_sigkill(account):
    account.stop(1)
    job = account.delay("late")
    [[pid, _]] = account.runs(1)
    os.kill(int(pid), signal.SIGKILL)
    assert account.delay("late").id == job.id
    assert ending_of(job) == 2
    assert [task_id for _, task_id in account.runs()] == [job.id] * 2
    assert account.is_free("late")


@pytest.mark.parametrize("task", ["late-ordered", "limited-ordered"])
def test_a_killed_job_that_will_not_come_again_frees_its_key(app, account, task):
    account.stop(1)
    job = app.tasks[task].delay(Order(id=account.name))
    [[pid, _]] = account.runs(1)
    if task == "late-ordered":
        os.kill(int(pid), signal.SIGKILL)
    assert isinstance(ending_of(job), WorkerLostError if task == "late-ordered" else TimeLimitExceeded)
    eventually_sync(lambda: account.is_free(task))


@pytest.mark.parametrize("how", ["scheduled", "expired", "running"])
def test_a_revoked_job_frees_its_key(app, account, how):
    account.stop(1)
    options = {"scheduled": {"countdown": 2}, "expired": {"countdown": 1, "expires": 0.5}, "running": {}}[how]
    job = app.tasks["plain"].apply_async([account.name], **options)
    if how != "expired":
        account.runs(how == "running")
        assert account.delay("plain").id == job.id
        job.revoke(terminate=how == "running")
    assert isinstance(ending_of(job), TaskRevokedError)
    eventually_sync(lambda: account.is_free("plain"))


@pytest.fixture(scope="module")
def noting_queue(app, worker):
    with worker("noting", APP_NOTES_CLAIMS="1"):
        yield "noting"


@pytest.mark.parametrize("how", ["killed", "limited", "expired", "refused"])
def test_the_key_is_free_before_the_failure_is_stored(app, account, folder, noting_queue, how):
    """Or a `delay` that follows the failure would return the dead job."""
    if how != "refused":
        account.stop(1)
    task = app.tasks["plain" if how in ("killed", "expired") else how]
    options = {"expired": {"countdown": 0.2, "expires": 0.1}, "refused": {"kwargs": {"detail": "fail"}}}
    job = task.apply_async([account.name], queue=noting_queue, **options.get(how, {}))
    if how == "killed":
        os.kill(int(account.runs(1)[0][0]), signal.SIGKILL)
    assert isinstance(ending_of(job), Exception)
    assert (folder / f"{job.id}.claims").read_text().split()[0] == "free"


def test_a_job_whose_key_cannot_be_made_is_revoked_all_the_same(app):
    job = app.send_task("ordered", ["not an order"], expires=-1)
    assert isinstance(ending_of(job), TaskRevokedError)
