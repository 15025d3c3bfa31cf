"""Fork, Ctrl-C and interpreter exit, in real processes."""

import subprocess
import sys

import pytest

from keyedlock import Status
from keyedlock.blocking import KeyedLock, Limiter
from keyedlock.redis import RedisBackend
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


@pytest.mark.parametrize("program", ["ctrl_c_while_waiting", "ctrl_c_at_the_grant_and_the_release"])
def test_an_interruption_leaves_nothing_queued_or_held(program, redis_url, prefix):
    run(program, redis_url, prefix)


def test_a_forked_child_starts_afresh_and_leaves_its_parent_alone(redis_url, prefix):
    run("fork_before_and_after_use", redis_url, prefix, left_held=["left by the child"] * 2)


def test_a_cluster_client_works_before_and_after_a_fork(redis_cluster, prefix):
    run("cluster_client", redis_cluster.url, prefix)


@pytest.mark.parametrize("program", ["fork_as_uwsgi_does", "hold_while_uwsgi_loads_the_application"])
def test_the_background_thread_sleeps_before_uwsgi_forks_unless_it_has_a_hold(program, redis_url, prefix):
    run(program, redis_url, prefix)


def test_exit_frees_what_is_held_and_queued(redis_url, prefix):
    output = run("exit_with_holds_and_waiters", redis_url, prefix, left_held=["k"])
    assert output == "the exit handler ran\n"
    backend = RedisBackend(redis_url, prefix=prefix)
    lock, api = KeyedLock(name="users", backend=backend), Limiter(concurrency=1, name="api", backend=backend)
    assert lock.status("k") == api.status("job") == Status((), 0)


def test_an_unconfirmed_release_is_sent_before_a_worker_or_the_program_ends(redis_url, prefix):
    run("end_straight_after_an_unconfirmed_release", redis_url, prefix)
    assert not KeyedLock(name="users", backend=RedisBackend(redis_url, prefix=prefix)).status("k").holders


def test_a_thread_that_outlives_the_main_one_can_connect(redis_url, prefix):
    by_name = redis_url.replace("127.0.0.1", "localhost")
    assert run("first_use_after_the_main_thread_has_ended", by_name, prefix) == "it ran\n"


def test_exit_does_not_hang_on_a_silent_redis(proxy, prefix):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command("exit_during_an_outage", proxy.url, prefix), cwd=ROOT, **pipes) as child:
        try:
            assert child.stdout.readline() == b"holding\n"
            proxy.swallow()
            child.communicate(b"\n", timeout=30)
            assert child.returncode == 0
        finally:
            child.kill()
