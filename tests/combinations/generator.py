"""Makes a program from a seed. Every program can finish.

Primitives that are joined by `within=` are a *family*. Work that holds a key waits only for a later family,
or enters its own key again, so nothing can wait in a circle.
"""

import random
from dataclasses import replace

from tests.combinations.program import (
    GLOBAL_KEY,
    Cancel,
    Drain,
    Evict,
    Hook,
    Outage,
    Primitive,
    Program,
    Rate,
    Request,
    Scale,
    Server,
    Sleep,
)

# Each program has about half of them. With all at once, most requests would be refused before they met.
FEATURES = (
    *("within", "twins", "servers", "outages", "own_error", "evictions", "fallback", "max_hold"),
    *("max_waiters", "live", "weights", "priorities", "timeouts", "reentry", "nesting", "many"),
    *("successors", "failures", "cancels", "hooks", "wait_all", "aclose", "crowds", "enqueue"),
    "backlogs",
)
_COMMON = {"within": 0.8, "servers": 0.6, "outages": 0.7, "fallback": 0.7}
_RARE = {"own_error": 0.2, "aclose": 0.25, "crowds": 0.15}

# Times are exact in binary and on one grid, so that things often happen at the same instant.
TICK = 1 / 8
_WAYS = {
    "KeyedLock": ("block", "block", "acquire", "acquire", "run", "submit", "submit", "try_acquire"),
    "ReadWriteLock": ("read", "read", "write"),
}
_EVENTS = "acquired", "acquired", "acquired", "released", "queued", "abandoned", "rejected", "lost"


def generate(seed, without=()):
    return _Generator(seed, without).program()


