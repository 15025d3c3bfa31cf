"""A job that enqueues its own next run."""

import os
import signal

import pytest
from celery.exceptions import TaskRevokedError

from keyedlock import Duplicate
from tests.celery.helpers import Account, ending_of
from tests.support.waiting import eventually_sync


@pytest.mark.parametrize("then", ["return", "fail"])
def test_the_claim_passes_to_the_next_run(account, then):
    job = account.delay("series", then=then, countdown=600)
    ending_of(job)
    assert account.delay("series").id == account.next_run().id != job.id


def test_the_next_run_starts_only_when_the_job_has_ended(account):
    go_on = account.stop(1)
    job = account.delay("series")
    account.wait_until_put_off(next_run := account.next_run())
    assert account.delay("series").id == job.id
    assert len(account.runs()) == 1
    go_on()
    assert (ending_of(job), ending_of(next_run)) == (1, 2)
    assert account.is_free("series")


def test_the_next_run_waits_for_a_retry(account):
    go_on = account.stop(2)
    job = account.delay("series", then="retry")
    account.runs(2)
    account.wait_until_put_off(next_run := account.next_run())
    go_on()
    assert (ending_of(job), ending_of(next_run)) == (2, 3)
    assert account.is_free("series")


def test_the_next_run_counts_as_running_until_the_job_has_ended(app, account):
    """That is the only reason for which a worker of the last release puts a job off."""
    go_on = account.stop(1)
    job = account.delay("series", countdown=600)
    next_run = account.next_run()
    with pytest.raises(Duplicate) as refusal, app.jobs.running(("series", account.name), next_run.id):
        pass
    assert refusal.value.job_id == next_run.id != job.id
    go_on()
    ending_of(job)
    with app.jobs.running(("series", account.name), next_run.id):
        pass


def test_a_next_run_that_was_discarded_keeps_no_claim(account):
    go_on = account.stop(1)
    job = account.delay("series", countdown=0.2, expires=0.1)
    next_run = account.next_run()
    assert next_run.id != job.id
    assert isinstance(ending_of(next_run), TaskRevokedError)
    go_on()
    assert ending_of(job) == 1
    assert account.is_free("series")


def test_a_killed_job_runs_again_before_its_next_run(account):
    account.stop(1)
    job = account.delay("late-series")
    [[pid, _]] = account.runs(1)
    os.kill(int(pid), signal.SIGKILL)
    assert (ending_of(job), ending_of(account.next_run())) == (2, 3)
    assert account.is_free("late-series")


def test_a_next_run_and_a_retry_wait_out_an_outage(app, folder, account, outage):
    retried = Account(app, folder)
    go_on = [account.stop(1), retried.stop(1)]
    # With an id, a job is published even if this process still takes the claims to be away.
    job = app.tasks["distant-series"].apply_async([account.name], task_id=account.name)
    retry = app.tasks["distant-retrying"].apply_async([retried.name], task_id=retried.name)
    account.runs(1)
    retried.runs(1)
    with outage():
        for each in go_on:
            each()
        next_run = app.AsyncResult(ending_of(job))
        assert set(account.endings(next_run)) == {"IGNORED"}
        eventually_sync(lambda: "IGNORED" in retried.endings(retry))
    assert (ending_of(next_run), ending_of(retry)) == ("done", 2)
    eventually_sync(lambda: account.is_free("distant-series") and retried.is_free("distant-retrying"))


@pytest.mark.parametrize("task", ["series", "retrying"])
def test_a_next_run_or_a_retry_fails_if_another_job_got_the_key(app, account, task):
    go_on = account.stop(1)
    job = account.delay(task)
    account.runs(1)
    app.jobs.release((task, account.name), job.id)
    app.jobs.claim((task, account.name), "rival")
    go_on()
    # Not by its result. Celery can store an attempt's RETRY over the failure of a quick next attempt.
    again = account.next_run() if task == "series" else job
    eventually_sync(lambda: "FAILURE" in account.endings(again))
    assert len(account.runs()) == 1
    assert account.delay(task).id == "rival"
