"""Traffic that is cut, delayed, swallowed or delivered late."""

import asyncio
import time

import pytest

from keyedlock import BackendUnavailable, Duplicate, HoldLost, Limiter, Reservoir, Retry, Semaphore
from tests.redis.helpers import until_subscribed
from tests.support.calls import echo
from tests.support.proxy import BOTH, REPLIES, REQUESTS
from tests.support.remote import LEASE, NO_RENEWAL, SLACK, kinds, soon, until_free, until_waiting
from tests.support.waiting import eventually


def unplug(proxy):
    proxy.refuse()
    proxy.cut()


OUTAGES = {
    "refused": unplug,
    "requests lost": lambda proxy: proxy.swallow(REQUESTS),
    "replies lost": lambda proxy: proxy.swallow(REPLIES),
    "requests late": lambda proxy: proxy.hold(REQUESTS),
    "replies late": lambda proxy: proxy.hold(REPLIES),
}
in_every_outage = pytest.mark.parametrize("outage", OUTAGES.values(), ids=OUTAGES)


async def left_in(limiter):
    """Empty the reservoir of "k", and return how much it had."""
    count = 0
    while hold := await limiter.try_acquire("k"):
        await hold.release()
        count += 1
    return count


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
@pytest.mark.parametrize("cancel_head", [True, False])
async def test_the_head_changes_while_its_request_is_on_the_way(new_lock, proxy, direction, cancel_head):
    lock, ran = new_lock(proxy.url), []

    async def job(label):
        ran.append(label)

    await lock.run("k", echo)
    proxy.hold(direction)
    head = lock.submit("k", job, "head")
    await eventually(lambda: proxy.held(direction))
    others = [lock.submit("k", job, "plain"), lock.submit("k", job, "urgent", priority=-1)]
    if cancel_head:
        head.cancel()
    proxy.deliver()
    await soon(asyncio.gather(*others))
    assert ran == ["head", "urgent", "plain"][cancel_head:]
    await until_free(lock)


async def test_a_failed_release_keeps_the_result_and_repeats_nothing(connect, proxy):
    events, calls = [], []
    limiter = Limiter(
        concurrency=1, name="n", backend=connect(proxy.url, lease=LEASE), on_event=events.append
    )

    async def job():
        calls.append(unplug(proxy))
        return "result"

    assert await soon(limiter.run("k", job, retry=Retry(3, delay=0))) == "result"
    assert len(calls) == 1
    await eventually(lambda: "error" in kinds(events))
    await Limiter(concurrency=1, name="n", backend=connect()).run("k", echo, timeout=LEASE + SLACK)


async def test_an_unconfirmed_release_is_still_sent_when_redis_is_back(new_lock, proxy):
    hold = await new_lock(proxy.url, lease=NO_RENEWAL, unavailable_after=1).acquire("k")
    unplug(proxy)
    await soon(hold.release())
    proxy.heal()
    await new_lock().run("k", echo, timeout=20)


@pytest.mark.parametrize("is_lost", [True, False])
async def test_cancellation_during_the_release_frees_the_key_at_once(new_lock, proxy, start, is_lost):
    lock = new_lock(proxy.url, lease=NO_RENEWAL)

    async def work():
        async with lock("k"):
            proxy.hold(REQUESTS)

    task = start(work())
    await eventually(lambda: b"leave" in proxy.held())
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    if is_lost:
        proxy.cut()
    proxy.heal()
    await new_lock().run("k", echo, timeout=20)


@pytest.mark.parametrize("cut", [True, False], ids=["cut", "deaf"])
@pytest.mark.parametrize("operation", ["enter", "leave", "settle", "add"])
async def test_an_operation_whose_reply_is_lost_counts_once(connect, proxy, operation, cut):
    backend = connect(proxy.url, unavailable_after=2)
    limiter = Limiter(Reservoir(10), concurrency=2, name="n", backend=backend)
    await limiter.status("k")
    lost = proxy.drop_next_reply(f'"{operation}"'.encode(), cut=cut)
    hold = await limiter.acquire("k", cost=2)
    assert len((await limiter.status("k")).holders) == 1
    await hold.release()
    await hold.settle(5)
    await limiter.add("k", 1)
    assert b"ok " in lost.result(0)
    assert await left_in(limiter) == 6


async def test_a_waiter_whose_reply_is_lost_is_queued_once(new_lock, proxy):
    holder, lock = new_lock(), new_lock(proxy.url)
    await lock.status("k")
    async with holder("k"):
        lost = proxy.drop_next_reply(b'"enter"')
        waiter = lock.submit("k", echo)
        assert (await lock.status("k")).waiting == 1
        assert b"blocked" in lost.result(0)
    await soon(waiter)


