"""Tenants within a provider of 16 slots, with holds of 50 ms: in memory, and on Redis 1 ms away."""

import asyncio
import collections
import contextlib
import time
import uuid

import pytest

from benchmarks.test_blocking import delay_replies
from keyedlock import Bucket, KeyedLock, Limiter, Semaphore
from keyedlock.redis import RedisBackend
from tests.support import children

SLOTS, HOLD = 16, 0.05
SHARES = {f"tenant-{number}": 1 + number % 3 for number in range(10)}


@pytest.fixture(params=["in memory", "on Redis"])
def place(request, spawn):
    """Its name, and the address of Redis if it is there."""
    if request.param == "in memory":
        return request.param, None
    port = request.getfixturevalue("redis_server").port
    return request.param, asyncio.run(spawn(delay_replies, port, 0.001).receive())


@contextlib.asynccontextmanager
async def backend_at(url, prefix=None):
    backend = url and RedisBackend(url, prefix=prefix or uuid.uuid4().hex)
    yield backend
    if backend is not None:
        await backend.aclose()


@contextlib.asynccontextmanager
async def gateway(url, prefix=None, **options):
    """Give the tenants' limiter, and a list of futures to cancel at the end."""
    async with backend_at(url, prefix) as backend:
        provider = Semaphore(SLOTS, name="provider", backend=backend)
        tenants, jobs = Limiter(within=provider, name="tenants", backend=backend, **options), []
        await tenants.run("warm-up", asyncio.sleep, 0)
        yield tenants, jobs
        for job in reversed(jobs):
            job.cancel()
        await tenants.aclose()


def test_one_busy_tenant_alone(compare, place):
    async def use_of_capacity(is_within):
        async with gateway(place[1]) as (tenants, _), backend_at(place[1]) as backend:
            if not is_within:
                tenants = Semaphore(SLOTS, name="provider", backend=backend)
                await tenants.status()
            began = time.perf_counter()
            await asyncio.gather(*(tenants.submit("a", asyncio.sleep, HOLD) for _ in range(SLOTS * 40)))
            return 100 * 40 * HOLD / (time.perf_counter() - began)

    figures = compare.run(
        3, ours=lambda: asyncio.run(use_of_capacity(True)), alone=lambda: asyncio.run(use_of_capacity(False))
    )
    work = f"one busy tenant, {place[0]}, against the outer with no tenants"
    compare.ratio(work, figures["ours"], figures["alone"], unit="% of its slots' time")
    compare.figure(f"one busy tenant, {place[0]}", figures["ours"], unit="% of the outer", at_least=90)


def test_a_new_tenant_behind_a_backlog(compare, place):
    async def holds_waited():
        async with gateway(place[1]) as (tenants, jobs):
            jobs += [tenants.submit("busy", asyncio.sleep, HOLD) for _ in range(5000)]
            await asyncio.sleep(HOLD / 2)
            began = time.perf_counter()
            async with tenants("new"):
                return (time.perf_counter() - began) / HOLD

    figures = compare.run(3, ours=lambda: asyncio.run(holds_waited()))
    compare.figure(f"a new tenant's wait behind 5,000, {place[0]}", figures["ours"], unit="holds", at_most=3)


async def count_turns(url, prefix, wait_for_start):
    turns = collections.Counter()

    async def work(tenant):
        turns[tenant] += began + 0.5 < time.time() < began + 4.5
        await asyncio.sleep(HOLD)

    async with gateway(url, prefix, share=lambda key: SHARES.get(key, 1)) as (tenants, jobs):
        began = await wait_for_start()
        jobs += [tenants.submit(tenant, work, tenant) for _ in range(300) for tenant in SHARES]
        await asyncio.sleep(began + 4.5 - time.time())
    return dict(turns)


async def count_turns_in_child(url, prefix):
    async def wait_for_start():
        children.send("ready")
        return await children.receive()

    return await count_turns(url, prefix, wait_for_start)


