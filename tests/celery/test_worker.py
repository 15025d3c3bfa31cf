"""`UniqueTask` on a real prefork worker, with Redis as the broker."""

from datetime import UTC, datetime

import pytest

from keyedlock import Duplicate
from tests.celery.application import Order
from tests.celery.helpers import Account, ending_of
from tests.support.waiting import PATIENCE, eventually_sync


def test_delay_returns_the_job_that_has_the_key(app, account):
    go_on = account.stop(1)
    job = account.delay("plain")
    account.runs(1)
    twin = app.tasks["plain"].apply_async(kwargs={"account": account.name, "detail": 1})
    assert twin.id == job.id
    go_on()
    assert twin.get(PATIENCE) == 1
    assert ending_of(account.delay("plain")) == 2


@pytest.mark.parametrize("throw", [True, False])
def test_a_retry_keeps_the_key(account, throw):
    go_on = account.stop(2)
    job = account.delay("retrying", countdown=1, throw=throw)
    eventually_sync(lambda: job.state != "PENDING")
    assert account.delay("retrying").id == job.id
    go_on()
    assert [task_id for _, task_id in account.runs(2)] == [job.id] * 2
    eventually_sync(lambda: account.is_free("retrying"))


def test_a_retry_with_other_arguments_keeps_the_key(app, folder, account):
    other = Account(app, folder)
    go_on = other.stop(1)
    job = account.delay("retrying", then=other.name)
    other.runs(1)
    assert account.delay("retrying").id == job.id
    go_on()
    assert ending_of(job) == 1
    assert account.is_free("retrying")
    assert other.is_free("retrying")


@pytest.mark.parametrize("options", [{}, {"headers": {"own": 1}}], ids=["plain", "own headers"])
def test_a_retry_keeps_a_key_that_its_arguments_no_longer_give(app, account, options):
    go_on = account.stop(2)
    ordered, order = app.tasks["ordered"], Order(id=account.name)
    job = ordered.delay(order, retry_with=options)
    eventually_sync(lambda: len(account.runs()) == 2 or job.ready())
    assert ordered.delay(order).id == job.id
    go_on()
    assert ending_of(job) == 2
    assert account.is_free("ordered")


def test_a_discarded_copy_of_a_running_job_leaves_it_its_key(app, account):
    go_on = account.stop(1)
    job = account.delay("plain")
    account.runs(1)
    app.send_task("plain", [account.name], task_id=job.id, expires=datetime.now(UTC))
    eventually_sync(lambda: job.backend.get_task_meta(job.id, cache=False)["status"] == "REVOKED")
    ending_of(app.tasks["step"].delay())  # The worker's main process is through with the copy.
    assert not account.is_free("plain")
    go_on()
    eventually_sync(lambda: account.is_free("plain"))


def test_long_arguments_make_a_key(app, account):
    go_on = account.stop(1)
    ids = list(range(10**6, 10**6 + 600))
    job = account.delay("bulk", ids=ids)
    account.runs(1)
    assert account.delay("bulk", ids=ids).id == job.id
    go_on()
    assert ending_of(job) == 1
    assert ending_of(account.delay("bulk", ids=ids)) == 2


@pytest.mark.parametrize("task", ["flask-first", "flask-last"])
def test_a_job_runs_in_its_flask_context_and_under_its_claim(app, account, task):
    go_on = account.stop(2)
    job = account.delay(task)
    account.runs(2)
    assert isinstance(ending_of(app.send_task(task, [account.name])), Duplicate)
    go_on()
    assert ending_of(job) == "site"
    assert account.is_free(task)


@pytest.mark.parametrize("how", ["fail", "ignore"])
def test_a_job_that_before_start_refuses_frees_its_key(account, how):
    account.endings(account.delay("refused", detail=how))
    assert account.is_free("refused")


def test_a_rejected_job_that_the_broker_has_forgotten_frees_its_key(account):
    assert account.endings(account.delay("rejecting")) == ["REJECTED"]
    assert account.is_free("rejecting")


def test_a_retry_that_arrives_before_its_last_run_has_ended_is_put_off(account, folder):
    go_on = account.stop(1)
    job = account.delay("slow-to-leave")
    account.runs(1)
    eventually_sync((folder / f"{job.id}.endings").exists)
    assert (folder / f"{job.id}.endings").read_text() in ("", "IGNORED\n")
    assert len(account.runs()) == 1
    go_on()
    assert ending_of(job) == 1


def test_a_second_delivery_of_a_running_job_is_dropped_once_that_has_succeeded(app, account, folder):
    go_on = account.stop(1)
    job = account.delay("plain")
    account.runs(1)
    app.send_task("plain", [account.name], task_id=job.id)
    endings = folder / f"{job.id}.endings"
    eventually_sync(endings.exists)
    go_on()
    eventually_sync(lambda: "SUCCESS\nIGNORED" in endings.read_text())
    assert len(account.runs()) == 1
    assert account.is_free("plain")


def test_autoretry_keeps_the_key_until_the_last_attempt_has_failed(account):
    go_on = account.stop(3)
    job = account.delay("automatic")
    while len(account.runs()) < 3:
        assert account.delay("automatic").id == job.id
    go_on()
    assert isinstance(ending_of(job), OSError)
    assert [task_id for _, task_id in account.runs()] == [job.id] * 3
    assert account.is_free("automatic")


def test_a_job_that_was_sent_by_name_or_in_a_chain_fails_if_another_has_the_key(app, account):
    go_on = account.stop(1)
    job = account.delay("plain")
    account.runs(1)
    chained = app.tasks["plain"].si(account.name) | app.tasks["plain"].si("never")
    for rival in (app.send_task("plain", [account.name]), chained.delay()):
        assert isinstance(ending_of(rival), Duplicate)
    go_on()
    assert ending_of(job) == 1


def test_a_claim_ends_with_its_workers_lease_unless_the_job_comes_again(app, folder, account, worker):
    late = Account(app, folder)
    with worker("doomed"):
        for each, task in (late, "late"), (account, "brief"):
            each.stop(1)
            app.tasks[task].apply_async([each.name], queue="doomed")
            each.runs(1)
        assert not account.is_free("brief")
    eventually_sync(lambda: account.is_free("brief"))
    assert not late.is_free("late")
    assert ending_of(account.delay("brief")) == 2