async def test_a_request_that_arrives_again_after_its_release_changes_nothing(connect, proxy):
    limiter = Limiter(Reservoir(3), name="n", backend=connect(proxy.url))
    await limiter.status("k")
    proxy.hold(REQUESTS, existing_only=True)
    job = limiter.submit("k", echo)
    await eventually(proxy.held)
    proxy.cut(REPLIES)
    await soon(job)
    await limiter.wait_all()
    assert b"enter" in proxy.held()
    proxy.deliver()
    await until_free(limiter)
    assert await left_in(limiter) == 2


async def test_a_request_that_arrives_after_its_lease_takes_nothing(connect, proxy):
    limiter = Limiter(Reservoir(3), name="n", backend=connect(proxy.url, lease=LEASE, unavailable_after=0.5))
    await limiter.status("k")
    proxy.hold(REQUESTS)
    with pytest.raises(BackendUnavailable):
        await limiter.acquire("k")
    await asyncio.sleep(LEASE)
    assert b"enter" in proxy.held()
    proxy.heal()
    assert await left_in(Limiter(Reservoir(3), name="n", backend=connect())) == 3


async def test_a_release_before_the_subscription_is_not_missed(new_lock, proxy):
    holder, lock = new_lock(), new_lock(proxy.url, lease=NO_RENEWAL)
    proxy.hold(REQUESTS, matching=b"SUBSCRIBE")
    async with holder("k"):
        waiter = lock.submit("k", echo)
        await eventually(proxy.held)
    proxy.deliver()
    await soon(waiter)


async def test_a_silent_subscription_delays_a_waiter_until_its_renewal_at_most(
    new_lock, proxy, redis_server, prefix
):
    holder, lock = new_lock(), new_lock(proxy.url, lease=3)
    async with holder("k"):
        waiter = lock.submit("k", echo)
        await until_subscribed(redis_server, prefix)
        proxy.swallow(BOTH, matching=b"SUBSCRIBE")
    await soon(waiter, 1 + SLACK)


async def test_a_silent_subscription_is_replaced(new_lock, proxy, redis_server, prefix):
    holder, lock = new_lock(), new_lock(proxy.url, lease=LEASE)
    async with holder("k"):
        waiter = lock.submit("k", echo)
        await until_subscribed(redis_server, prefix)
        accepted = proxy.accepted
        proxy.swallow(BOTH, matching=b"SUBSCRIBE", existing_only=True)
        await eventually(lambda: proxy.accepted > accepted)
    await soon(waiter)


async def test_a_lost_message_does_not_let_the_next_one_start_first(connect, proxy, redis_server, prefix):
    holder = Semaphore(2, name="n", backend=connect())
    semaphore, ran = Semaphore(2, name="n", backend=connect(proxy.url, lease=NO_RENEWAL)), []

    async def job(label):
        ran.append(label)

    holds = [await holder.acquire("k") for _ in range(2)]
    jobs = [semaphore.submit("k", job, label) for label in "ab"]
    await until_subscribed(redis_server, prefix)
    await semaphore.status("k")
    proxy.swallow(REPLIES, matching=b"SUBSCRIBE")
    await holds[0].release()
    await holder.status("k")
    proxy.heal(cut_damaged=False)
    await holds[1].release()
    await soon(asyncio.gather(*jobs))
    assert ran == ["a", "b"]


@in_every_outage
async def test_a_short_outage_costs_no_hold_and_no_place(new_lock, proxy, outage):
    lock, other = new_lock(proxy.url, lease=6), new_lock()
    hold = await lock.acquire("k")
    first = asyncio.ensure_future(lock.acquire("k"))
    await until_waiting(other, 1)
    second = other.submit("k", echo)
    await until_waiting(other, 2)
    outage(proxy)
    status = asyncio.ensure_future(lock.status("k"))
    await asyncio.sleep(0.3)
    proxy.heal()
    assert (await soon(status)).waiting == 2
    assert not hold.lost
    await hold.release()
    successor = await soon(first)
    assert not second.done()
    await successor.release()
    await soon(second)


@in_every_outage
async def test_a_holder_that_is_cut_off_gives_up_before_another_is_admitted(new_lock, proxy, outage):
    lock, rival = new_lock(proxy.url, lease=LEASE), new_lock()

    async def work():
        hold = lock.current_hold()

        async def check():
            return hold.lost

        nonlocal heir
        heir = rival.submit("k", check)
        outage(proxy)
        await asyncio.Event().wait()

    heir = None
    with pytest.raises(HoldLost):
        await soon(lock.run("k", work), LEASE + SLACK)
    assert await soon(heir) is True
    proxy.heal()
    await lock.run("k", echo, timeout=20)