def test_shares(compare, place, spawn):
    async def worst_error():
        if place[1] is None:
            counts = [await count_turns(None, None, lambda: asyncio.sleep(0, time.time()))]
        else:
            prefix = uuid.uuid4().hex
            workers = [spawn(count_turns_in_child, place[1], prefix) for _ in range(2)]
            for worker in workers:
                await worker.receive()
            for worker in workers:
                worker.send(time.time())
            counts = [await worker.result() for worker in workers]
        turns = sum(map(collections.Counter, counts), collections.Counter())
        per_share = turns.total() / sum(SHARES.values())
        return 100 * max(abs(turns[tenant] / (share * per_share) - 1) for tenant, share in SHARES.items())

    figures = compare.run(1, ours=lambda: asyncio.run(worst_error()))
    work = f"10 busy tenants with shares 1 to 3, {place[0]}{' in 2 processes' if place[1] else ''}"
    compare.figure(work, figures["ours"], unit="% off its share, at worst", at_most=10)


@pytest.mark.parametrize("with_plans", [False, True])
def test_uncontended_against_nesting_by_hand(compare, place, with_plans):
    holds, rate = 100 if place[1] else 10_000, Bucket(10**6, per=1, burst=10**6)
    options = {"cost": 2} if with_plans else {}

    async def holds_per_second(is_by_hand):
        async with backend_at(place[1]) as backend:
            provider = Limiter(rate, concurrency=SLOTS, name="provider", backend=backend)
            plan, within = (lambda key: rate) if with_plans else rate, None if is_by_hand else provider
            tenants = Limiter(plan, concurrency=4, within=within, name="tenants", backend=backend)
            await provider.run("warm-up", asyncio.sleep, 0)
            clock = time.perf_counter if place[1] else time.process_time
            began = clock()
            for _ in range(holds):
                if is_by_hand:
                    async with tenants("a", **options), provider(**options):
                        pass
                else:
                    async with tenants("a", **options):
                        pass
            return holds / (clock() - began)

    figures = compare.run(
        ours=lambda: asyncio.run(holds_per_second(False)), by_hand=lambda: asyncio.run(holds_per_second(True))
    )
    work = f"uncontended{', with plans and costs' * with_plans}, {place[0]}, against nesting by hand"
    compare.ratio(work, figures["ours"], figures["by_hand"], unit="holds/s", at_least=1)


def test_beside_another_holder_of_the_outer(compare):
    keys = [f"user-{number}" for number in range(20_000)]

    async def holds_per_second(is_by_hand):
        outer = Semaphore(1000)
        lock = KeyedLock(within=None if is_by_hand else outer)
        await outer.acquire()
        began = time.perf_counter()
        for key in keys:
            if is_by_hand:
                async with lock(key), outer():
                    pass
            else:
                async with lock(key):
                    pass
        return len(keys) / (time.perf_counter() - began)

    figures = compare.run(
        ours=lambda: asyncio.run(holds_per_second(False)), by_hand=lambda: asyncio.run(holds_per_second(True))
    )
    work = "beside one other holder of a 1,000-slot outer, in memory, against nesting by hand"
    compare.ratio(work, figures["ours"], figures["by_hand"], unit="holds/s", at_least=0.67)


def test_ten_times_the_waiting_tenants(compare, place):
    admissions = 800

    async def microseconds_per_admission(waiting):
        moments, enough = [], asyncio.Event()

        async def work():
            if opened.is_set():
                moments.append(time.process_time())
            if len(moments) == admissions:
                enough.set()
            await opened.wait()
            await asyncio.sleep(0)

        opened = asyncio.Event()
        async with gateway(place[1]) as (tenants, jobs):
            jobs += [tenants.submit(tenant, work) for tenant in range(1, waiting + 1) for _ in range(2)]
            for tenant in range(waiting - 50, waiting):
                await tenants.status(
                    tenant
                )  # All have reached the outer's queue by the time that these answer.
            opened.set()
            await enough.wait()
        return 1e6 * (moments[admissions - 1] - moments[0]) / admissions

    figures = compare.run(
        3,
        many=lambda: asyncio.run(microseconds_per_admission(10_000)),
        few=lambda: asyncio.run(microseconds_per_admission(1000)),
    )
    work = f"CPU time per admission with 10,000 waiting tenants against 1,000, {place[0]}"
    compare.ratio(work, figures["many"], figures["few"], unit="µs", at_most=2)
