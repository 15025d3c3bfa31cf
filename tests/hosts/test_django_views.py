"""The async classes under a threaded WSGI server."""

import subprocess
import sys

from tests.support.docs import ROOT


def test_async_views_on_many_threads_queue_together(redis_url, prefix):
    command = [sys.executable, "-W", "error", "-m", "tests.hosts.django_views", redis_url, prefix]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