@in_every_outage
async def test_a_long_outage_strands_no_waiter(new_lock, proxy, outage):
    holder, lock = new_lock(), new_lock(proxy.url, lease=2 * LEASE, unavailable_after=1)
    async with holder("k"):
        jobs = [asyncio.create_task(lock.run("k", echo)) for _ in range(50)]
        await until_waiting(holder, 50)
        outage(proxy)
        jobs += [asyncio.create_task(lock.run(key, echo)) for key in range(50)]
        outcomes = await soon(asyncio.gather(*jobs, return_exceptions=True))
        assert {type(outcome) for outcome in outcomes} == {BackendUnavailable}
        assert not lock.active_keys
        proxy.heal()
    await holder.run("k", echo, timeout=20)


@in_every_outage
async def test_jobs_outlast_an_outage_longer_than_the_lease_with_their_order_and_ids(connect, proxy, outage):
    other = Limiter(concurrency=1, name="n", backend=connect())
    limiter = Limiter(concurrency=1, name="n", backend=connect(proxy.url, lease=LEASE, unavailable_after=60))
    ran = []

    async def job(number):
        ran.append(number)

    hold = await other.acquire("k")
    jobs = [limiter.submit("k", job, number, job_id=number) for number in range(5)]
    await until_waiting(other, 5)
    outage(proxy)
    await asyncio.sleep(1.3 * LEASE)
    proxy.heal()
    assert (await limiter.status("k")).waiting == 5
    with pytest.raises(Duplicate):
        await other.run("k", echo, job_id=3, timeout=0)
    await hold.release()
    await soon(asyncio.gather(*jobs))
    assert ran == list(range(5))


async def test_a_job_whose_id_was_taken_during_an_outage_does_not_run(connect, proxy):
    other = Limiter(concurrency=1, name="n", backend=connect())
    limiter = Limiter(concurrency=1, name="n", backend=connect(proxy.url, lease=LEASE, unavailable_after=60))
    async with other("k"):
        job = limiter.submit("k", echo, job_id="job")
        await until_waiting(other, 1)
        unplug(proxy)
        await until_waiting(other, 0)
        usurper = other.submit("k", echo, job_id="job")
        await until_waiting(other, 1)
        proxy.heal()
        with pytest.raises(Duplicate):
            await soon(job)
    await soon(usurper)


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
async def test_a_hold_that_arrives_as_an_outage_ends_has_a_whole_lease(new_lock, proxy, start, direction):
    lock = new_lock(proxy.url, lease=3, unavailable_after=60)
    await lock.status("k")
    proxy.swallow(direction)
    request = start(lock.acquire("k"))
    await asyncio.sleep(1.8)
    proxy.heal()
    hold = await request
    time.sleep(1.4)  # Nothing is renewed meanwhile.
    assert not hold.lost
    assert await new_lock().try_acquire("k") is None


async def test_a_connection_that_was_closed_while_idle_is_no_outage(new_lock, proxy):
    lock = new_lock(proxy.url, unavailable_after=0)
    await lock.run("k", echo)
    proxy.cut()
    await lock.run("k", echo)


async def test_a_timeout_is_kept_during_an_outage(new_lock, proxy):
    lock = new_lock(proxy.url, unavailable_after=60)
    proxy.swallow()
    with pytest.raises(TimeoutError, match="not granted"):
        await soon(lock.acquire("k", timeout=0.1), SLACK)
    proxy.heal()
    await lock.run("k", echo, timeout=20)


@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
async def test_a_slow_and_flapping_link_never_admits_two(new_lock, proxy, start, direction):
    locks, tokens, inside = [new_lock(proxy.url) for _ in range(3)], [], set()
    proxy.delay(0.005, direction)

    async def flap():
        while True:
            await asyncio.sleep(0.15)
            proxy.cut()

    async def work(lock):
        for _ in range(5):
            async with lock("k") as hold:
                assert not inside
                inside.add(hold)
                tokens.append(hold.fencing_token)
                await asyncio.sleep(0.001)
                inside.remove(hold)

    start(flap())
    await soon(asyncio.gather(*(work(lock) for lock in locks * 4)), 60)
    assert tokens == sorted(set(tokens))
    assert len(tokens) == 60


async def test_a_slow_link_can_connect_though_the_handshake_outlasts_one_attempt(proxy, new_lock):
    lock = new_lock(proxy.url, lease=3, unavailable_after=15)
    proxy.delay(0.2)
    assert await lock.run("k", echo, "done") == "done"
