"""Random traffic through a tenant's limits within a provider's, judged by what started and when."""

import asyncio
import collections
from dataclasses import dataclass

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from keyedlock import GLOBAL, AcquireTimeout, Limiter, MemoryBackend, Reservoir, Status, Window
from keyedlock._layers.chain import FairShareQueue
from keyedlock._layers.parts import OwnTicket
from tests.support.clock import VirtualLoop, now
from tests.support.distant import DistantWithLimits

CREDIT = 10_000
PER_SECOND = 3
SLOTS, TENANT_SLOTS = 3, 6
BACKENDS = {"private": lambda: None, "shared": MemoryBackend, "distant": lambda: DistantWithLimits(0.001)}


@dataclass(frozen=True)
class Ask:
    """`copies` requests. A tenant's key is also its share."""

    tenant: int
    copies: int
    gap: float
    lasts: float
    weight: int
    cost: int
    priority: int
    timeout: float | None
    cancel_after: float | None
    is_submitted: bool


moments = st.sampled_from([0, 0.001, 0.002, 0.5, 1, 3])
asks = st.builds(
    Ask,
    tenant=st.integers(1, 3),
    copies=st.sampled_from([1, 2, 8, 20]),
    gap=moments,
    lasts=moments,
    weight=st.integers(1, SLOTS),
    cost=st.integers(0, 5),
    priority=st.sampled_from([0, 0, 1, -1]),
    timeout=st.none() | moments,
    cancel_after=st.none() | moments,
    is_submitted=st.booleans(),
)
backends = st.sampled_from(sorted(BACKENDS))
scenarios = st.tuples(backends, backends, st.lists(asks, min_size=1, max_size=8))


async def play(inner, outer, script):
    provider = Limiter(Reservoir(CREDIT), concurrency=SLOTS, name="provider", backend=BACKENDS[outer]())
    rates = Reservoir(CREDIT), Window(PER_SECOND, per=1, per_call=True)
    tenants = Limiter(
        *rates,
        concurrency=TENANT_SLOTS,
        within=provider,
        share=int,
        name="tenants",
        backend=BACKENDS[inner](),
    )
    started, running, tasks = [], collections.Counter(), []

    async def work(number, ask):
        started.append((number, ask, now()))
        running[ask.tenant] += ask.weight
        try:
            assert running.total() <= SLOTS, "the outer's slots were passed"
            await asyncio.sleep(ask.lasts)
        finally:
            running[ask.tenant] -= ask.weight

    async def in_block(number, ask, options):
        async with tenants(ask.tenant, **options):
            await work(number, ask)

    async def submitted(number, ask, options):
        await tenants.submit(ask.tenant, work, number, ask, **options)

    for ask in script:
        options = {name: getattr(ask, name) for name in ("weight", "cost", "priority", "timeout")}
        for _ in range(ask.copies):
            how = submitted if ask.is_submitted else in_block
            tasks.append(task := asyncio.create_task(how(len(tasks), ask, options)))
            if ask.cancel_after is not None:
                asyncio.get_running_loop().call_later(ask.cancel_after, task.cancel)
        await asyncio.sleep(ask.gap)
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if result is not None and not isinstance(result, AcquireTimeout | asyncio.CancelledError):
            raise result
    await tenants.wait_all()

    async def spent(limiter, key):
        assert await limiter.status(key) == Status((), 0)
        return CREDIT - (await limiter.usage(key)).rates[0].remaining

    assert await spent(provider, GLOBAL) == sum(ask.cost for _, ask, _ in started), "the outer's spending"
    assert not provider.active_keys | tenants.active_keys
    for tenant in 1, 2, 3:
        own = [each for each in started if each[1].tenant == tenant]
        assert await spent(tenants, tenant) == sum(ask.cost for _, ask, _ in own), "a tenant's spending"
        for _, _, at in own:
            assert sum(at <= other < at + 0.98 for _, _, other in own) <= PER_SECOND + tenant, (
                "a tenant's rate"
            )
        for priority in -1, 0, 1:
            order = [number for number, ask, _ in own if ask.priority == priority]
            assert order == sorted(order), "a tenant's order"


def check(scenario):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(play(*scenario))


@settings(max_examples=200)
@given(scenarios)
def test_limits_order_and_spending_hold(scenario):
    check(scenario)


def no_refund(ticket, error, finish=OwnTicket.finish):
    ticket.started = True
    return finish(ticket, error)


def recalled_to_the_back(queue, chains, recall=FairShareQueue._recall):
    for chain in reversed(chains):
        queue.sent.discard(chain)
        queue.sent.add(chain, (chain.terms.priority, next(queue._arrivals)))
    recall(queue, chains)


@pytest.mark.parametrize(
    ("owner", "method", "bug", "complaint"),
    [
        (OwnTicket, "finish", no_refund, "a tenant's spending"),
        (FairShareQueue, "shrink", lambda queue: None, "a tenant's rate"),
        (FairShareQueue, "_recall", recalled_to_the_back, "a tenant's order"),
    ],
)
def test_a_planted_bug_is_found(monkeypatch, owner, method, bug, complaint):
    monkeypatch.setattr(owner, method, bug)
    search = settings(max_examples=300, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=complaint):
        search(given(scenarios)(check))()
