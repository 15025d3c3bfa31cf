"""Fork, Ctrl-C and interpreter exit, in real processes."""

import subprocess
import sys

import pytest

from keyedlock import Status
from keyedlock.blocking import KeyedLock, Limiter
from tests.support.backends import on_servers
from tests.support.docs import ROOT


def command(*arguments):
    return [sys.executable, "-m", "tests.blocking.programs", *arguments]


def run(*arguments, left_held=()):
    """Return the output of a program that ends well, and warns only of the holds that it left."""
    done = subprocess.run(command(*arguments), cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    warnings = [line.partition(", as ")[0] for line in done.stderr.splitlines()]
    assert warnings == [f"KeyedLock 'users', key {key!r}: the hold was lost" for key in left_held]
    return done.stdout


@on_servers
@pytest.mark.parametrize(
    "program",
    [
        "ctrl_c_while_waiting",
        "ctrl_c_that_does_not_wake_the_main_thread",
        "ctrl_c_at_the_grant_and_the_release",
    ],
)
def test_an_interruption_leaves_nothing_queued_or_held(program, url, prefix):
    run(program, url, prefix)


@on_servers
def test_a_forked_child_starts_afresh_and_leaves_its_parent_alone(url, prefix):
    run("fork_before_and_after_use", url, prefix, left_held=["left by the child"] * 2)


def test_a_cluster_client_works_before_and_after_a_fork(redis_cluster, prefix):
    run("cluster_client", redis_cluster.url, prefix)


@on_servers
@pytest.mark.parametrize("program", ["fork_as_uwsgi_does", "hold_while_uwsgi_loads_the_application"])
def test_the_background_thread_sleeps_before_uwsgi_forks_unless_it_has_a_hold(program, url, prefix):
    run(program, url, prefix)


@on_servers
def test_exit_frees_what_is_held_and_queued(store, url, prefix):
    output = run("exit_with_holds_and_waiters", url, prefix, left_held=["k"])
    assert output == "the exit handler ran\n"
    backend = store.backend()
    lock, api = KeyedLock(name="users", backend=backend), Limiter(concurrency=1, name="api", backend=backend)
    assert lock.status("k") == api.status("job") == Status((), 0)


@on_servers
def test_an_unconfirmed_release_is_sent_before_a_worker_or_the_program_ends(store, url, prefix):
    run("end_straight_after_an_unconfirmed_release", url, prefix)
    assert not KeyedLock(name="users", backend=store.backend()).status("k").holders


@on_servers
def test_a_thread_that_outlives_the_main_one_can_connect(url, prefix):
    by_name = url.replace("127.0.0.1", "localhost")
    assert run("first_use_after_the_main_thread_has_ended", by_name, prefix) == "it ran\n"


@on_servers
def test_exit_does_not_hang_on_a_silent_server(store, proxy, prefix):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command("exit_during_an_outage", proxy.url, prefix), cwd=ROOT, **pipes) as child:
        try:
            assert child.stdout.readline() == b"holding\n"
            proxy.swallow()
            child.communicate(b"\n", timeout=30)
            assert child.returncode == 0
        finally:
            child.kill()
