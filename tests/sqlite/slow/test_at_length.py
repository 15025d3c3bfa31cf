"""What takes minutes, or needs the right to make namespaces."""

import asyncio
import os
import subprocess
import sys

import pytest

from tests.sqlite.helpers import until_listening
from tests.support.calls import echo
from tests.support.children import Process
from tests.support.remote import NO_RENEWAL, soon
from tests.support.waiting import eventually

CONTAINER = "unshare --user --map-root-user --mount --pid --net --ipc --uts --fork --kill-child --mount-proc"
CONTAINER += " --time --monotonic 100000"
HOLD = """
import sys, time
from keyedlock import backend_from_url, blocking

with blocking.KeyedLock(name="n", backend=backend_from_url(sys.argv[1], lease=30))("k"):
    time.sleep(600)
"""


@pytest.mark.timeout(900)
async def test_a_million_holds_leave_the_file_and_its_log_no_larger(new_lock, store, path):
    locks, files, logs = [new_lock() for _ in range(2)], [], []

    async def hold_keys(lock, task, part):
        for number in range(200):
            async with lock((part, task, number)):
                pass
            if not task:
                logs.append(os.stat(f"{path}-wal").st_size)

    for part in range(10):
        await asyncio.gather(*(hold_keys(locks[task % 2], task, part) for task in range(500)))
        files.append(path.stat().st_size)
    assert files[-1] <= 1.5 * files[0] < 2 << 20
    assert max(logs) < 8 << 20
    assert store.sql("SELECT 1 FROM keys UNION ALL SELECT 1 FROM tickets") == []


async def test_a_holder_in_a_container_is_neither_taken_for_dead_nor_waited_for(new_lock, path, tmp_path):
    """It has its own process ids, network and monotonic clock, and has the folder under another path."""
    if subprocess.run([*CONTAINER.split(), "true"], capture_output=True).returncode:
        pytest.skip("This system lets us make no namespaces.")
    lock = new_lock(lease=NO_RENEWAL)
    script = 'mount --bind "$1" "$2" && exec "$3" -c "$4" "sqlite:///$2/locks.db"'
    child = Process(
        [*CONTAINER.split(), "sh", "-c", script, "-", path.parent, tmp_path, sys.executable, HOLD]
    )
    try:

        async def is_held():
            return (await lock.status("k")).holders

        await eventually(is_held)
        job = lock.submit("k", echo)
        await until_listening(lock)
        await asyncio.sleep(1)
        assert (await lock.status("k")).waiting == 1
    finally:
        child.kill()
    await soon(job, 1)
