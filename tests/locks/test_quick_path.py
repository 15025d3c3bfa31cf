"""The quick path and the engine's plain line skip steps, and must never change what happens."""

import asyncio
import random

import pytest

from keyedlock import AcquireTimeout, KeyedLock, MemoryBackend, Semaphore
from keyedlock._kernel.engine import Engine
from keyedlock._kernel.request import LoopState
from tests.support.calls import spawn
from tests.support.clock import VirtualLoop, now
from tests.support.loops import on_virtual_clock

pytestmark = pytest.mark.usefixtures("no_errors_logged")

RARE_OPTIONS = [{"priority": -1}, {"priority": 1}, {"timeout": 0}, {"timeout": 2.5}]


async def history_of(seed):
    """Mostly plain requests for one key, with now and then something that needs the full rules."""
    rng, backend, history, tasks = random.Random(seed), MemoryBackend(), [], []
    max_hold = rng.choice([None, None, 2.5])
    usual_options = rng.choice([{}] * 6 + RARE_OPTIONS)
    narrow, twin, wide = (Semaphore(n, name="s", backend=backend, max_hold=max_hold) for n in (1, 1, 3))

    async def work(number, seconds):
        history.append(("start", number, now()))
        await asyncio.sleep(seconds)

    async def request(number, semaphore, way, options, seconds):
        try:
            if way == "block":
                async with semaphore("k", **options):
                    await work(number, seconds)
            else:
                await semaphore.submit("k", work, number, seconds, **options)
        except (Exception, asyncio.CancelledError) as error:
            history.append((type(error).__name__, number, now()))

    for number in range(30):
        roll = rng.random()
        if roll < 0.04 and tasks:
            rng.choice(tasks).cancel()
        elif roll < 0.08:
            status = await narrow.status("k")
            history.append((len(status.holders), status.waiting, status.longest_wait))
        elif roll < 0.3:
            await asyncio.sleep(rng.choice([0, 1, 7]))
        else:
            semaphore = rng.choice([twin, wide]) if rng.random() < 0.08 else narrow
            options = rng.choice(RARE_OPTIONS) if rng.random() < 0.08 else usual_options
            way, seconds = rng.choice(["block", "block", "submit"]), rng.choice([0, 1, 3])
            tasks.append(asyncio.create_task(request(number, semaphore, way, options, seconds)))
    await asyncio.wait(tasks)
    await asyncio.gather(narrow.wait_all(), twin.wait_all(), wide.wait_all())
    assert not backend.keyspace("s", None).keys
    return history


def histories():
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return [runner.run(history_of(seed)) for seed in range(300)]


def test_random_programs_go_the_same_way_without_them(monkeypatch):
    quick = histories()
    monkeypatch.setattr(Engine, "line_up", lambda self, ticket: False)
    # Every part of the quick path begins by asking the primitive for its engine.
    no_engine = property(lambda self: None, lambda self, engine: None)
    monkeypatch.setattr(LoopState, "engine", no_engine, raising=False)
    for seed, (with_them, without) in enumerate(zip(quick, histories(), strict=True)):
        assert with_them == without, f"seed {seed}"


@on_virtual_clock
async def test_the_waiters_of_a_plain_line_count_for_status_and_closing():
    lock = KeyedLock()
    hold = await lock.acquire("k")
    waiters = [await spawn(lock.run("k", asyncio.sleep, 1)) for _ in range(3)]
    await asyncio.sleep(2)
    status = await lock.status("k")
    assert (status.waiting, status.longest_wait) == (3, 2)
    with pytest.raises(AcquireTimeout):
        await lock.acquire("k", timeout=0)
    await hold.release()
    await lock.aclose()
    assert (now(), [waiter.done() for waiter in waiters]) == (5, [True] * 3)
