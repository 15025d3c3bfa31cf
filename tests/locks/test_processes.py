"""Real processes that share keys, die and stall."""

import asyncio
import math
import socket

import pytest

from keyedlock import Duplicate, Limiter, Reservoir, Semaphore, Window
from keyedlock._loop.cancellation import GRACE
from keyedlock._remote.client import grant_timing
from tests.support import programs
from tests.support.backends import on_servers
from tests.support.calls import echo
from tests.support.remote import LEASE, NO_RENEWAL, SLACK, kinds, soon, until_waiting
from tests.support.waiting import eventually

pytestmark = on_servers


async def test_a_dead_holders_slots_come_back_while_the_key_stays_busy(spawn, connect, start, url, prefix):
    events = []
    semaphore = Semaphore(10, name="n", backend=connect(), on_event=events.append)
    child = spawn(programs.occupy, url, prefix, LEASE, slots=10, requests=4)
    await child.receive()
    tokens = {holder.fencing_token for holder in (await semaphore.status("k")).holders}

    async def keep_busy():
        while True:
            await semaphore.run("k", asyncio.sleep, 0.02)

    for _ in range(3):
        start(keep_busy())
    child.kill()
    await eventually(lambda: kinds(events).count("reaped") == 4, LEASE + SLACK)
    assert {event.fencing_token for event in events if event.kind == "reaped"} == tokens
    await semaphore.run("k", echo, weight=10, timeout=SLACK)


async def test_a_dead_holder_is_reaped_within_its_lease(spawn, connect, url, prefix):
    events = []
    semaphore = Semaphore(3, name="n", backend=connect(lease=NO_RENEWAL), on_event=events.append)
    child = spawn(programs.occupy, url, prefix, LEASE, slots=3, requests=3)
    await child.receive()
    tokens = {holder.fencing_token for holder in (await semaphore.status("k")).holders}
    child.kill()
    await semaphore.run("k", echo, weight=3, timeout=LEASE + SLACK)
    assert {event.fencing_token for event in events if event.kind == "reaped"} == tokens


async def test_a_thousand_dead_waiters_cost_one_lease_and_none_is_admitted(spawn, new_lock, url, prefix):
    events = []
    lock = new_lock(lease=NO_RENEWAL, on_event=events.append)
    hold = await lock.acquire("k")
    child = spawn(programs.occupy, url, prefix, 2 * LEASE, requests=1000)
    await child.receive()
    heir = lock.submit("k", echo)
    await until_waiting(lock, 1001)
    child.kill()
    await hold.release()
    await soon(heir, 2 * LEASE + SLACK)
    assert (await lock.status("k")).waiting == 0
    # One is granted while its lease still runs, unless the backend can tell that it is dead.
    assert kinds(events).count("reaped") in ((0, 1) if url.startswith("sqlite:") else (1,))


async def test_a_live_hold_outlasts_ten_leases(new_lock):
    events = []
    holder, rival = (new_lock(lease=LEASE, on_event=events.append) for _ in range(2))
    async with holder("k") as hold:
        heir = rival.submit("k", echo)
        await asyncio.sleep(10 * LEASE)
        assert not hold.lost
        assert not heir.done()
    await soon(heir)
    assert not {"lost", "reaped", "error"} & {*kinds(events)}


@pytest.mark.parametrize(
    ("lease", "max_hold"), [(LEASE, None), (NO_RENEWAL, LEASE)], ids=["lease", "max_hold"]
)
async def test_a_stopped_holder_learns_of_its_loss_and_frees_nobody(
    spawn, new_lock, url, prefix, lease, max_hold
):
    lock = new_lock(lease=NO_RENEWAL)
    child = spawn(programs.hold_until_lost, url, prefix, lease, max_hold)
    token = await child.receive()
    child.suspend()
    successor = await lock.acquire("k", timeout=LEASE + (GRACE if max_hold else 0) + SLACK)
    third = lock.submit("k", echo)
    child.resume()
    assert await child.result() is True
    assert successor.fencing_token > token
    assert [holder.fencing_token for holder in (await lock.status("k")).holders] == [successor.fencing_token]
    assert not third.done()
    await successor.release()
    await soon(third)


async def test_a_stopped_waiter_never_starts_on_a_grant_that_has_lapsed(spawn, new_lock, url, prefix):
    lock = new_lock()
    first = await lock.acquire("k")
    child = spawn(programs.take_a_turn, url, prefix, LEASE)
    await until_waiting(lock, 1)
    child.suspend()
    await first.release()
    second = await lock.acquire("k", timeout=LEASE + SLACK)
    child.resume()
    await until_waiting(lock, 1)
    await second.release()
    assert await child.result() > second.fencing_token


