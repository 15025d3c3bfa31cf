"""What child processes run. This imports no pytest, so that they start quickly."""

import signal
import time

from keyedlock import KeyedLock
from keyedlock._remote.server.operations import KeyOperations
from keyedlock.postgres import PostgresBackend
from tests.support import children


def _lock(url, schema, lease=15):
    return KeyedLock(name="n", backend=PostgresBackend(url, schema=schema, lease=lease))


async def stop_in_a_transaction(url, schema, lease):
    """Stand still between deciding that "k" is free and writing so. Return the token of the hold."""
    next_token = KeyOperations.next_token

    def stop_once(self):
        KeyOperations.next_token = next_token
        children.send("stopping")
        signal.raise_signal(signal.SIGSTOP)
        return next_token(self)

    KeyOperations.next_token = stop_once
    async with _lock(url, schema, lease)("k") as hold:
        return hold.fencing_token


async def contend(url, schema):
    """Take turns at one key, and return how many began between the two times that the parent sends."""
    lock, turns = _lock(url, schema), 0
    await lock.status("k")
    children.send("ready")
    start, end = await children.receive()
    while time.time() < end:
        async with lock("k"):
            turns += start <= time.time() < end
    return turns
