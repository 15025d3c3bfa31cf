"""What child processes run. This imports no pytest, so that they start quickly."""

import asyncio
import math
import time

from keyedlock import HoldLost, KeyedLock, KeyedLockError, Limiter, Semaphore, Window, backend_from_url
from keyedlock._remote.client import grant_timing
from tests.support import children
from tests.support.forking import fork_beside_a_hold


def schema_of(prefix):
    return prefix.replace("-", "_")


def backend_at(url, prefix, **options):
    """Return a backend on the server at `url` that has the same keys as the test's `store`."""
    if url.startswith("postgresql:"):
        options["schema"] = schema_of(prefix)
    elif not url.startswith("sqlite:"):
        options["prefix"] = prefix
    return backend_from_url(url, **options)


async def occupy(url, prefix, lease, *, slots=1, requests=1, max_hold=None):
    """Make `requests` for the key "k", report once the server has them all, and never finish."""
    backend = backend_at(url, prefix, lease=lease)
    semaphore = Semaphore(slots, name="n", backend=backend, max_hold=max_hold)
    for _ in range(requests):
        semaphore.submit("k", asyncio.Event().wait)
    await semaphore.status("k")
    children.send("asked")
    await children.receive()


async def hold_until_lost(url, prefix, lease, max_hold=None):
    lock = KeyedLock(name="n", backend=backend_at(url, prefix, lease=lease), max_hold=max_hold)
    try:
        async with lock("k") as hold:
            children.send(hold.fencing_token)
            await asyncio.Event().wait()
    except HoldLost:
        await hold.release()
        await lock.status("k")
        return hold.lost


async def take_a_turn(url, prefix, lease):
    lock = KeyedLock(name="n", backend=backend_at(url, prefix, lease=lease))
    async with lock("k") as hold:
        return hold.fencing_token


async def queue_on_demand(url, prefix):
    """Queue a job for each label received. Return each one's token and label, in the order of starting."""
    lock, started = KeyedLock(name="n", backend=backend_at(url, prefix)), []

    async def job(label):
        started.append((lock.current_hold().fencing_token, label))

    while (label := await children.receive()) is not None:
        lock.submit("k", job, label)
        await lock.status("k")
        children.send("queued")
    await lock.wait_all()
    return started


async def share_a_rate(url, prefix, n, per, requests):
    grant_timing._SLOW_ROUND_TRIP = math.inf  # A booked grant's token is earlier than its start.
    limiter = Limiter(Window(n, per=per), name="n", backend=backend_at(url, prefix))

    async def token():
        return limiter.current_hold().fencing_token

    return await asyncio.gather(*(limiter.submit("k", token) for _ in range(requests)))


async def run_a_job(url, prefix, lease, job_id):
    async def job():
        children.send("running")
        await asyncio.Event().wait()

    limiter = Limiter(name="n", backend=backend_at(url, prefix, lease=lease))
    await limiter.run("k", job, job_id=job_id)


async def fail_to_connect(url):
    try:
        await KeyedLock(name="n", backend=backend_at(url, "keyedlock", unavailable_after=0.2)).acquire("k")
    except KeyedLockError as error:
        return type(error).__name__


_kept = []


async def exit_without_closing(url, prefix, lease):
    """Return with a bare hold, a running job and waiters left over."""
    lock = KeyedLock(name="n", backend=backend_at(url, prefix, lease=lease))
    _kept.append(await lock.acquire("bare"))
    for key in ("bare", "k", "k"):
        lock.submit(key, asyncio.Event().wait)
    await lock.status("k")
    children.send("busy")
    await children.receive()
    return time.time()


async def fork_while_holding(url, prefix):
    """Return the exit code of a forked child that uses the same objects, and whether our hold survived it."""
    lock = KeyedLock(name="n", backend=backend_at(url, prefix))
    return await fork_beside_a_hold(lock)