async def test_a_waiter_with_a_long_lease_notices_a_later_process_with_a_short_one(
    spawn, connect, url, prefix
):
    semaphore = Semaphore(2, name="n", backend=connect(lease=NO_RENEWAL))
    blocker = Semaphore(2, name="n", backend=connect(lease=NO_RENEWAL))
    hold = await blocker.acquire("k")
    waiter = semaphore.submit("k", echo, weight=2, priority=1)
    await until_waiting(blocker, 1)
    child = spawn(programs.occupy, url, prefix, LEASE, slots=2)
    await child.receive()
    child.kill()
    await hold.release()
    await soon(waiter, LEASE + SLACK)


async def test_a_short_lease_does_not_shorten_anothers(spawn, new_lock, url, prefix):
    lock = new_lock(lease=LEASE)
    child = spawn(programs.occupy, url, prefix, NO_RENEWAL)
    await child.receive()
    child.suspend()
    with pytest.raises(TimeoutError):
        await lock.acquire("k", timeout=2.5 * LEASE)
    assert [holder.owner for holder in (await lock.status("k")).holders] == [
        f"{socket.gethostname()}:{child.pid}"
    ]


async def test_work_starts_in_the_order_of_asking_across_processes(spawn, new_lock, url, prefix):
    processes = [spawn(programs.queue_on_demand, url, prefix) for _ in range(3)]
    async with new_lock()("k"):
        for label, turn in enumerate([0, 1, 1, 2, 0, 0, 2, 1, 0, 2, 2, 1]):
            processes[turn].send(label)
            await processes[turn].receive()
    for process in processes:
        process.send(None)
    logs = [await process.result() for process in processes]
    assert all(log == sorted(log) for log in logs)
    assert [label for _, label in sorted(entry for log in logs for entry in log)] == list(range(12))


async def test_processes_share_one_rate(spawn, connect, url, prefix):
    limiter = Limiter(Reservoir(0), name="n", backend=connect())
    gate = limiter.submit("k", echo)  # Keeps everyone queued until all have started.
    await until_waiting(limiter, 1)
    processes = [spawn(programs.share_a_rate, url, prefix, 25, 0.5, 10) for _ in range(10)]
    await until_waiting(limiter, 101)
    gate.cancel()
    # A token is the server's time in microseconds, plus one for each earlier grant of that instant.
    times = sorted([token / 1e6 for process in processes for token in await process.result()])
    assert len(times) == 100
    assert min(later - earlier for earlier, later in zip(times, times[25:], strict=False)) > 0.499
    assert times[-1] - times[0] < 1.5 + SLACK


async def test_a_process_that_joins_later_does_not_reset_a_reservoir(connect, monkeypatch):
    monkeypatch.setattr(grant_timing, "_SLOW_ROUND_TRIP", math.inf)  # A booked grant's token is early.
    first, later = (Limiter(Reservoir(1, refill=5, every=0.5), name="n", backend=connect()) for _ in range(2))
    holds = [await first.acquire("k")]
    holds += await soon(asyncio.gather(*(later.acquire("k") for _ in range(11))))
    began = holds[0].fencing_token
    periods = [(hold.fencing_token - began + 1000) // 500_000 for hold in holds]
    assert all(got >= due for got, due in zip(periods, [0] + [1] * 5 + [2] * 5 + [3], strict=True))
    assert periods[-1] * 0.5 <= 1.5 + SLACK


async def test_a_deploy_that_changes_the_limits_and_kills_the_old_process_wedges_nothing(
    spawn, connect, url, prefix
):
    old = spawn(programs.occupy, url, prefix, LEASE, slots=2, requests=5)
    await old.receive()
    new = Limiter(Window(2, per=0.1), Reservoir(3, every=0.1), concurrency=1, name="n", backend=connect())
    jobs = [new.submit("k", echo, number) for number in range(8)]
    old.kill()
    assert await soon(asyncio.gather(*jobs)) == list(range(8))


async def test_a_job_id_is_taken_for_as_long_as_its_process_lives(spawn, connect, url, prefix):
    limiter = Limiter(name="n", backend=connect())
    child = spawn(programs.run_a_job, url, prefix, LEASE, "job")
    await child.receive()
    with pytest.raises(Duplicate):
        await limiter.run("k", echo, job_id="job")
    assert len((await limiter.status("k")).holders) == 1
    child.kill()
    await asyncio.sleep(LEASE + 0.1)
    assert await limiter.run("k", echo, "ran", job_id="job") == "ran"


async def test_a_host_name_travels_as_ascii(new_lock, monkeypatch):
    # A notice may name a dead owner, and the server counts offsets among the notices in bytes.
    monkeypatch.setattr(socket, "gethostname", lambda: "bücher")
    lock = new_lock()
    async with lock("k"):
        assert (await lock.status("k")).holders[0].owner.startswith("b\\xfccher:")
