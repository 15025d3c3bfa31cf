"""A job that something waits for is published, and ends, even if its key is taken or out of reach."""

import functools
import uuid

import pytest
from celery import chord, group

from keyedlock import Duplicate
from tests.celery.helpers import Account, ending_of
from tests.support.waiting import eventually_sync


def frozen(job, step):
    job.freeze()
    return job.delay()


def replacement(job, step):
    return step.app.tasks["replaced"].delay(job)


WORKFLOWS = {
    "first in a chain": lambda job, step: (job | step.si()).delay(),
    "inside a chain": lambda job, step: (step.si() | job | step.si()).delay(),
    "last in a chain": lambda job, step: (step.si() | job).delay(),
    "in a group": lambda job, step: group(job, step.si()).delay(),
    "in a chord's header": lambda job, step: chord([job, step.si()], step.si()).delay(),
    "a chord's body": lambda job, step: chord([step.si(), step.si()], job).delay(),
    "the body of an empty chord": lambda job, step: chord([], job).delay(),
    "a link": lambda job, step: step.apply_async(link=job),
    "one of two links": lambda job, step: step.apply_async(link=[job, step.si()]),
    "an error link": lambda job, step: step.apply_async([True], link_error=job),
    "with a link": lambda job, step: job.apply_async(link=step.si()),
    "with a positional link": lambda job, step: job.type.apply_async(
        job.args, {}, None, None, step.si(), **job.options
    ),
    "a replacement": replacement,
    "last in a replacement": lambda job, step: replacement(step.si() | job, step),
    "frozen": frozen,
    "with an id": lambda job, step: job.apply_async(task_id=str(uuid.uuid4())),
}


@pytest.mark.parametrize("is_taken", [True, False], ids=["taken", "free"])
@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_a_job_in_a_workflow_runs_or_fails_with_duplicate(app, account, workflow, is_taken):
    if is_taken:
        app.jobs.claim(("plain", account.name), "rival")
    result = WORKFLOWS[workflow](account.labelled("plain"), app.tasks["step"])
    ending = ending_of(account.found())
    eventually_sync(result.ready)
    assert isinstance(ending, Duplicate) if is_taken else ending == 1
    assert len(account.runs()) == (not is_taken)
    assert account.is_free("plain") != is_taken


def test_every_workflow_waits_out_an_outage(app, folder, outage):
    accounts = {name: Account(app, folder) for name in WORKFLOWS}
    with outage():
        results = [
            WORKFLOWS[name](accounts[name].labelled("distant"), app.tasks["step"]) for name in accounts
        ]
        for account in accounts.values():
            assert set(account.endings(account.found())) == {"IGNORED"}
            assert not account.runs()
    for (name, account), result in zip(accounts.items(), results, strict=True):
        assert ending_of(account.found()) == 1, name
        eventually_sync(result.ready)
        assert result.successful() != (name == "an error link"), name
        eventually_sync(functools.partial(account.is_free, "distant"))


def test_the_caller_of_a_workflow_gets_the_error(app, account):
    app.jobs.claim(("plain", account.name), "rival")
    job, step = app.tasks["plain"].si(account.name), app.tasks["step"].si()
    for workflow in (step | job, chord([step], job), app.tasks["replaced"].si(job) | step):
        assert isinstance(ending_of(workflow.delay()), Duplicate)


def test_a_chain_can_use_one_key_twice(app, account):
    job = app.tasks["plain"].si(account.name)
    assert ending_of((job | job).delay()) == 2
    assert account.is_free("plain")


@pytest.mark.parametrize("times", [1, 2])
def test_a_job_can_replace_itself_with_jobs_of_its_own_key(account, times):
    assert ending_of(account.delay("self-replacing", times=times)) == "done"
    assert len(account.runs()) == 1 + times
    assert account.is_free("self-replacing")
