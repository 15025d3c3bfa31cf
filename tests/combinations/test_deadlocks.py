"""Random trees of tasks that nest keys and await one another.

Each program runs twice. With `on_deadlock="log"` nothing interferes, so that run shows whether it hangs. With
`"raise"`, one that hung must get `Deadlock` and end, and one that did not must do exactly what it did before.
Both kinds of program are common, and they run on asyncio's loop and on uvloop, with and without eager tasks.
"""

import asyncio
import contextlib
import gc
import random
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest

from keyedlock import Deadlock, KeyedLock, MemoryBackend, ReadWriteLock, Semaphore
from keyedlock._kernel.wait_graph import WaitForGraph
from tests.combinations.test_known_cases import calls_in_each_turn, nested_waiters
from tests.deadlock.helpers import JOINS, anyio_scope, asyncio_timeout, result_of
from tests.support.clock import VirtualLoop, now
from tests.support.loops import on_virtual_clock
from tests.support.virtual_uvloop import VirtualUvloop

PROGRAMS, BATCH = 400, 100
PRIMITIVES = ["lock", "twin", "slots", "read", "write", "within", "expiring"]
TIME_LIMITS = [asyncio.wait_for, asyncio_timeout, anyio_scope]


@dataclass
class Block:
    """Wait for `delay`, enter a key, and have `children` run in the way that `join` says.

    Children that are `early` start before the key is asked for, and so are in none of its blocks.
    """

    name: str
    delay: float
    primitive: str
    key: str
    timeout: float | None
    limit: object
    join: object
    early: bool
    children: list


def generate(seed):
    rng = random.Random(seed)
    primitives, keys = rng.sample(PRIMITIVES, rng.randint(1, 3)), rng.choice(["a", "ab", "abc"])
    if "read" in primitives:
        primitives.append("write")
    rarely = rng.choice([0, 0.1, 0.4])

    def block(name, depth):
        join = rng.choice(["inline", "inline", "unawaited", "race", *JOINS])
        count = 0 if depth == 2 else rng.randint(0, 1 if join == "inline" else 2)
        limit = rng.choice(TIME_LIMITS) if rng.random() < rarely else None
        return Block(
            name,
            rng.uniform(0, 3),
            rng.choice(primitives),
            rng.choice(keys),
            rng.uniform(5, 50) if rng.random() < rarely else None,
            limit and partial(lambda limit, seconds, work: limit(work, seconds), limit, rng.uniform(5, 50)),
            join,
            rng.random() < 0.25,
            [block(f"{name}.{n}", depth + 1) for n in range(count)],
        )

    return [block(str(n), 0) for n in range(rng.randint(1, 4))]


class Run:
    """Failures are noted and not passed on, so a task's fate depends on its keys and timeouts alone."""

    def __init__(self, on_deadlock):
        shared = {"name": "shared", "backend": MemoryBackend(), "on_deadlock": on_deadlock}
        rw = ReadWriteLock(on_deadlock=on_deadlock)
        self.primitives = {
            "lock": KeyedLock(**shared),
            "twin": KeyedLock(**shared),
            "slots": Semaphore(2, on_deadlock=on_deadlock),
            "read": rw.read,
            "write": rw.write,
            "within": KeyedLock(within=Semaphore(2), on_deadlock=on_deadlock),
            "expiring": KeyedLock(max_hold=40.5, on_deadlock=on_deadlock),
        }
        self.history = []
        self.unfinished = self.deadlocks = 0
        self.tasks = []

    async def perform(self, block):
        self.unfinished += 1
        try:
            await asyncio.sleep(block.delay)
            await (block.limit(self.hold(block)) if block.limit else self.hold(block))
        except Exception as error:
            self.deadlocks += isinstance(error, Deadlock) and "circle" in str(error)
            self.history.append((block.name, type(error), now()))
        finally:
            self.unfinished -= 1

    async def hold(self, block):
        children = [partial(self.perform, child) for child in block.children]
        if block.early:
            children = [partial(result_of, task) for task in self.start(children)]
        async with self.primitives[block.primitive](block.key, timeout=block.timeout):
            self.history.append((block.name, "entered", now()))
            if not children:
                await asyncio.sleep(block.delay * 3)
            elif block.join == "inline":
                await children[0]()
            elif block.join == "unawaited":
                self.start(children)
                await asyncio.sleep(10)
            elif block.join == "race":
                racers = self.start([*children, partial(asyncio.sleep, 10)])
                await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            else:
                await block.join(*children)

    def start(self, functions):
        self.tasks += (tasks := [asyncio.create_task(function()) for function in functions])
        return tasks

    async def main(self, program):
        self.start([partial(self.perform, block) for block in program])
        await asyncio.sleep(2000)
        return sorted(self.history, key=str), self.unfinished, self.deadlocks


