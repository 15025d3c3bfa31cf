"""Rates across a link whose round trip is longer than their spacing, which needs waiters booked ahead."""

import asyncio
import itertools
import time

import pytest

from keyedlock import Bucket, Limiter, Quota, Reservoir, Window
from keyedlock._admission import window
from keyedlock._remote.client.tickets import TicketTable
from tests.support.calls import echo
from tests.support.remote import soon, until_free
from tests.support.waiting import eventually

RATES = {
    "bucket": [Bucket(100, per=1)],
    "window": [Window(2, per=0.02)],
    "bucket, paged window and quota": [Bucket(100, per=1), Window(50, per=0.4), Quota(1000, "day")],
}


async def until_booked(near):
    async def is_booked():
        return len((await near.status("k")).holders) > 5

    await eventually(is_booked)


@pytest.mark.parametrize("rates", RATES.values(), ids=RATES)
async def test_one_transaction_serves_many_turns_of_a_rate_and_none_starts_early(
    connect, proxy, rates, monkeypatch
):
    monkeypatch.setattr(window, "PAGE_LENGTH", 8)
    limiter, starts = Limiter(*rates, name="n", backend=connect(proxy.url)), []
    await limiter.status("k")
    proxy.delay(0.01)

    async def job(number):
        starts.append((number, limiter.current_hold().fencing_token / 1e6, time.time()))

    await soon(asyncio.gather(*(limiter.submit("k", job, number) for number in range(80))))
    # A token is the time of the transaction that granted it.
    numbers, decided, started = zip(*starts, strict=True)
    assert numbers == tuple(range(80))
    assert sum(later - earlier > 0.001 for earlier, later in itertools.pairwise(decided)) < 28
    assert all(at - decided[0] >= (number - 1) * 0.01 for number, at in enumerate(started))


async def test_a_waiter_that_leaves_while_it_is_booked_spends_nothing(connect, proxy):
    rates = Bucket(20, per=1), Reservoir(100), Window(100, per=600)
    near, far = (Limiter(*rates, name="n", backend=connect(*to)) for to in ([], [proxy.url]))
    await far.status("k")
    proxy.delay(0.05)
    ran = []

    async def job():
        ran.append(None)

    jobs = [far.submit("k", job) for _ in range(50)]
    await until_booked(near)
    for each in jobs:
        each.cancel()
    await far.wait_all()
    await until_free(near)
    assert [each.remaining for each in (await near.usage("k")).rates[1:]] == [100 - len(ran)] * 2


async def test_a_near_process_gets_nothing_early_from_a_window_that_is_booked_ahead(connect, proxy):
    rate = Window(3, per=0.6)
    near, far = (Limiter(rate, name="n", backend=connect(*to)) for to in ([], [proxy.url]))
    await near.status("k")
    proxy.delay(0.03)
    decided = []

    async def job():
        decided.append(far.current_hold().fencing_token / 1e6)

    # The last job is booked into the third window, and leaves two thirds of it free. Those are not free now.
    jobs = asyncio.gather(*(far.submit("k", job) for _ in range(7)))
    await eventually(lambda: len(decided) > 3)
    while (hold := await near.try_acquire("k")) is None:
        await asyncio.sleep(0)
    await soon(jobs)
    assert hold.fencing_token / 1e6 - decided[3] >= 0.599


async def test_nothing_that_another_process_had_booked_starts_once_a_pause_has_returned(connect, proxy):
    near, far = (Limiter(Bucket(50, per=1), name="n", backend=connect(*to)) for to in ([], [proxy.url]))
    await asyncio.gather(near.status("k"), far.status("k"))
    proxy.delay(0.05)
    ran = []

    async def job():
        ran.append(None)

    jobs = [far.submit("k", job) for _ in range(200)]
    await eventually(lambda: len(ran) > 20)
    await near.pause("k", 60)
    before = len(ran)
    for _ in range(2):
        await far.status("k")
    assert len(ran) == before
    for each in jobs:
        each.cancel()


@pytest.mark.parametrize("rate", [Bucket(10, per=1), Window(10, per=0.3)], ids=["bucket", "window"])
async def test_a_waiter_starts_one_way_of_the_link_after_its_draw(connect, proxy, rate, monkeypatch):
    lateness, grant = [], TicketTable._grant

    def note(table, entry, ticket, token, at, lease):
        if entry.was_queued:
            lateness.append(time.time() - at / 1e6)
        grant(table, entry, ticket, token, at, lease)

    monkeypatch.setattr(TicketTable, "_grant", note)
    proxy.delay(0.08)
    limiter = Limiter(rate, name="n", backend=connect(proxy.url))
    await limiter.status("k")
    # Some are overdue when their process first asks, and the rest are booked ahead.
    first = limiter.submit("k", echo, cost=getattr(rate, "burst", rate.n))
    await soon(asyncio.gather(first, *(limiter.submit("k", echo) for _ in range(10))))
    assert len(lateness) == 10
    assert min(lateness) >= 0
    assert max(lateness) < 0.22  # The commit's round trip would make it 0.24.
