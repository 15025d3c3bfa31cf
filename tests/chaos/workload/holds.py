"""Tasks that take keys: steadily, in bursts, around a fenced counter, and once each at the end."""

import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor

from tests.chaos import resource, rules

# By name: how many tasks each worker gives to it, and over how many keys. Workers share the keys.
_SIZES = {
    "hot": (4, 3),
    "wide": (16, 300),
    "weighted": (5, 2),
    "window": (3, 2),
    "resting": (2, 100),
    "bucket": (2, 1),
    "capped": (1, 2),
    "long": (1, 2),
    "reentrant": (2, 2),
    "read-write": (4, 2),
    "live": (3, 2),
    "tenants": (5, 3),
    "fenced": (0, len(resource.KEYS)),
    "burst": (0, 1),
    rules.UNMIXED: (8, 8),
    rules.POOL_LOCK: (1, 4),
    rules.POOL_LIMITER: (1, 1),
    rules.WITH_FALLBACK: (3, 1),
}
KEYS = {name: keys for name, (_, keys) in _SIZES.items()}
ON_ANY_THREAD = "hot", "weighted", "window", "read-write", "reentrant", "tenants"
BURST = 400
CONTESTED_KEYS = 12
LEARNERS, LEARNING_LASTS = 2, 5.0
LAST_TIMEOUT = 3 * rules.LEASE


def loops(context, folder, db):
    yield from _turn_takers(context, _SIZES)
    yield from [functools.partial(_learn, context)] * LEARNERS
    yield functools.partial(_send_bursts, context)
    yield functools.partial(_count, context, db)
    if context.uses(rules.UNMIXED):
        yield functools.partial(_contest, context, folder)


def calm_loops(context, folder):
    """Three workers on the two keys of "long" are sure to meet, and so are the two in a contest."""
    yield from _turn_takers(context, ["long", rules.UNMIXED])
    yield functools.partial(_contest, context, folder)


def _turn_takers(context, names):
    for name in filter(context.uses, names):
        for index in range(_SIZES[name][0]):
            yield functools.partial(_take_turns, context, name, index)


def loops_for_any_thread(context):
    for name in ON_ANY_THREAD:
        context.primitive(name)  # Now, or two threads could each make one.
        yield functools.partial(_take_turns, context, name, 1)


async def try_every_key(context):
    """Take all the slots of each key, to show that none is wedged."""
    async with asyncio.TaskGroup() as group:
        for name in filter(context.uses, KEYS):
            weight = rules.SLOTS.get(name, 1) if name != "live" else 1
            options = {"timeout": LAST_TIMEOUT} | ({"weight": weight} if weight > 1 else {})
            for key in range(KEYS[name]):
                group.create_task(_hold(context, name, str(key), options, is_last=True))


def _draw_options(random, name):
    if name == "long":
        return {}
    # Short waits pin down when a rate admitted someone.
    has_rate = name in (*rules.WINDOWS, "bucket", "tenants")
    timeouts = [0, 0, 0.02, 0.2, 2] if has_rate else [None, None, None, 0, 0.02, 2]
    options = {"timeout": random.choice(timeouts), "priority": random.choice([0, 0, 0, 0, 0, -1])}
    if name == rules.WITH_FALLBACK:
        options["timeout"] = random.choice([None, *timeouts])
    elif name in ("weighted", "window"):
        options["weight"] = random.randint(1, 3)
    elif name == "read-write" and random.random() < 0.3:
        options["weight"] = rules.SLOTS[name]
    if has_rate:
        options["cost"] = random.randint(1, 3)
    return options


def _draw_duration(random, name):
    if name == "long":
        return rules.LEASE * random.uniform(1.5, 1.9)
    if name == rules.UNMIXED and random.random() < 0.3:
        return rules.LEASE * random.uniform(0.3, 0.7)  # Long enough to outlast a quick restart or failover.
    if name == "capped" and random.random() < 0.03:
        return rules.MAX_HOLD[name] * 1.5
    return random.choice([0, 0.001, 0.003, 0.01, 0.03])