def eager_task(loop, coroutine, **options):
    """asyncio's own factory refuses the `eager_start` that uvloop passes on Python 3.13.0."""
    return asyncio.Task(coroutine, loop=loop, **options | {"eager_start": True})


def run(program, on_deadlock, loop, eager):
    with asyncio.Runner(loop_factory=loop) as runner:
        if eager:
            runner.get_loop().set_task_factory(eager_task)
        return runner.run(Run(on_deadlock).main(program))


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(BATCH, PROGRAMS, BATCH))]
)
@pytest.mark.parametrize("loop", [VirtualLoop, VirtualUvloop])
@pytest.mark.parametrize("eager", [False, True] if sys.version_info >= (3, 12) else [False])
def test_a_program_gets_deadlock_exactly_if_it_would_hang(first_seed, loop, eager, monkeypatch):
    kinds, searches = Counter(), []
    timed = WaitForGraph.timed  # A search gets this far only if it has found a circle.
    monkeypatch.setattr(WaitForGraph, "timed", lambda graph: searches.append(1) or timed(graph))
    for seed in range(first_seed, first_seed + BATCH):
        program = generate(seed)
        searches.clear()
        untouched, hung, _ = run(program, "log", loop, eager)
        history, unfinished, deadlocks = run(program, "raise", loop, eager)
        kinds["deadlock" if hung else "look-alike" if searches else "harmless"] += 1
        if hung:
            assert (deadlocks > 0, unfinished) == (True, 0), f"Seed {seed} hangs: {program}"
        else:
            assert history == untouched, f"Seed {seed} has a false deadlock: {program}"
    assert min(kinds["deadlock"], kinds["look-alike"]) >= BATCH // 25, kinds


@contextlib.asynccontextmanager
async def crawling(parents, children, timeout=None):
    slots, barrier = Semaphore(parents), asyncio.Barrier(parents)

    async def child():
        async with asyncio.timeout(timeout), slots():
            pass

    async def parent():
        async with slots():
            await barrier.wait()
            await asyncio.gather(*(child() for _ in range(children)), return_exceptions=True)

    tasks = [asyncio.create_task(parent()) for _ in range(parents)]
    await asyncio.sleep(0.001)
    yield
    await asyncio.gather(*tasks)


@on_virtual_clock
@pytest.mark.parametrize("timeout", [None, 20])
async def test_looking_through_children_is_linear_in_them(timeout):
    async def work_for(parents):
        async with crawling(parents, 4, timeout):
            with calls_in_each_turn(up_to=10**7) as turns:
                await asyncio.sleep(1.5)
        return sum(turns)

    assert await work_for(400) < 5 * await work_for(100)


@on_virtual_clock
@pytest.mark.parametrize(
    ("parents", "timeout"),
    [(1, None), *(pytest.param(2500, each, marks=pytest.mark.slow) for each in (None, 20))],
)
async def test_looking_through_many_children_holds_up_no_turn(parents, timeout):
    too_many = 500_000  # 50 ms, at 100 ns a call.
    async with crawling(parents, 10_000 // parents, timeout):
        with calls_in_each_turn(up_to=too_many) as turns:
            await asyncio.sleep(1.5)
    assert max(turns) < too_many


@on_virtual_clock
@pytest.mark.parametrize("crowd", [partial(nested_waiters, 3000, 50), partial(crawling, 50, 60, 20)])
async def test_a_search_makes_too_few_objects_to_set_off_a_full_collection(crowd):
    """That would take 70 ms with 10,000 tasks. The collector counts the objects made, less those freed."""
    most = 0
    async with crowd():
        await asyncio.sleep(0.5)
        gc.collect()
        gc.disable()
        try:
            await asyncio.sleep(0.5)
            for _ in range(2000):
                most = max(most, gc.get_count()[0])
                await asyncio.sleep(0)
        finally:
            gc.enable()
    assert most < 1000