class _Generator:
    def __init__(self, seed, without):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        odds = dict.fromkeys(FEATURES, 0.5) | _COMMON | _RARE
        self.features = {each for each in FEATURES if self.chance(odds[each])} - set(without)
        self.keys = self.pick(["a", "ab", "ab", "abc"])
        self.span = self.pick([2, 8, 24, 48])  # The ticks over which the tasks begin.
        self.so_far = Program()
        self.families = []

    def chance(self, probability):
        return self.random.random() < probability

    def uses(self, feature, probability=1):
        return feature in self.features and self.chance(probability)

    def program(self):
        if self.uses("servers"):
            self.so_far = Program(tuple(self.server(f"s{n}") for n in range(self.pick([1, 1, 2]))))
        for _ in range(self.pick([1, 1, 2]) if self.uses("nesting") else 1):
            self.add_family()
        primitives = tuple(replace(each, hooks=self.hooks(each)) for each in self.so_far.primitives)
        tasks = [self.worker() for _ in range(self.random.randint(3, 14))]
        tasks += self.crowd() if self.uses("crowds") else []
        tasks += self.backlogs() if self.uses("backlogs") else []
        tasks += [(self.start(), step) for step in self.disturbances()]
        self.random.shuffle(tasks)
        return replace(self.so_far, primitives=primitives, tasks=tuple(tasks))

    # What there is.

    def server(self, name):
        delay = self.pick([0, TICK / 8, TICK / 2])
        return Server(name, delay, is_minimal=self.chance(0.25), has_own_error=self.uses("own_error"))

    def add_family(self):
        family = []
        self.families.append(family)
        size = self.pick([2, 2, 3, 3, 4]) if self.uses("within") else 1
        for number in range(size):
            outers = [each for each in family if not each.is_lock and len(self.so_far.chain(each.id)) < 3]
            kinds = ["Semaphore", "Limiter"]
            if number or size == 1:
                kinds += ["KeyedLock", "KeyedLock", "ReadWriteLock"]
            family.append(self.add(self.primitive(self.pick(kinds), self.pick(outers) if outers else None)))
        original = self.pick(family)
        if original.backend and self.uses("twins"):
            fallback = original.fallback and self.add_fallback(original)
            family.append(self.add(replace(original, twin_of=original.id, fallback=fallback)))

    def add(self, primitive):
        primitive = replace(primitive, id=f"p{len(self.so_far.primitives)}")
        self.so_far = replace(self.so_far, primitives=(*self.so_far.primitives, primitive))
        return primitive

    def add_fallback(self, primitive):
        # The manual does not say what a Limiter charges in place of a Semaphore, which knows no cost.
        return self.add(self.with_limits(self.pick([primitive.kind, primitive.kind, "Semaphore"]))).id

    def primitive(self, kind, outer):
        servers = [each.name for each in self.so_far.servers]
        primitive = replace(
            self.with_limits(kind),
            backend=self.pick([None, None, "shared", *servers * 4]),
            max_hold=self.pick([1, 2, 4]) * TICK if self.uses("max_hold", 0.4) else None,
            max_waiters=self.pick([0, 1, 2, 4]) if self.uses("max_waiters", 0.3) else None,
        )
        if outer:
            share, passes_key_on = self.pick([1, 1, 2, 3]), self.chance(0.3)
            primitive = replace(primitive, within=outer.id, share=share, passes_key_on=passes_key_on)
        if primitive.is_lock:
            return replace(primitive, reentrant=self.uses("reentry", 0.8))
        if self.uses("fallback", 0.8 if primitive.backend in servers else 0.1):
            primitive = replace(primitive, fallback=self.add_fallback(primitive))
        return replace(primitive, is_live=self.uses("live", 0.5))

    def with_limits(self, kind):
        if kind == "Semaphore":
            return Primitive("", kind, slots=self.pick([1, 2, 3, 4]))
        if kind != "Limiter":
            return Primitive("", kind)
        window = Rate("Window", self.pick([2, 3, 6]), self.pick([0.5, 1, 2]), per_call=self.chance(0.3))
        bucket = Rate("Bucket", self.pick([2, 4, 8]), 1, burst=self.pick([2, 3]))
        rates = self.pick([(), (window,), (window,), (bucket,), (window, bucket)])
        return Primitive("", kind, self.pick([None, None, 1, 2, 3]), rates, is_metered=self.chance(0.8))

    def hooks(self, primitive):
        count = self.pick([0, 1, 2, 3]) if self.uses("hooks") else 0
        return tuple(
            Hook(self.pick(_EVENTS), self.pick([0, 0, 1, 2, 3]), self.reaction()) for _ in range(count)
        )

    # What happens.

    def start(self):
        return Sleep(self.random.randrange(self.span) * TICK, self.pick([0, 0, 1, 2, 3, 4]))

    def pause(self):
        return Sleep(self.pick([0, 0, 1, 1, 2, 3, 6]) * TICK, self.pick([0, 0, 1, 2]))

    def worker(self):
        steps = [self.start()]
        for _ in range(self.pick([1, 1, 2, 3])):
            steps.append(self.request(self.pick(self.everyone())))
            if self.uses("cancels", 0.1):
                steps.append(self.cancel())
        return tuple(steps)

    def crowd(self):
        """So many requests for one key at once that not all can be sent ahead to an outer."""
        start, primitive = self.start(), self.pick(self.everyone())
        return [(start, replace(self.request(primitive, depth=2), keys="a")) for _ in range(24)]

    def backlogs(self):
        """Have an outage begin while a key has more jobs than can be sent ahead, and a fallback to go to."""
        for primitive in self.everyone():
            covered = [each for each in self.so_far.chain(primitive.id) if each.fallback]
            servers = [server for each in covered if (server := self.so_far.server(each))]
            if servers and primitive.kind != "ReadWriteLock" and self.chance(0.5):
                job = Request("submit", primitive.id, self.pick(self.keys), (self.pause(),))
                outage = Outage(self.pick(servers).name, self.pick([0.75, 1.5, 3]))
                yield self.start(), *[job] * self.pick([6, 24]), self.pause(), outage

    def disturbances(self):
        for _ in range(self.pick([1, 2, 4]) if self.uses("cancels") else 0):
            yield self.cancel()
        for server in self.so_far.servers:
            for _ in range(self.pick([1, 1, 2]) if self.uses("outages") else 0):
                yield Outage(server.name, self.pick([0.25, 0.75, 1.5, 1.5, 3]))
            for _ in range(self.pick([1, 3]) if self.uses("evictions") else 0):
                yield Evict(server.name, self.random.randrange(4))
        for primitive in self.everyone():
            for _ in range(2 * primitive.is_live):
                yield Scale(primitive.id, self.pick([1, 2]), refresh=self.chance(0.5))
            for how in "wait_all", "aclose":
                if self.uses(how, 0.5):
                    yield Drain(how, primitive.id, self.pick([None, None, 0, 2 * TICK, 1]))

    def everyone(self):
        return [each for family in self.families for each in family]

    def cancel(self):
        return Cancel(self.random.randrange(6))

    def reaction(self):
        return self.pick([Cancel(None), Cancel(None), self.cancel(), self.submission(), self.submission()])

    def submission(self):
        """Nobody waits for a submitted job, so it may go to any primitive."""
        able = [each for each in self.everyone() if each.kind != "ReadWriteLock"]
        return self.request(self.pick(able), "submit", depth=2) if able else self.cancel()

    def request(self, primitive, how=None, depth=0):
        how = how or self.pick(_WAYS.get(primitive.kind, _WAYS["KeyedLock"]))
        is_outer = any(each.within == primitive.id for each in self.everyone())
        keys = GLOBAL_KEY if is_outer and self.chance(0.7) else self.pick(self.keys)
        if how == "block" and primitive.kind != "Limiter" and self.uses("many", 0.6):
            how, keys = "many", "".join(self.random.sample(self.keys, min(2, len(self.keys))))
        request = Request(how, primitive.id, keys, **self.options(primitive, how))
        return replace(
            request,
            body=self.body(primitive, request, depth),
            cleanup=self.pick([0, TICK]),
            fails=self.uses("failures", 0.15),
            successors=6 if how == "submit" and not depth and self.uses("successors", 0.2) else 0,
            enqueues=how == "submit" and not depth and self.uses("enqueue", 0.6),
        )

    def options(self, primitive, how):
        kinds = {each.kind for each in self.so_far.chain(primitive.id)}
        options = {}
        if kinds & {"Semaphore", "Limiter"} and self.uses("weights", 0.3):
            options["weight"] = self.pick([2, 2, 3])
        if "Limiter" in kinds and self.uses("weights", 0.5):
            options["cost"] = self.pick([2, 2, 3])
        if self.uses("priorities", 0.4):
            options["priority"] = self.pick([-1, 1, 2])
        if how != "try_acquire" and self.uses("timeouts", 0.5):
            options["timeout"] = self.pick([0, 1, 2, 3, 4, 8, 16]) * TICK
        if "acquire" not in how and self.chance(0.2):
            options["on_lost"] = self.pick(["continue", "continue", "cancel"])
        if primitive.within and self.chance(0.08):
            options["outer_key"] = self.pick(self.keys)
        return options

    def body(self, primitive, request, depth):
        steps = [] if self.chance(0.1) else [self.pause()]
        if depth >= 2:
            return tuple(steps)
        if (primitive.reentrant or primitive.kind == "ReadWriteLock") and self.uses("reentry", 0.4):
            steps.append(self.reentry(primitive, request, depth + 1))
        if primitive not in self.families[-1] and self.uses("nesting", 0.5):
            steps.append(self.request(self.pick(self.families[-1]), depth=depth + 1))
        if self.uses("nesting", 0.1):
            steps.append(self.submission())
        if self.uses("cancels", 0.1):
            steps.append(self.cancel())
        self.random.shuffle(steps)
        return tuple(steps)

    def reentry(self, primitive, held, depth):
        if primitive.kind == "KeyedLock":
            how = self.pick(["block", "acquire", "run", "many"])
        else:
            how = self.pick(["read", "write"]) if held.how == "write" and primitive.reentrant else "read"
        request = Request(how, primitive.id, self.pick(held.keys))
        return replace(request, body=self.body(primitive, request, depth))