async def _hold(
    context,
    name,
    key,
    options,
    *,
    duration=0,
    cancel_after=None,
    on_lost="cancel",
    own=None,
    is_last=False,
    work=None,
):
    """Make one request. `own` is a task's own primitive, and what it last asked. `work` is given the hold."""
    primitive = own.primitive if own else context.primitive(name)
    with context.request(name, key, is_last=is_last, **options) as (number, _):
        if own:
            own.number = number
        if name == "read-write":
            options = dict(options)
            primitive = primitive.write if options.pop("weight", None) else primitive.read
        async with asyncio.timeout(cancel_after), primitive(key, on_lost=on_lost, **options) as hold:
            context.note("admitted", number, token=hold.fencing_token, is_fallback=hold.is_fallback)
            if name == "reentrant":
                async with primitive(key, on_lost=on_lost) as inner:
                    assert inner.fencing_token == hold.fencing_token
            if work:
                await work(hold)
            until = time.monotonic() + duration
            while (left := until - time.monotonic()) > 0 and not context.is_stopping:
                if duration > 0.05:
                    context.look(number, hold)
                await asyncio.sleep(min(left, 0.05))
            context.look(number, hold)


class _Own:
    """An event does not say whose it is, so a task that records `queued` has a primitive of its own."""

    def __init__(self, context, name):
        self.primitive, self.number, self._note = context.primitive(name, self._on_event), None, context.note

    def _on_event(self, event):
        if event.kind == "queued":
            self._note("queued", self.number)


async def _take_turns(context, name, index, random):
    # A worker has only one fallback, and those that wait there give up their places.
    may_have_own = name not in (*rules.WITHIN, rules.WITH_FALLBACK)
    own = _Own(context, name) if index % 2 == 0 and may_have_own else None
    while not context.is_stopping:
        key, options = str(random.randrange(KEYS[name])), _draw_options(random, name)
        if name == rules.UNMIXED:
            key = str(index)  # A shard's pause begins when it is first used, so each is always in use.
        await _hold(
            context,
            name,
            key,
            options,
            duration=_draw_duration(random, name),
            cancel_after=random.uniform(0, 0.06) if options and random.random() < 0.1 else None,
            on_lost=random.choice(["cancel", "continue"]),
            own=own,
        )
        if name == "live" and random.random() < 0.1:
            with context.request("refresh", key):
                await context.primitive(name).refresh(key)
        await asyncio.sleep(random.uniform(0, 0.1))


async def _learn(context, random):
    """All workers move to a new key now and then. It runs at its ceiling for a while, and is then slowed."""

    async def tell_of_the_service(hold):
        if time.monotonic() / LEARNING_LASTS % 1 > 0.5 and random.random() < 0.1:
            context.note("lesson")
            await hold.back_off(random.choice([None, 0.1]))
        elif random.random() < 0.3:
            context.note("lesson")
            left, refill = random.choice([0, 3, 1_000, 1_000]), random.choice([0, 1_000])
            await hold.observe(left, 0.3, per_call=random.random() < 0.5, refill=refill)

    name, work = rules.LEARNING, None if context.is_released else tell_of_the_service
    while not context.is_stopping:
        key = rules.lasting_key(name, time.monotonic() // LEARNING_LASTS)
        options, duration = _draw_options(random, name), _draw_duration(random, name)
        await _hold(context, name, key, options, duration=duration, work=work)
        await asyncio.sleep(random.uniform(0, 0.1))


async def _send_bursts(context, random):
    """Half of each burst piles up on one key, and half spreads over many."""
    while not context.is_stopping:
        places = [("wide", str(random.randrange(KEYS["wide"]))) for _ in range(BURST // 2)]
        places += [("burst", "0")] * (BURST // 2)
        await asyncio.gather(*(_hold(context, name, key, {}) for name, key in places))
        again_at = time.monotonic() + random.uniform(1, 7)
        while time.monotonic() < again_at and not context.is_stopping:
            await asyncio.sleep(0.1)


async def _contest(context, folder, _random):
    """Take keys that are otherwise idle, when a fault asks for it. Many of their shards are idle too."""
    signal = folder / f"{context.name}.contest"
    keys = [f"contested {number}" for number in range(CONTESTED_KEYS)]
    while not context.is_stopping:
        if signal.exists():
            signal.unlink()
            duration = 0.8 * rules.LEASE
            await asyncio.gather(*(_hold(context, rules.UNMIXED, key, {}, duration=duration) for key in keys))
        await asyncio.sleep(0.05)


async def _count(context, db, random):
    lock = context.primitive("fenced")
    with ThreadPoolExecutor(1) as thread:  # The loop's own executor is full.
        call = functools.partial(asyncio.get_running_loop().run_in_executor, thread)
        while not context.is_stopping:
            key = random.choice(resource.KEYS)
            with context.request("fenced", key) as (number, ending):
                async with lock(key, on_lost="continue") as hold:
                    token = hold.fencing_token
                    context.note("admitted", number, token=token)
                    value = await call(resource.read, db, key, token)
                    await asyncio.sleep(0.02)
                    ending["value"] = value is not None and await call(
                        resource.write, db, key, token, value + 1
                    )
                    context.look(number, hold)
